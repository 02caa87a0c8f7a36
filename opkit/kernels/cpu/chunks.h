// A chunk is a number of consecutive elements along one axis of a tensor. This header reads and
// writes chunks in the form that a vectorized loop needs.
//
// A kernel computes on dense arrays of one type, T. A chunk that is such an array already is used
// in place. Any other stride or dtype goes by way of a buffer that stays in the first-level cache.
// So strides and dtypes are run-time values, and one compiled kernel serves many of each.

#include "cpu/hints.h"

constexpr int chunk_length = 1024;  // the most elements in a chunk

// Some of the axes of a few tensors, as rows.py packs them. The innermost axis is the first.
template <int operands> struct Axes {
  int64 size, rank;
  struct { int64 length, step[operands]; } axis[64];

  struct Place {
    int64 offset[operands];  // in elements
    int64 room;              // how many elements the chunk has from here on
  };

  // Where element number `count` is. With one axis this takes no division.
  Place locate(int64 count) const {
    Place place = {};
    OK_SCALAR_LOOP for (int64 a = 0; a < rank; ++a) {
      int64 index = count;
      if (a + 1 < rank) index = count % axis[a].length, count /= axis[a].length;
      if (a == 0) place.room = axis[0].length - index;
      for (int k = 0; k < operands; ++k) place.offset[k] += index * axis[a].step[k];
    }
    return place;
  }

  // Where tile `number` is, when the innermost axis is cut into tiles of `most` elements. `room` is
  // the size of that tile.
  Place tile(int64 number, int64 most) const {
    const int64 length = axis[0].length, each = (length + most - 1) / most;
    Place place = locate(rank == 1 ? number * most : number / each * length + number % each * most);
    place.room = least(place.room, most);
    return place;
  }

  int64 step(int operand) const { return axis[0].step[operand]; }
  static const Axes& at(const int64* packed) { return *reinterpret_cast<const Axes*>(packed); }
};

template <class T> constexpr bool is_float = T(0.5) != 0;
template <class T> constexpr Dtype dtype_of =
    is_float<T>      ? (sizeof(T) == 4 ? Dtype::float32 : Dtype::float64)
    : sizeof(T) == 1 ? Dtype::uint8
    : sizeof(T) == 2 ? Dtype::int16
    : sizeof(T) == 4 ? Dtype::int32
                     : Dtype::int64;

// A bool as it is stored. In borrowed memory any nonzero byte means True, but a C++ bool may hold
// only 0 or 1.
struct Truth { ok::uint8 byte; };

template <class To, class From> OK_INLINE void convert(From x, To& to) { to = ok::to<To>(x); }
template <class To> OK_INLINE void convert(Truth x, To& to) { to = x.byte != 0; }
template <class From> OK_INLINE void convert(From x, Truth& to) { to.byte = x != 0; }

// Calls `use` with a value of the C++ type for `dtype`. To keep compiles short, only some types are
// instantiated: T, the narrower floats if T is a float, and with `integers` the integers.
template <class T, bool integers, class Use> OK_INLINE void with_type(Dtype dtype, Use use) {
  if (dtype == dtype_of<T>) return use(T());
  if constexpr (is_float<T>) {
    if (dtype == Dtype::float16) return use(ok::float16());
    if (dtype == Dtype::bfloat16) return use(ok::bfloat16());
    if constexpr (sizeof(T) == 8) if (dtype == Dtype::float32) return use(float());
  }
  if constexpr (integers) {
    if (dtype == Dtype::uint8) return use(ok::uint8());
    if (dtype == Dtype::int8) return use(ok::int8());
    if (dtype == Dtype::int16) return use(ok::int16());
    if (dtype == Dtype::int32) return use(ok::int32());
    if (dtype == Dtype::int64) return use(int64());
  }
  if constexpr (integers || dtype_of<T> == Dtype::uint8) use(Truth());
}

// A tensor that is read as T.
template <class T, bool integers = dtype_of<T> == Dtype::int64> struct Source {
  const void* data;
  Dtype dtype;

  bool is_dense(int64 step) const { return step == 1 && dtype == dtype_of<T>; }

  // Reads n elements. It returns the tensor's own memory if they are dense and of type T, and
  // otherwise copies them into `buffer`.
  const T* read(int64 offset, int64 step, int64 n, T* buffer) const {
    if (is_dense(step)) return static_cast<const T*>(data) + offset;
    gather(*this, offset, step, n, buffer);
    return buffer;
  }

  OK_APART void gather(Source source, int64 offset, int64 step, int64 n, T* buffer) {
    with_type<T, integers>(source.dtype, [&](auto type) {
      const auto* x = static_cast<const decltype(type)*>(source.data) + offset;
      if (step == 1) {
        OK_VECTOR_LOOP for (int64 i = 0; i < n; ++i) convert(x[i], buffer[i]);
      } else {
        OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) convert(x[i * step], buffer[i]);
      }
    });
  }
};

// A tensor that is written from T. A chunk is computed at `place`, and then handed to `write`.
template <class T> struct Target {
  void* data;
  Dtype dtype;

  bool is_dense(int64 step) const { return step == 1 && dtype == dtype_of<T>; }

  T* place(int64 offset, int64 step, T* buffer) const {
    return is_dense(step) ? static_cast<T*>(data) + offset : buffer;
  }

  void write(int64 offset, int64 step, int64 n, const T* values) const {
    if (!is_dense(step)) scatter(*this, offset, step, n, values);
  }

  OK_APART void scatter(Target target, int64 offset, int64 step, int64 n, const T* values) {
    with_type<T, dtype_of<T> == Dtype::int64>(target.dtype, [&](auto type) {
      auto* out = static_cast<decltype(type)*>(target.data) + offset;
      if (step == 1) {
        OK_VECTOR_LOOP for (int64 i = 0; i < n; ++i) convert(values[i], out[i]);
      } else {
        OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) convert(values[i], out[i * step]);
      }
    });
  }
};
