// Integer functions and intrinsics.

#define OPKIT_MIN_MAX(low, high, R, A, B)                      \
  OPKIT_INLINE R low(A a, B b) { return (R)a < (R)b ? a : b; } \
  OPKIT_INLINE R high(A a, B b) { return (R)a > (R)b ? a : b; }
#define OPKIT_SIGNS(T)                                        \
  OPKIT_MIN_MAX(min, max, T, T, T)                            \
  OPKIT_MIN_MAX(min, max, unsigned T, unsigned T, unsigned T) \
  OPKIT_MIN_MAX(min, max, unsigned T, T, unsigned T)          \
  OPKIT_MIN_MAX(min, max, unsigned T, unsigned T, T)          \
  OPKIT_INLINE T abs(T a) { return a < 0 ? -a : a; }

namespace opkit_detail {
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
}  // namespace opkit_detail
#define OPKIT_U32 opkit_detail::u32
#define OPKIT_I64 opkit_detail::i64
#define OPKIT_U64 opkit_detail::u64

OPKIT_SIGNS(int)
OPKIT_SIGNS(long)
OPKIT_SIGNS(long long)
OPKIT_MIN_MAX(umin, umax, OPKIT_U32, OPKIT_U32, OPKIT_U32)
OPKIT_MIN_MAX(llmin, llmax, OPKIT_I64, OPKIT_I64, OPKIT_I64)
OPKIT_MIN_MAX(ullmin, ullmax, OPKIT_U64, OPKIT_U64, OPKIT_U64)
OPKIT_INLINE long labs(long a) { return abs(a); }
OPKIT_INLINE long long llabs(long long a) { return abs(a); }

OPKIT_INLINE int __popc(unsigned a) { return __builtin_popcount(a); }
OPKIT_INLINE int __popcll(OPKIT_U64 a) { return __builtin_popcountll(a); }
OPKIT_INLINE int __clz(int a) { return a ? __builtin_clz(a) : 32; }
OPKIT_INLINE int __clzll(long long a) { return a ? __builtin_clzll(a) : 64; }
OPKIT_INLINE int __ffs(int a) { return __builtin_ffs(a); }
OPKIT_INLINE int __ffsll(long long a) { return __builtin_ffsll(a); }
OPKIT_INLINE unsigned __brev(unsigned a) { return __builtin_bitreverse32(a); }
OPKIT_INLINE OPKIT_U64 __brevll(OPKIT_U64 a) { return __builtin_bitreverse64(a); }
OPKIT_INLINE int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
OPKIT_INLINE unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
OPKIT_INLINE int __mulhi(int a, int b) { return OPKIT_I64(a) * b >> 32; }
OPKIT_INLINE unsigned __umulhi(unsigned a, unsigned b) { return OPKIT_U64(a) * b >> 32; }
OPKIT_INLINE long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
OPKIT_INLINE OPKIT_U64 __umul64hi(OPKIT_U64 a, OPKIT_U64 b) {
  return (unsigned __int128)a * b >> 64;
}
OPKIT_INLINE int __hadd(int a, int b) { return (OPKIT_I64(a) + b) >> 1; }
OPKIT_INLINE int __rhadd(int a, int b) { return (OPKIT_I64(a) + b + 1) >> 1; }
OPKIT_INLINE unsigned __uhadd(unsigned a, unsigned b) { return (OPKIT_U64(a) + b) >> 1; }
OPKIT_INLINE unsigned __urhadd(unsigned a, unsigned b) { return (OPKIT_U64(a) + b + 1) >> 1; }
OPKIT_INLINE unsigned __sad(int a, int b, unsigned c) { return max(a, b) - min(a, b) + c; }
OPKIT_INLINE unsigned __usad(unsigned a, unsigned b, unsigned c) {
  return max(a, b) - min(a, b) + c;
}

OPKIT_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (OPKIT_U64(high) << 32 | low) << (shift & 31) >> 32;
}
OPKIT_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (OPKIT_U64(high) << 32 | low) >> (shift & 31);
}
OPKIT_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return shift < 32 ? __funnelshift_l(low, high, shift) : low;
}
OPKIT_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return shift < 32 ? __funnelshift_r(low, high, shift) : high;
}
OPKIT_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++)
    result |= ((OPKIT_U64(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
OPKIT_INLINE int __dp4a(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
  return sum;
}
OPKIT_INLINE unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}
OPKIT_INLINE int __dp4a(char4 a, char4 b, int sum) {
  return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
