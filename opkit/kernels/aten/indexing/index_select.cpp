// out[o, i, :] = x[o, index[i], :]. T is an integer of the elements' size.

#include "cpu/vectors.h"

template <class T> OK_INLINE void copy_slice(const T* x, int64 step, T* out, int64 length) {
  constexpr int N = 32 / sizeof(T);
  if (step == 1 && length >= N)
    in_runs_of<N>(0, length, [&](int64 i) OK_METHOD { store(out + i, load<N>(x + i)); });
  else
    for (int64 i = 0; i < length; ++i) out[i] = x[i * step];
}

// An item is one slice of the result. `strides` has x's three, and the index's own.
template <class T>
void take(ok::Range items, const void* source, const int64* index, void* target, int64 count,
          int64 length, const int64* strides) {
  const int64 between = strides[1], within = strides[2], step = strides[3];
  for (int64 outer = items.begin / count; outer * count < items.end; ++outer) {
    const T* x = static_cast<const T*>(source) + outer * strides[0];
    T* out = static_cast<T*>(target) + outer * count * length;
    const int64 begin = greatest(items.begin - outer * count, 0ll),
                end = least(items.end - outer * count, count);
    if (length == 1)
      for (int64 i = begin; i < end; ++i) out[i] = x[index[i * step] * between];
    else
      for (int64 i = begin; i < end; ++i)
        copy_slice(x + index[i * step] * between, within, out + i * length, length);
  }
}
