// The error function, from two polynomials:
//
//   below 1, erf(x) = x + x near(x^2);
//   from 1 to `end`, where it rounds to 1, erf(x) = 1 - exp(far(x - 1)).
//
// Each is a least-squares fit at 100 Chebyshev nodes, made at 60 digits. The errors of `far` are
// weighted by 1 - erf(x), which is how much they count.
// tests/backends/cpu/test_maths_constants.py fits them.

namespace ok {

template <class T> struct ErfFit;
template <> struct ErfFit<float> {
  static constexpr float end = 4;
  static constexpr float near[] = {
      0.12837917f, -0.37612626f, 0.11283597f, -0.026854329f, 0.005189312f, -0.0008018855f,
      7.8824974e-05f,
  };
  static constexpr float far[] = {
      -1.8496056f, -2.6389668f, -0.8431178f, -0.041503053f, 0.009895253f, -0.0018296357f,
      0.00018655171f,
  };
};
template <> struct ErfFit<double> {
  static constexpr double end = 6;
  static constexpr double near[] = {
      0.12837916709551256, -0.37612638903183543, 0.1128379167094513, -0.026866170643256995,
      0.005223977607269946, -0.0008548325982543225, 0.00012055295112667001, -1.4924740785377576e-05,
      1.6447471190594618e-06, -1.6208829856810202e-07, 1.3721520406351094e-08,
      -7.798543850549947e-10,
  };
  static constexpr double far[] = {
      -1.8496055099332482, -2.6389675142347744, -0.8431072563594868, -0.04156109802356125,
      0.010033825163216803, -0.001977901117529822, 0.00023731604488850123, 2.6297375124214334e-05,
      -2.720095113932413e-05, 9.67405896444351e-06, -2.134585285128484e-06, 2.0671940943277644e-07,
      5.7010203325599016e-08, -3.3013941449174867e-08, 8.419664887250823e-09,
      -1.3019201033622317e-09, 1.1756291244225365e-10, -4.7841387941070134e-12,
  };
};

template <class T> OK_INLINE T erf(T x) {
  using Fit = ErfFit<T>;
  const T size = abs(x) > Fit::end ? Fit::end : abs(x);
  const T near = fma(size, polynomial(Fit::near, size * size), size);
  const auto [n, r] = reduce(polynomial(Fit::far, size - 1));
  const T far = fma(-exp_series<0>(r), power_of_two<T>(n), T(1));
  return copysign(size < 1 ? near : far, x);
}

// x times the chance that a normal variable is below x.
template <class T> OK_INLINE T gelu(T x) { return x / 2 * (1 + erf(x * T(0.7071067811865476))); }

// The chance of being above |x| is exp(|x| tail(|x|)) / 2, so one polynomial does for a float.
// It is fitted up to 6, weighted by that chance, and falls steeply from there.
constexpr float normal_tail[] = {
    -0.79788536f, -0.31829834f, -0.036389377f, 0.0048988056f, -9.719142e-05f, -0.00012807902f,
    2.7088196e-05f, -1.948006e-06f,
};
OK_INLINE float gelu(float x) {
  const float size = abs(x) < 16 ? abs(x) : 16;
  const float chance = exp_of_negative(size * polynomial(normal_tail, size)) / 2;
  return fma(x < 0 ? x : -size, chance, x < 0 ? -0.0f : x);
}

}  // namespace ok
