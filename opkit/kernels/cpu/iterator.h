// Counting through nested loops of any depth, with an offset into a source and one into a target.

using ok::int64;

struct Iterator {
  struct Axis { int64 length, from, to; };  // an axis, and its two strides
  const Axis* axes;  // innermost first
  int64 rank, from = 0, to = 0;
  int64 index[66];

  // Only the constructor needs divisions. After that, `advance` uses additions alone.
  Iterator(const int64* fields, int64 rank, int64 start)
      : axes(reinterpret_cast<const Axis*>(fields)), rank(rank) {
    for (int axis = 0; axis < rank; start /= axes[axis++].length) {
      index[axis] = 0;
      turn(axis, start % axes[axis].length);
    }
  }

  void turn(int axis, int64 steps) {
    index[axis] += steps;
    from += steps * axes[axis].from;
    to += steps * axes[axis].to;
  }

  void advance() {
    for (int axis = 0; axis < rank; ++axis) {
      if (index[axis] + 1 < axes[axis].length) return turn(axis, 1);
      turn(axis, -index[axis]);
    }
  }
};
