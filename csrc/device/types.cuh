// The device library is these headers, joined in the order that CMakeLists.txt gives. A line `//: a b` starts a
// part that is printed ahead of any kernel that mentions `a` or `b`, directly or through another part.
// It includes nothing, and NVRTC treats every function in it as device code.

//: int8 uint8 int64 uint64
using int8 = signed char;
using uint8 = unsigned char;
using int64 = long long;
using uint64 = unsigned long long;

//: is_same
template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

//: bit_cast
template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

//: infinity not_a_number
#define infinity bit_cast<float>(0x7f800000)
#define not_a_number bit_cast<float>(0x7fc00000)
