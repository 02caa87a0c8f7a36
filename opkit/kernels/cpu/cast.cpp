// Converting a dense tensor to another dtype. The target is chosen at run time, so that ten
// kernels serve all the pairs.

#include "cpu/hints.h"

template <class To, bool from_bool, class From>
OK_INLINE void convert(ok::Range range, const From* __restrict x, void* target) {
  To* __restrict out = static_cast<To*>(target);
#if defined(__clang__)
#pragma clang loop interleave_count(1) unroll(disable)  // ten loops must compile quickly
#endif
  for (int64 i = range.begin; i < range.end; ++i) {
    if constexpr (from_bool) out[i] = ok::to<To>(int(x[i] != 0));  // any byte but 0 is True
    else out[i] = ok::to<To>(x[i]);
  }
}

template <class From, bool from_bool>
void cast(ok::Range range, const void* source, void* out, int target) {
  const From* x = static_cast<const From*>(source);
  switch (Dtype(target)) {
    case Dtype::boolean: return convert<bool, from_bool>(range, x, out);
    case Dtype::uint8: return convert<ok::uint8, from_bool>(range, x, out);
    case Dtype::int8: return convert<ok::int8, from_bool>(range, x, out);
    case Dtype::int16: return convert<ok::int16, from_bool>(range, x, out);
    case Dtype::int32: return convert<ok::int32, from_bool>(range, x, out);
    case Dtype::int64: return convert<int64, from_bool>(range, x, out);
    case Dtype::float16: return convert<ok::float16, from_bool>(range, x, out);
    case Dtype::bfloat16: return convert<ok::bfloat16, from_bool>(range, x, out);
    case Dtype::float32: return convert<ok::float32, from_bool>(range, x, out);
    case Dtype::float64: return convert<ok::float64, from_bool>(range, x, out);
  }
}
