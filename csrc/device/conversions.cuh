//: convert
// It casts as torch does. A class type says how it converts in `to` and `from`.
template <class To, class From>
inline To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (__is_class(From)) {
    return x.template to<To>();
  } else if constexpr (__is_class(To)) {
    return To::from(x);
  } else if constexpr (is_same<To, uint8>) {
    return uint8(int64(x));
  } else {
    return To(x);
  }
}

//: Half
struct Half {
  unsigned short bits;

  static unsigned pack(float low, float high) { return floats_to_halves(low, high); }
  static Half from(float x) { return {static_cast<unsigned short>(pack(x, 0))}; }
  template <class To>
  To to() const {
    return convert<To>(half_to_float(bits));
  }
};

//: BFloat16
struct BFloat16 {
  unsigned short bits;

  static unsigned pack(float low, float high) { return floats_to_bfloats(low, high); }
  static BFloat16 from(float x) { return {static_cast<unsigned short>(pack(x, 0))}; }
  template <class To>
  To to() const {
    return convert<To>(bit_cast<float>(unsigned(bits) << 16));
  }
};
