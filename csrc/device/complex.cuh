//: Complex
// The sign of a zero picks the side of a branch cut, as in C99 and torch.
template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;

  template <class From>
  static Complex from(From x) {
    return {T(x), 0};
  }
  template <class To>
  To to() const {
    if constexpr (is_same<To, Complex<float>> || is_same<To, Complex<double>>) {
      return {decltype(To::re)(re), decltype(To::im)(im)};
    } else if constexpr (is_same<To, bool>) {
      return re != 0 || im != 0;
    } else {
      return convert<To>(re);
    }
  }
};

//: make_complex
template <class T>
inline Complex<T> make_complex(T re, T im) {
  return {re, im};
}

//: complex_real
template <class T>
inline T complex_real(Complex<T> z) {
  return z.re;
}

//: complex_imag
template <class T>
inline T complex_imag(Complex<T> z) {
  return z.im;
}

//: complex_abs
template <class T>
inline T complex_abs(Complex<T> z) {
  return hypot(z.re, z.im);
}

//: complex_isfinite
template <class T>
inline bool complex_isfinite(Complex<T> z) {
  return z.re - z.re == 0 && z.im - z.im == 0;
}

//: complex_isinf
template <class T>
inline bool complex_isinf(Complex<T> z) {
  return fabs(z.re) == infinity || fabs(z.im) == infinity;
}

//: complex_isnan
template <class T>
inline bool complex_isnan(Complex<T> z) {
  return z.re != z.re || z.im != z.im;
}

//: complex_isreal
template <class T>
inline bool complex_isreal(Complex<T> z) {
  return z.im == 0;
}

//: complex_eq
template <class T>
inline bool complex_eq(Complex<T> a, Complex<T> b) {
  return a.re == b.re && a.im == b.im;
}

//: complex_ne
template <class T>
inline bool complex_ne(Complex<T> a, Complex<T> b) {
  return a.re != b.re || a.im != b.im;
}

//: complex_neg
template <class T>
inline Complex<T> complex_neg(Complex<T> z) {
  return {-z.re, -z.im};
}

//: complex_add
template <class T>
inline Complex<T> complex_add(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

//: complex_sub
template <class T>
inline Complex<T> complex_sub(Complex<T> a, Complex<T> b) {
  return {a.re - b.re, a.im - b.im};
}

//: complex_mul
// It uses no fma, so that it commutes bit for bit, as a reduction's combiner must.
template <class T>
inline Complex<T> complex_mul(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

//: complex_scaled
template <class T>
inline Complex<T> complex_scaled(Complex<T> z, double factor) {
  return {z.re * T(factor), z.im * T(factor)};
}

//: complex_swapped
// i times the conjugate, which turns an odd hyperbolic function into its circular one.
template <class T>
inline Complex<T> complex_swapped(Complex<T> z) {
  return {z.im, z.re};
}

//: complex_div
// Smith's method, which squares nothing.
template <class T>
inline Complex<T> complex_div(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
  if (fabs(b.re) < fabs(b.im)) {
    a = {a.im, -a.re};
    b = {b.im, -b.re};
  }
  const T ratio = b.im / b.re;
  const T divisor = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / divisor, (a.im - a.re * ratio) / divisor};
}

//: complex_truediv
template <class T>
inline Complex<T> complex_truediv(Complex<T> a, Complex<T> b) {
  return complex_div(a, b);
}

//: complex_reciprocal
template <class T>
inline Complex<T> complex_reciprocal(Complex<T> z) {
  if (complex_isinf(z)) return {copysign(T(0), z.re), copysign(T(0), -z.im)};
  return complex_div({1, 0}, z);
}

//: complex_sign
template <class T>
inline Complex<T> complex_sign(Complex<T> z) {
  const T size = complex_abs(z);
  if (size == 0) return {0, 0};
  return {z.re / size, z.im / size};
}

//: complex_lerp
// It interpolates from the nearer end, so that both ends are exact.
template <class T>
inline Complex<T> complex_lerp(Complex<T> start, Complex<T> end, Complex<T> weight) {
  const Complex<T> span = complex_sub(end, start);
  if (weight.re * weight.re + weight.im * weight.im < T(0.25)) return complex_add(start, complex_mul(weight, span));
  return complex_add(end, complex_mul({weight.re - 1, weight.im}, span));
}

//: complex_sqrt
template <class T>
inline Complex<T> complex_sqrt(Complex<T> z) {
  if (fabs(z.im) == infinity) return {infinity, z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  // An even power of two keeps the sum clear of overflow and of subnormals.
  const bool is_large = fabs(z.re) > 1 || fabs(z.im) > 1;
  const Complex<T> scaled = complex_scaled(z, is_large ? 0x1p-2 : 0x1p60);
  const T larger = sqrt((fabs(scaled.re) + complex_abs(scaled)) / 2) * T(is_large ? 0x1p1 : 0x1p-30);
  const T smaller = fabs(z.im) / (2 * larger);
  if (z.re < 0) return {smaller, copysign(larger, z.im)};
  return {larger, copysign(smaller, z.im)};
}

//: complex_rsqrt
template <class T>
inline Complex<T> complex_rsqrt(Complex<T> z) {
  return complex_reciprocal(complex_sqrt(z));
}

//: exp_times
// exp(x) * factor, which overflows only if the product does.
template <class T>
inline T exp_times(T x, T factor) {
  if (factor == 0) return factor;
  if (x < 80) return exp(x) * factor;
  const T root = exp(x / 4);
  return factor * root * root * root * root;
}

//: complex_exp
template <class T>
inline Complex<T> complex_exp(Complex<T> z) {
  if (z.re == -infinity && z.im - z.im != 0) return {0, 0};
  if (z.re == infinity && z.im - z.im != 0) return {infinity, not_a_number};
  return {exp_times(z.re, cos(z.im)), exp_times(z.re, sin(z.im))};
}

//: complex_exp2
template <class T>
inline Complex<T> complex_exp2(Complex<T> z) {
  return complex_exp(complex_scaled(z, 0.6931471805599453));
}

//: complex_expm1
template <class T>
inline Complex<T> complex_expm1(Complex<T> z) {
  const Complex<T> power = complex_exp(z);
  if (!(fabs(z.re) < 1)) return {power.re - 1, power.im};
  const T half_sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, power.im};
}

//: complex_log_abs
// log(abs(z)), even where abs(z) overflows or rounds to 1.
template <class T>
inline T complex_log_abs(Complex<T> z) {
  const T larger = fabs(fabs(z.re) < fabs(z.im) ? z.im : z.re);
  const T smaller = fabs(fabs(z.re) < fabs(z.im) ? z.re : z.im);
  if (larger == 0 || !complex_isfinite(z)) return log(complex_abs(z));
  if (larger > T(0.5) && larger < 2) return log1p(fma(larger - 1, larger + 1, smaller * smaller)) / 2;
  const T ratio = smaller / larger;
  return log(larger) + log1p(ratio * ratio) / 2;
}

//: complex_log
template <class T>
inline Complex<T> complex_log(Complex<T> z) {
  return {complex_log_abs(z), atan2(z.im, z.re)};
}

//: complex_log2
template <class T>
inline Complex<T> complex_log2(Complex<T> z) {
  return complex_scaled(complex_log(z), 1.4426950408889634);
}

//: complex_log10
template <class T>
inline Complex<T> complex_log10(Complex<T> z) {
  return complex_scaled(complex_log(z), 0.4342944819032518);
}

//: complex_log1p
template <class T>
inline Complex<T> complex_log1p(Complex<T> z) {
  if (!(fabs(z.re) < T(0.5) && fabs(z.im) < T(0.5))) return complex_log<T>({1 + z.re, z.im});
  return {log1p(fma(z.re, 2 + z.re, z.im * z.im)) / 2, atan2(z.im, 1 + z.re)};
}

//: complex_pow
template <class T>
inline Complex<T> complex_pow(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {1, 0};
  if (a.re == 0 && a.im == 0 && b.re > 0) return {0, 0};
  return complex_exp(complex_mul(b, complex_log(a)));
}

//: complex_sigmoid
template <class T>
inline Complex<T> complex_sigmoid(Complex<T> z) {
  const Complex<T> power = complex_exp(complex_neg(z));
  return complex_reciprocal<T>({1 + power.re, power.im});
}

//: complex_silu
template <class T>
inline Complex<T> complex_silu(Complex<T> z) {
  return complex_mul(z, complex_sigmoid(z));
}

//: sinh_times
template <class T>
inline T sinh_times(T x, T factor) {
  return fabs(x) > 40 ? copysign(T(1), x) * exp_times(fabs(x), factor / 2) : sinh(x) * factor;
}

//: cosh_times
template <class T>
inline T cosh_times(T x, T factor) {
  return fabs(x) > 40 ? exp_times(fabs(x), factor / 2) : cosh(x) * factor;
}

//: complex_sinh
template <class T>
inline Complex<T> complex_sinh(Complex<T> z) {
  if (z.im - z.im != 0 && (z.re == 0 || fabs(z.re) == infinity)) return {z.re, not_a_number};
  return {sinh_times(z.re, cos(z.im)), z.im == 0 ? z.im : cosh_times(z.re, sin(z.im))};
}

//: complex_cosh
template <class T>
inline Complex<T> complex_cosh(Complex<T> z) {
  if (z.im - z.im != 0 && fabs(z.re) == infinity) return {infinity, not_a_number};
  if (!complex_isfinite(z) && (z.re == 0 || (z.re != z.re && z.im == 0))) return {not_a_number, 0};
  return {cosh_times(z.re, cos(z.im)), sinh_times(z.re, sin(z.im))};
}

//: complex_tanh
// Kahan's form, which does not cancel near the poles.
template <class T>
inline Complex<T> complex_tanh(Complex<T> z) {
  if (fabs(z.re) == infinity) return {copysign(T(1), z.re), copysign(T(0), sin(2 * z.im))};
  if (z.re != z.re && z.im == 0) return z;
  if (z.re == 0 && z.im - z.im != 0) return {z.re, not_a_number};
  if (fabs(z.re) > 20) return {copysign(T(1), z.re), 4 * sin(z.im) * cos(z.im) * exp(-2 * fabs(z.re))};
  const T tangent = tan(z.im);
  const T sine = sinh(z.re);
  const T secant_squared = 1 + tangent * tangent;
  const T divisor = 1 + secant_squared * sine * sine;
  return {secant_squared * sqrt(1 + sine * sine) * sine / divisor, tangent / divisor};
}

//: complex_sin
template <class T>
inline Complex<T> complex_sin(Complex<T> z) {
  return complex_swapped(complex_sinh(complex_swapped(z)));
}

//: complex_cos
template <class T>
inline Complex<T> complex_cos(Complex<T> z) {
  return complex_cosh<T>({-z.im, z.re});
}

//: complex_tan
template <class T>
inline Complex<T> complex_tan(Complex<T> z) {
  return complex_swapped(complex_tanh(complex_swapped(z)));
}

//: complex_is_huge
// Whether 1 is lost beside its square, so that the inverse functions equal their limits.
template <class T>
inline bool complex_is_huge(Complex<T> z) {
  return fabs(z.re) > T(0x1p30) || fabs(z.im) > T(0x1p30);
}

//: complex_asin
// Kahan's form: the two roots carry the branch cuts, and nothing cancels.
template <class T>
inline Complex<T> complex_asin(Complex<T> z) {
  if (z.re == 0 && z.im != z.im) return z;
  if (complex_is_huge(z)) return {atan2(z.re, fabs(z.im)), copysign(complex_log_abs(z) + T(0.6931471805599453), z.im)};
  const Complex<T> below = complex_sqrt<T>({1 - z.re, -z.im});
  const Complex<T> above = complex_sqrt<T>({1 + z.re, z.im});
  return {atan2(z.re, below.re * above.re - below.im * above.im), asinh(below.re * above.im - below.im * above.re)};
}

//: complex_acos
template <class T>
inline Complex<T> complex_acos(Complex<T> z) {
  const T im = -complex_asin(z).im;
  if (z.re == 0) return {T(1.5707963267948966), im};
  if (complex_is_huge(z)) return {atan2(fabs(z.im), z.re), im};
  return {2 * atan2(complex_sqrt<T>({1 - z.re, -z.im}).re, complex_sqrt<T>({1 + z.re, z.im}).re), im};
}

//: complex_asinh
template <class T>
inline Complex<T> complex_asinh(Complex<T> z) {
  return complex_swapped(complex_asin(complex_swapped(z)));
}

//: complex_acosh
template <class T>
inline Complex<T> complex_acosh(Complex<T> z) {
  const Complex<T> angle = complex_acos(z);
  return {fabs(angle.im), copysign(angle.re, z.im)};
}

//: complex_atanh
template <class T>
inline Complex<T> complex_atanh(Complex<T> z) {
  if (z.re == 0 && z.im != z.im) return z;
  if (complex_is_huge(z))
    return {complex_reciprocal(complex_scaled(z, 0.5)).re / 2,
            z.im != z.im ? z.im : copysign(T(1.5707963267948966), z.im)};
  const T x = fabs(z.re);
  const T gap = hypot(1 - x, z.im);
  const T re = gap < T(0.5) ? (log(hypot(1 + x, z.im)) - log(gap)) / 2 : log1p(4 * x / (gap * gap)) / 4;
  return {copysign(re, z.re), atan2(2 * z.im, (1 - x) * (1 + x) - z.im * z.im) / 2};
}

//: complex_atan
template <class T>
inline Complex<T> complex_atan(Complex<T> z) {
  return complex_swapped(complex_atanh(complex_swapped(z)));
}
