// What a generated row is written with. loop.cpp calls it for each row of the operands.

#define OK_INLINED __attribute__((always_inline))  // for a lambda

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
  Repeated(int64 address, int64) { __builtin_memcpy(&value, (const void*)address, sizeof(T)); }
  T operator[](int64) const { return value; }
};
template <class T> struct Strided {
  int64 address, step;
  Strided(int64 address, int64 step) : address(address), step(step) {}
  T& operator[](int64 i) const { return *reinterpret_cast<T*>(address + i * step); }
};

// A row whose functions have two paths. A trial stores nothing, since the output may be an input,
// so the compiler keeps only as much of it as finds out whether the arguments are ordinary.
template <class Element> OK_INLINE void in_blocks(int64 n, Element element) {
  for (int64 begin = 0, end; begin < n; begin = end) {
    end = minimum(begin + 512, n);  // few enough to stay in the first-level cache
    int misfits = 0;
    OK_INDEPENDENT for (int64 i = begin; i < end; ++i) element(Quick{misfits}, true, i);
    if (misfits) {
      OK_INDEPENDENT for (int64 i = begin; i < end; ++i) element(Careful(), false, i);
    } else {
      OK_INDEPENDENT for (int64 i = begin; i < end; ++i) element(Quick{misfits}, false, i);
    }
  }
}

}  // namespace ok
