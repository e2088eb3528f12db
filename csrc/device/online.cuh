//: finite_peak
// What to subtract before exp: -inf - -inf would spoil a row that has finite elements elsewhere.
template <class T>
inline T finite_peak(T peak) {
  return peak == -infinity ? T(0) : peak;
}

//: ExponentialSum
// A maximum, and the sum of exp(x - maximum).
template <class T>
struct ExponentialSum {
  T peak;
  T sum;

  static ExponentialSum empty() { return {-infinity, 0}; }
  ExponentialSum merged(ExponentialSum other) const {
    const bool leads = peak > other.peak;
    const T scale = peak == other.peak ? T(1) : exp(-fabs(peak - other.peak));
    return {maximum(peak, other.peak), (leads ? other.sum : sum) * scale + (leads ? sum : other.sum)};
  }
  T first() const { return peak; }
  T second() const { return peak == -infinity ? T(not_a_number) : sum; }
};

// Lanes agree on the peak first, so that each scales its sum once.
template <int Stride, int Count, class T, class Combine>
inline ExponentialSum<T> butterfly(ExponentialSum<T> own, Combine) {
  if (Count == 1) return own;
  const T peak = butterfly<Stride, Count>(own.peak, [](T a, T b) { return maximum(a, b); });
  const T scaled = own.peak == peak ? own.sum : own.sum * exp(own.peak - peak);
  return {peak, butterfly<Stride, Count>(scaled, [](T a, T b) { return a + b; })};
}

//: mean_of
inline float mean_of(float sum, float count) { return sum * hardware_reciprocal_of_normal(count < 1 ? 1 : count); }
inline double mean_of(double sum, double count) { return sum / (count < 1 ? 1 : count); }

//: Moments
// A sum, and the sum of squared distances from the mean.
template <class T>
struct Moments {
  T sum;
  T count;
  T squares;

  static Moments empty() { return {}; }
  Moments merged(Moments other) const {
    const T gap = mean_of(sum, count) - mean_of(other.sum, other.count);
    const T weight = mean_of(count * other.count, count + other.count);
    return {sum + other.sum, count + other.count, fma(gap * weight, gap, squares + other.squares)};
  }
  T first() const { return sum; }
  T second() const { return squares; }
};

// Lanes agree on the mean first, so that each moves its squares to it once.
template <int Stride, int Count, class T, class Combine>
inline Moments<T> butterfly(Moments<T> own, Combine) {
  if (Count == 1) return own;
  const auto total = [](T part) { return butterfly<Stride, Count>(part, [](T a, T b) { return a + b; }); };
  const T sum = total(own.sum);
  const T count = total(own.count);
  const T gap = mean_of(own.sum, own.count) - mean_of(sum, count);
  return {sum, count, total(fma(gap * own.count, gap, own.squares))};
}
