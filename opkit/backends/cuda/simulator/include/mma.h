// wmma: fragments of matrices for the tensor cores. runtime/matrices.h does the work.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#pragma clang force_cuda_host_device begin

extern "C" {
void opkit_load_matrix(void*, int, const void*, unsigned, int, int, int, int, int);
void opkit_store_matrix(const void*, void*, unsigned, int, int, int, int);
void opkit_mma(void*, const void*, const void*, const void*, int, int, int, int, int, int, int,
               int);
}

namespace nvcuda::wmma {
struct row_major;
struct col_major;
struct matrix_a;
struct matrix_b;
struct accumulator;
enum layout_t { mem_row_major, mem_col_major };

// Only the shapes and the types that the card has are defined.
template <class Use, int Rows, int Columns, int Depth, class Item, class Layout = void>
class fragment;

#if OPKIT_HAS_SM(80)
namespace precision {
struct tf32;
}
OPKIT_INLINE float __float_to_tf32(float x) {  // to nearest, and a tie away from zero
  return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu);
}
#endif
}  // namespace nvcuda::wmma

namespace opkit_detail {
enum Role { ROLE_A, ROLE_B, ROLE_SUM };  // as in matrices.h, and so are the codes of the types

template <class Item> struct Number;
#define OPKIT_NUMBER(Item, Storage, number) \
  template <> struct Number<Item> {         \
    typedef Storage stored;                 \
    enum { code = number };                 \
  };
OPKIT_NUMBER(__half, __half, 0)
OPKIT_NUMBER(__nv_bfloat16, __nv_bfloat16, 1)
#if OPKIT_HAS_SM(80)
OPKIT_NUMBER(nvcuda::wmma::precision::tf32, float, 2)
#endif
OPKIT_NUMBER(float, float, 3)
OPKIT_NUMBER(double, double, 4)
OPKIT_NUMBER(signed char, signed char, 5)
OPKIT_NUMBER(unsigned char, unsigned char, 6)
OPKIT_NUMBER(int, int, 7)

template <class Item, int Count> struct __align__(8) Fragment {
  enum { num_elements = Count, num_storage_elements = Count };
  typedef Item element_type;
  typedef typename Number<Item>::stored storage_element_type;
  storage_element_type x[Count];
};

template <class Item> using Stored = typename Number<Item>::stored;

// Whether products of `Item` may be added to a `Sum`.
template <class Item, class Sum> OPKIT_INLINE constexpr bool accumulates_in() {
  if (__is_same(Item, __half)) return __is_same(Sum, __half) || __is_same(Sum, float);
  if (__is_same(Item, double)) return __is_same(Sum, double);
  return __is_integral(Item) ? __is_same(Sum, int) : __is_same(Sum, float);
}
}  // namespace opkit_detail

namespace nvcuda::wmma {
#define OPKIT_FRAGMENT(Use, m, n, k, Item, Layout, count) \
  template <>                                             \
  class fragment<Use, m, n, k, Item, Layout> : public opkit_detail::Fragment<Item, count> {};
#define OPKIT_FACTOR(Use, m, n, k, Item, share)                                       \
  OPKIT_FRAGMENT(Use, m, n, k, Item, row_major, __is_same(Item, __half) ? 16 : share) \
  OPKIT_FRAGMENT(Use, m, n, k, Item, col_major, __is_same(Item, __half) ? 16 : share)
#define OPKIT_FACTORS(m, n, k, Item)                \
  OPKIT_FACTOR(matrix_a, m, n, k, Item, m * k / 32) \
  OPKIT_FACTOR(matrix_b, m, n, k, Item, n * k / 32)
#define OPKIT_SUMS(m, n, k, Item) OPKIT_FRAGMENT(accumulator, m, n, k, Item, void, m * n / 32)
#define OPKIT_THREE_SHAPES(define, Item) \
  define(16, 16, 16, Item) define(32, 8, 16, Item) define(8, 32, 16, Item)
OPKIT_THREE_SHAPES(OPKIT_FACTORS, __half)
OPKIT_THREE_SHAPES(OPKIT_FACTORS, signed char)
OPKIT_THREE_SHAPES(OPKIT_FACTORS, unsigned char)
OPKIT_THREE_SHAPES(OPKIT_SUMS, __half)
OPKIT_THREE_SHAPES(OPKIT_SUMS, float)
OPKIT_THREE_SHAPES(OPKIT_SUMS, int)
#if OPKIT_HAS_SM(80)
OPKIT_THREE_SHAPES(OPKIT_FACTORS, __nv_bfloat16)
OPKIT_FACTORS(16, 16, 8, precision::tf32)
OPKIT_SUMS(16, 16, 8, float)
OPKIT_FACTORS(8, 8, 4, double)
OPKIT_SUMS(8, 8, 4, double)
#endif

template <class Item, int Count>
OPKIT_INLINE void fill_fragment(opkit_detail::Fragment<Item, Count>& part,
                                opkit_detail::Stored<Item> value) {
  for (int i = 0; i < Count; i++) part.x[i] = value;
}

template <int Rows, int Columns, int Depth, class Item, class Layout>
OPKIT_INLINE void load_matrix_sync(fragment<matrix_a, Rows, Columns, Depth, Item, Layout>& part,
                                   const opkit_detail::Stored<Item>* from, unsigned stride) {
  opkit_load_matrix(&part, part.num_elements, from, stride, opkit_detail::ROLE_A,
                    opkit_detail::Number<Item>::code, Rows, Depth, __is_same(Layout, row_major));
}

template <int Rows, int Columns, int Depth, class Item, class Layout>
OPKIT_INLINE void load_matrix_sync(fragment<matrix_b, Rows, Columns, Depth, Item, Layout>& part,
                                   const opkit_detail::Stored<Item>* from, unsigned stride) {
  opkit_load_matrix(&part, part.num_elements, from, stride, opkit_detail::ROLE_B,
                    opkit_detail::Number<Item>::code, Columns, Depth, __is_same(Layout, col_major));
}

template <int Rows, int Columns, int Depth, class Item>
OPKIT_INLINE void load_matrix_sync(fragment<accumulator, Rows, Columns, Depth, Item>& part,
                                   const opkit_detail::Stored<Item>* from, unsigned stride,
                                   layout_t layout) {
  opkit_load_matrix(&part, part.num_elements, from, stride, opkit_detail::ROLE_SUM,
                    opkit_detail::Number<Item>::code, Rows, Columns, layout == mem_row_major);
}

template <int Rows, int Columns, int Depth, class Item>
OPKIT_INLINE void store_matrix_sync(opkit_detail::Stored<Item>* to,
                                    const fragment<accumulator, Rows, Columns, Depth, Item>& part,
                                    unsigned stride, layout_t layout) {
  opkit_store_matrix(&part, to, stride, opkit_detail::Number<Item>::code, Rows, Columns,
                     layout == mem_row_major);
}

template <int Rows, int Columns, int Depth, class Item, class After, class Before, class LayoutA,
          class LayoutB, class... Flag>
OPKIT_INLINE void mma_sync(fragment<accumulator, Rows, Columns, Depth, After>& d,
                           const fragment<matrix_a, Rows, Columns, Depth, Item, LayoutA>& a,
                           const fragment<matrix_b, Rows, Columns, Depth, Item, LayoutB>& b,
                           const fragment<accumulator, Rows, Columns, Depth, Before>& c,
                           Flag... saturates) {
  using opkit_detail::accumulates_in, opkit_detail::Number;
  static_assert(accumulates_in<Item, After>() && accumulates_in<Item, Before>(),
                "the tensor cores have no accumulator of this type for these matrices");
  static_assert(sizeof...(Flag) <= __is_integral(Item), "only sums of integers can saturate");
  opkit_mma(&d, &a, &b, &c, Rows, Columns, Depth, Number<After>::code, Number<Item>::code,
            Number<Item>::code, Number<Before>::code, (false | ... | bool(saturates)));
}
}  // namespace nvcuda::wmma

#pragma clang force_cuda_host_device end
