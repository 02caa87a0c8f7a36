// Counting through nested loops of any depth, with an offset into a source and one into a target.

using ok::int64;

struct Odometer {
  struct Wheel { int64 length, from, to; };  // an axis, and its two strides
  const Wheel* wheels;  // innermost first
  int64 rank, from = 0, to = 0;
  int64 index[66];

  // Only the start divides. After that, moving on is an addition.
  Odometer(const int64* axes, int64 rank, int64 start)
      : wheels(reinterpret_cast<const Wheel*>(axes)), rank(rank) {
    for (int axis = 0; axis < rank; start /= wheels[axis++].length) {
      index[axis] = 0;
      turn(axis, start % wheels[axis].length);
    }
  }

  void turn(int axis, int64 steps) {
    index[axis] += steps;
    from += steps * wheels[axis].from;
    to += steps * wheels[axis].to;
  }

  void advance() {
    for (int axis = 0; axis < rank; ++axis) {
      if (index[axis] + 1 < wheels[axis].length) return turn(axis, 1);
      turn(axis, -index[axis]);
    }
  }
};
