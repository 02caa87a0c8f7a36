// float4 and its kin, with CUDA's alignments: those decide how wide a load is, and when it faults.
#pragma once

#define OPKIT_VECTORS(T, name)                                                    \
  struct name##1 { T x; };                                                        \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                  \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  OPKIT_INLINE name##1 make_##name##1(T x) { return {x}; }                        \
  OPKIT_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                \
  OPKIT_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }        \
  OPKIT_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

OPKIT_VECTORS(signed char, char)
OPKIT_VECTORS(unsigned char, uchar)
OPKIT_VECTORS(short, short)
OPKIT_VECTORS(unsigned short, ushort)
OPKIT_VECTORS(int, int)
OPKIT_VECTORS(unsigned, uint)
OPKIT_VECTORS(long, long)
OPKIT_VECTORS(unsigned long, ulong)
OPKIT_VECTORS(long long, longlong)
OPKIT_VECTORS(unsigned long long, ulonglong)
OPKIT_VECTORS(float, float)
OPKIT_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  OPKIT_INLINE constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  OPKIT_INLINE constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  OPKIT_INLINE constexpr operator uint3() const { return {x, y, z}; }
};
