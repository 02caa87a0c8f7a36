// CUDA's complex numbers, which are pairs of floats or of doubles.
#pragma once

// `f` is the suffix of each function's name.
#define OPKIT_COMPLEX(C, T, f)                                                           \
  typedef T##2 C;                                                                        \
  OPKIT_INLINE C make_##C(T real, T imaginary) { return {real, imaginary}; }             \
  OPKIT_INLINE T cuCreal##f(C a) { return a.x; }                                         \
  OPKIT_INLINE T cuCimag##f(C a) { return a.y; }                                         \
  OPKIT_INLINE T cuCabs##f(C a) { return hypot##f(a.x, a.y); }                           \
  OPKIT_INLINE C cuConj##f(C a) { return {a.x, -a.y}; }                                  \
  OPKIT_INLINE C cuCadd##f(C a, C b) { return {a.x + b.x, a.y + b.y}; }                  \
  OPKIT_INLINE C cuCsub##f(C a, C b) { return {a.x - b.x, a.y - b.y}; }                  \
  OPKIT_INLINE C cuCmul##f(C a, C b) {                                                   \
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};                               \
  }                                                                                      \
  OPKIT_INLINE C cuCfma##f(C a, C b, C c) { return cuCadd##f(cuCmul##f(a, b), c); }      \
  OPKIT_INLINE C cuCdiv##f(C a, C b) {                                                   \
    T length = cuCabs##f(b); /* its square might overflow */                             \
    return cuCmul##f({a.x / length, a.y / length}, {b.x / length, -b.y / length});       \
  }
OPKIT_COMPLEX(cuFloatComplex, float, f)
OPKIT_COMPLEX(cuDoubleComplex, double, )

typedef cuFloatComplex cuComplex;
OPKIT_INLINE cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
OPKIT_INLINE cuDoubleComplex cuComplexFloatToDouble(cuComplex a) { return {a.x, a.y}; }
OPKIT_INLINE cuComplex cuComplexDoubleToFloat(cuDoubleComplex a) {
  return {float(a.x), float(a.y)};
}
