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
