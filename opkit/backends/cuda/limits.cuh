// std::numeric_limits. It follows prelude.cuh for a source that uses it and has none of its own.

namespace std {
template <class opkit_T> struct numeric_limits {  // of the integers
  static_assert(opkit_T(1) / 2 == 0, "numeric_limits is for integers, float and double");
  static constexpr bool is_integer = true, is_signed = opkit_T(-1) < 0, has_infinity = false;
  static constexpr int digits = 8 * sizeof(opkit_T) - is_signed;
  __device__ static constexpr opkit_T max() { return opkit_T(~0ull >> (64 - digits)); }
  __device__ static constexpr opkit_T min() { return is_signed ? -max() - 1 : 0; }
  __device__ static constexpr opkit_T lowest() { return min(); }
  __device__ static constexpr opkit_T epsilon() { return 0; }
  __device__ static constexpr opkit_T infinity() { return 0; }
};
template <class opkit_T> struct numeric_limits<const opkit_T> : numeric_limits<opkit_T> {};

#define OPKIT_LIMITS(T, DIGITS, PREFIX)                                               \
  template <> struct numeric_limits<T> {                                              \
    static constexpr bool is_integer = false, is_signed = true, has_infinity = true;  \
    static constexpr int digits = DIGITS;                                             \
    __device__ static constexpr T max() { return PREFIX##_MAX; }                      \
    __device__ static constexpr T min() { return PREFIX##_MIN; }                      \
    __device__ static constexpr T lowest() { return -PREFIX##_MAX; }                  \
    __device__ static constexpr T epsilon() { return PREFIX##_EPSILON; }              \
    __device__ static constexpr T infinity() { return INFINITY; }                     \
    __device__ static constexpr T quiet_NaN() { return NAN; }                         \
  };
OPKIT_LIMITS(float, 24, FLT)
OPKIT_LIMITS(double, 53, DBL)
}  // namespace std
