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
  T total() const { return peak == -infinity ? T(not_a_number) : sum; }
};

// Lanes agree on the peak first, so that each scales its sum once.
template <int Stride, int Count, class T, class Combine>
inline ExponentialSum<T> butterfly(ExponentialSum<T> own, Combine) {
  if (Count == 1) return own;
  const T peak = butterfly<Stride, Count>(own.peak, [](T a, T b) { return maximum(a, b); });
  const T scaled = own.peak == peak ? own.sum : own.sum * exp(own.peak - peak);
  return {peak, butterfly<Stride, Count>(scaled, [](T a, T b) { return a + b; })};
}

//: finite_or_zero
template <class T>
inline T finite_or_zero(T x) {
  return fabs(x) < infinity ? x : T(0);
}

//: inverse_count
inline float inverse_count(float count) { return hardware_reciprocal_of_normal(count < 1 ? 1 : count); }
inline double inverse_count(double count) { return 1 / (count < 1 ? 1 : count); }

//: Moments
// A mean, and the sum of squared distances from it. A mean only ever moves by a share of its distance from something
// else, so equal elements give exactly their value and no squares.
template <class T>
struct Moments {
  T mean;
  T count;
  T squares;

  static Moments empty() { return {}; }
  Moments merged(Moments other) const {
    const bool leads = count >= other.count;
    const T start = leads ? mean : other.mean;
    const T gap = (leads ? other.mean : mean) - finite_or_zero(start);
    const T total = count + other.count;
    const T step = gap * ((leads ? other.count : count) * inverse_count(total));
    return {start + step, total, fma(step * (leads ? count : other.count), gap, squares + other.squares)};
  }
};

// The squares about the mean, from the squares about a point that is `shift` from it. If they have overflowed they stay
// infinite, unless an element was, which makes them NaN.
template <class T>
inline T recentred(T squares, T shift, T count) {
  return squares < infinity ? fmax(fma(-shift * count, shift, squares), T(0)) : squares + (shift - shift);
}

// Lanes work about the largest of their means, so that each moves its squares once.
template <int Stride, int Count, class T, class Combine>
inline Moments<T> butterfly(Moments<T> own, Combine) {
  if (Count == 1) return own;
  const auto total = [](T part) { return butterfly<Stride, Count>(part, [](T a, T b) { return a + b; }); };
  const T count = total(own.count);
  const T pivot = finite_or_zero(
      butterfly<Stride, Count>(own.count > 0 ? own.mean : T(-infinity), [](T a, T b) { return maximum(a, b); }));
  const T gap = own.mean - pivot;
  const T shift = total(gap * (own.count * inverse_count(count)));
  return {pivot + shift, count, recentred(total(fma(gap * own.count, gap, own.squares)), shift, count)};
}

//: ShiftedSums
// A thread's own Moments, and sums over its latest elements that have yet to join them. Those are about the mean so
// far, or at first about the first element, so that little cancels.
template <class T>
struct ShiftedSums {
  // It keeps the sum of the distances from overflowing.
  static constexpr T kScale = 0x1p-9;

  Moments<T> before;
  T pivot;
  T scaled_sum;
  T squares;
  int count;

  static ShiftedSums empty() { return {}; }
  // `may_be_first` is known when compiling, so most elements skip that test.
  ShiftedSums with(T x, bool may_be_first) const {
    const T centre = may_be_first && count == 0 && before.count == 0 ? finite_or_zero(x) : pivot;
    const T distance = x - centre;
    return {before, centre, fma(distance, kScale, scaled_sum), fma(distance, distance, squares), count + 1};
  }
  Moments<T> moments() const {
    const T total = before.count + T(count);
    const T shift = scaled_sum * (inverse_count(total) / kScale);
    return {pivot + shift, total, before.squares + recentred(squares, shift, total)};
  }
  ShiftedSums settled() const {
    const Moments<T> all = moments();
    return {all, finite_or_zero(all.mean), all.mean - finite_or_zero(all.mean)};
  }
};
