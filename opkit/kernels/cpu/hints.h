// What every built-in CPU kernel starts with: mostly hints to the compiler.

using ok::int64, ok::uint64;

// The dtypes, for a kernel that takes a dtype as an argument at run time.
enum class Dtype { boolean, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 };

#define OK_METHOD __attribute__((always_inline))  // OK_INLINE, for a method or a lambda
#define OK_APART static __attribute__((noinline))  // compiled once, however many places call it

// How to compile a loop. A vector loop has independent iterations; a scalar loop is taken as it is
// written. Neither is unrolled, which would lengthen the compile and gain little.
#if defined(__clang__)
#define OK_ONCE _Pragma("clang loop interleave_count(1) unroll(disable)")
#define OK_SCALAR_LOOP OK_ONCE _Pragma("clang loop vectorize(disable)")
#define OK_VECTOR_LOOP OK_ONCE _Pragma("clang loop vectorize(assume_safety)")
// In a loop that mixes floats and doubles, the compiler would otherwise take only as many elements
// at a time as there are doubles in a vector.
#define OK_PRAGMA(text) _Pragma(#text)
#define OK_VECTOR_LOOP_BY(n) OK_VECTOR_LOOP OK_PRAGMA(clang loop vectorize_width(n))
#else
#define OK_SCALAR_LOOP
#define OK_VECTOR_LOOP _Pragma("GCC ivdep")
#define OK_VECTOR_LOOP_BY(n) OK_VECTOR_LOOP
#endif
#define OK_VECTOR_LOOP_BY_8 OK_VECTOR_LOOP_BY(8)

template <class T> OK_INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> OK_INLINE T greatest(T a, T b) { return b > a ? b : a; }
// This overload takes mixed integer types.
OK_INLINE int64 least(int64 a, int64 b) { return a < b ? a : b; }
