// Vectors, for the loops that a compiler may not vectorise by itself.
//
// Float addition is not associative, so without fast-math a plain `sum += x[i]` stays one element
// at a time, each waiting for the last. Here the order is spelled out: element i goes to lane i % 32,
// say, and the lanes meet at the end. That is faster, and more accurate too.

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wpsabi"
#endif

// 32 bytes on every processor, so that the order of a sum does not depend on the machine.
template <class T> constexpr int lanes = 32 / sizeof(T);

template <class T, int count> struct VectorOf {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};
template <class T, int count = lanes<T>> using Vector = typename VectorOf<T, count>::type;

template <class T> OK_INLINE Vector<T> load(const T* x) {
  Vector<T> vector;
  __builtin_memcpy(&vector, x, sizeof vector);  // one instruction, at any alignment
  return vector;
}
template <class T> OK_INLINE void store(T* out, Vector<T> vector) {
  __builtin_memcpy(out, &vector, sizeof vector);
}
template <class T> OK_INLINE Vector<T> repeated(T x) { return x - Vector<T>{}; }

// Joins the halves of a vector until one element is left.
template <class T, int count, class Join> OK_INLINE T fold_lanes(Vector<T, count> vector, Join join) {
  if constexpr (count == 2) {
    const Vector<T, 2> swapped = {vector[1], vector[0]};
    return join(vector, swapped)[0];
  } else {
    struct Halves { Vector<T, count / 2> low, high; };
    const auto [low, high] = ok::bit_cast<Halves>(vector);
    return fold_lanes<T, count / 2>(join(low, high), join);
  }
}

// All of `of(x[i])`, joined. Both functions take vectors.
template <class T, class Of, class Join>
OK_INLINE T fold_run(const T* x, int64 n, T neutral, Of of, Join join) {
  constexpr int width = lanes<T>;
  const Vector<T> nothing = repeated(neutral);
  Vector<T> a = nothing;
  if (n < width) {
    OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) a = join(a, of(repeated(x[i])));
    return a[0];
  }
  int64 i = 0;
  if (n >= 4 * width) {
    Vector<T> b = a, c = a, d = a;  // four chains, since each step waits for the one before
    OK_SCALAR_LOOP for (; i + 4 * width <= n; i += 4 * width) {
      a = join(a, of(load(x + i)));
      b = join(b, of(load(x + i + width)));
      c = join(c, of(load(x + i + 2 * width)));
      d = join(d, of(load(x + i + 3 * width)));
    }
    a = join(join(a, b), join(c, d));
  }
  OK_SCALAR_LOOP for (; i + width <= n; i += width) a = join(a, of(load(x + i)));
  if (i < n) {  // The last vector reaches back, and the lanes that were seen already are left out.
    Vector<T> lane;
    for (int k = 0; k < width; ++k) lane[k] = k;
    a = join(a, lane < repeated(T(width - (n - i))) ? nothing : of(load(x + n - width)));
  }
  return fold_lanes<T, width>(a, join);
}

// out[i] = f(x[i], more[i]...). `f` takes vectors and scalars, and `out` may be one of the inputs.
template <class T, class F, class... More>
OK_INLINE void map_run(T* out, int64 n, F f, const T* x, const More*... more) {
  constexpr int width = lanes<T>;
  if (n < width) {
    OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) out[i] = f(x[i], more[i]...);
    return;
  }
  // Computing a few elements twice is quicker than a scalar loop for what is left over.
  const Vector<T> last = f(load(x + n - width), load(more + n - width)...);
  OK_SCALAR_LOOP for (int64 i = 0; i < n - width; i += width) {
    store(out + i, f(load(x + i), load(more + i)...));
  }
  store(out + n - width, last);
}

constexpr auto itself = [](auto x) { return x; };
constexpr auto plus = [](auto a, auto b) { return a + b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };  // b, if either is NaN

template <class T> OK_INLINE T sum_run(const T* x, int64 n) { return fold_run(x, n, T(0), itself, plus); }

// A running total of many such sums, with more precision than T, so that it does not drift.
template <class T> struct Total {
  T value;
  Total operator+(Total other) const { return {value + other.value}; }
  T rounded() const { return value; }
};
template <> struct Total<float> {
  double value;
  Total operator+(Total other) const { return {value + other.value}; }
  double rounded() const { return value; }
};
template <> struct Total<double> {
  double value, lost;  // what rounding has taken from the value
  Total operator+(Total other) const {
    const ok::Pair sum = ok::exact_sum(value, other.value);
    return {sum.high, sum.low + (lost + other.lost)};
  }
  double rounded() const { return lost == lost ? value + lost : value; }  // NaN beside an infinity
};
