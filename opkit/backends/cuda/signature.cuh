// Put after every kernel's source. The compiler itself says what the kernel's parameters are, so
// typedefs, macros and template arguments need no parser of ours.

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace opkit_probe {

// kind: 'b'ool, 'c'har, 'i'nt, 'u'nsigned, 'f'loat, 'g' bfloat16, 'v'oid, 'p'ointer or 's'truct.
// For a pointer, kind, size and lanes describe what it points at. A float4 has size 4 and 4 lanes.
struct Parameter { int kind, size, lanes, is_pointer, is_const; };
struct Signature { int count; Parameter parameters[128]; };

template <int Kind, int Size, int Lanes = 1>
struct Is { static constexpr int kind = Kind, size = Size, lanes = Lanes; };

template <class T> struct Type : Is<__is_enum(T) ? 'i' : 's', sizeof(T)> {};
template <class T> struct Type<T*> : Is<'p', 8> {};
template <class T, size_t N> struct Type<T[N]> : Type<T> {};
template <> struct Type<void> : Is<'v', 1> {};
template <> struct Type<bool> : Is<'b', 1> {};
template <> struct Type<char> : Is<'c', 1> {};
template <> struct Type<__half> : Is<'f', 2> {};
template <> struct Type<__half2> : Is<'f', 2, 2> {};
template <> struct Type<__nv_bfloat16> : Is<'g', 2> {};
template <> struct Type<__nv_bfloat162> : Is<'g', 2, 2> {};
#define OPKIT_FAMILY(T, VECTOR, KIND)                            \
  template <> struct Type<T> : Is<KIND, sizeof(T)> {};           \
  template <> struct Type<VECTOR##2> : Is<KIND, sizeof(T), 2> {}; \
  template <> struct Type<VECTOR##3> : Is<KIND, sizeof(T), 3> {}; \
  template <> struct Type<VECTOR##4> : Is<KIND, sizeof(T), 4> {};
OPKIT_FAMILY(signed char, char, 'i') OPKIT_FAMILY(unsigned char, uchar, 'u')
OPKIT_FAMILY(short, short, 'i') OPKIT_FAMILY(unsigned short, ushort, 'u')
OPKIT_FAMILY(int, int, 'i') OPKIT_FAMILY(unsigned, uint, 'u')
OPKIT_FAMILY(long, long, 'i') OPKIT_FAMILY(unsigned long, ulong, 'u')
OPKIT_FAMILY(long long, longlong, 'i') OPKIT_FAMILY(unsigned long long, ulonglong, 'u')
OPKIT_FAMILY(float, float, 'f') OPKIT_FAMILY(double, double, 'f')

template <class T, int Pointer, int Const>
struct Passed : Type<T> { static constexpr int is_pointer = Pointer, is_const = Const; };
template <class T> struct Of : Passed<T, 0, 0> {};
template <class T> struct Of<T*> : Passed<T, 1, 0> {};
template <class T> struct Of<const T*> : Passed<T, 1, 1> {};
template <class T> struct Of<volatile T*> : Passed<T, 1, 0> {};
template <class T> struct Of<const volatile T*> : Passed<T, 1, 1> {};

template <class... Ts>
__host__ __device__ constexpr Signature describe(void (*)(Ts...)) {
  return {sizeof...(Ts),
          {{Of<Ts>::kind, Of<Ts>::size, Of<Ts>::lanes, Of<Ts>::is_pointer, Of<Ts>::is_const}...}};
}

}  // namespace opkit_probe

extern "C" {
__device__ opkit_probe::Signature opkit_signature =
    opkit_probe::describe((decltype(&OPKIT_KERNEL))0);
}
