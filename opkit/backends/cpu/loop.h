// The walk over strided operands. The generated part supplies `row`: the innermost axis.

#if defined(_WIN32)
#define OK_EXPORT extern "C" __declspec(dllexport)
#else
#define OK_EXPORT extern "C"
#endif

// An output is an input itself or apart from it, so iterations never depend on one another.
#if defined(__clang__)
#define OK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) interleave_count(4)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define OK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace ok {

// The three ways to step along a row. Which one is known when compiling, so that the compiler can
// load whole vectors from a Dense operand, and read a Repeated one once.
template <class T> struct Dense {
  T* data;
  Dense(int64 address, int64) : data(reinterpret_cast<T*>(address)) {}
  T& operator[](int64 i) const { return data[i]; }
};
template <class T> struct Repeated {
  T value;
  Repeated(int64 address, int64) : value(*reinterpret_cast<T*>(address)) {}
  T operator[](int64) const { return value; }
};
template <class T> struct Strided {
  int64 address, step;
  Strided(int64 address, int64 step) : address(address), step(step) {}
  T& operator[](int64 i) const { return *reinterpret_cast<T*>(address + i * step); }
};

constexpr int max_rank = 64;  // NumPy's limit

// Filled by loops.py.
template <int operands> struct Job {
  int64 next;  // the first element that no thread has claimed yet
  int64 count, chunk, rank;
  int64 address[operands];
  struct Axis { int64 length, step[operands]; } axes[max_rank];  // innermost first; steps in bytes
};

// Elements `begin` to `end`, counted in the order of the walk, one row at a time.
template <int operands, class Row>
OK_INLINE void walk(const Job<operands>& job, int64 begin, int64 end, Row row) {
  int64 index[max_rank], address[operands];
  const auto move = [&](int axis, int64 steps) {
    index[axis] += steps;
    for (int k = 0; k < operands; ++k) address[k] += steps * job.axes[axis].step[k];
  };
  for (int k = 0; k < operands; ++k) address[k] = job.address[k];
  for (int64 axis = 0, rest = begin; axis < job.rank; rest /= job.axes[axis++].length) {
    index[axis] = 0;
    move(axis, rest % job.axes[axis].length);
  }
  while (begin < end) {
    const int64 room = job.axes[0].length - index[0];
    const int64 n = room < end - begin ? room : end - begin;
    row(address, job.axes[0].step, n);
    begin += n;
    move(0, n);
    for (int axis = 0; axis + 1 < job.rank && index[axis] == job.axes[axis].length; ++axis) {
      move(axis, -index[axis]);
      move(axis + 1, 1);
    }
  }
}

// Every thread runs this. Claiming chunks, rather than splitting evenly, lets the thread that
// starts first or runs faster do more.
template <int operands, class Row> OK_INLINE void share(Job<operands>& job, Row row) {
  for (;;) {
    const int64 begin = __atomic_fetch_add(&job.next, job.chunk, __ATOMIC_RELAXED);
    if (begin >= job.count) return;
    walk(job, begin, begin + job.chunk < job.count ? begin + job.chunk : job.count, row);
  }
}

}  // namespace ok
