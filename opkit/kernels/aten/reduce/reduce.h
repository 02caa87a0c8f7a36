// Reductions along any axes. cpu.py chooses the direction and the sizes.
//
// A row is the elements that go into one result. Vectors must follow memory, so there are two ways:
//
//   by rows     a row's elements are neighbours, as in x.sum(-1): a vector holds 8 of one row
//   by columns  different rows' elements are, as in x.sum(0): a vector holds one each of 8 rows
//
// What is computed is an `Op`:
//
//   T, Result               the type that it reads, and that of its first result
//   Partial                 what it knows of some of a row's elements
//   start(), join(a, b)     that of none, and of two sets together
//   add_run                 takes in n elements of one row
//   add_lines<k>            takes in k elements of each of n rows, from lines `gap` apart
//   first, second           the results, from a whole row's Partial and its size
//
// An Op whose vector loops may overflow on the way to a finite result says `can_overflow`, and has:
//
//   is_finite(partial)      if not, the row is reduced again
//   carefully(each)         that second reduce; `each(take)` calls `take` with every element
//   shrunk(partial)         a finite partial, made small enough to be joined with other parts
//
// Both ways of adding are told their first element's position in the row, and the step to the next.

#include "cpu/lanes.h"

constexpr int lines_at_once = 8;  // so that the partials are loaded and stored that much less often
constexpr int most_columns = 1024;
constexpr int buffer_bytes = 16384;
constexpr int most_partial_words = 3;  // scratch memory has room for so many int64s a Partial

// `of(x[0])`, `of(x[gap])`, ... joined in pairs, then in pairs of pairs.
template <int lines, class T, class Of, class Join>
OK_INLINE T reduce_column(const T* x, int64 gap, Of of, Join join) {
  constexpr int half = lines / 2;
  if constexpr (lines == 1) {
    return of(*x);
  } else {
    const T upper = reduce_column<half>(x, gap, of, join);
    return join(upper, reduce_column<half>(x + half * gap, gap, of, join));
  }
}

// What an Op has unless it says otherwise.
template <class Type> struct Basic {
  using T = Type;
  using Result = T;
  using Second = T;
  static constexpr int run_bytes = 1 << 17;  // the most that add_run gets
  static constexpr bool has_second = false, has_position = false, can_overflow = false;
  static constexpr bool reads_integers = dtype_of<T> == Dtype::int64;
  template <class Partial> bool is_settled(Partial) const { return false; }
  template <class Partial> Partial shrunk(Partial partial) const { return partial; }
};

// The two operands of `along` are the input and the position in the row; those of `across` are the
// input and the results.
template <class Op> struct Reducer {
  using T = typename Op::T;
  using Partial = typename Op::Partial;
  static_assert(sizeof(Partial) <= most_partial_words * sizeof(int64));

  Op op;
  Source<T, Op::reads_integers> source;
  const Axes<2>& along;
  int64 gap;  // between neighbouring rows
  Partial partials[most_columns];
  alignas(64) T buffer[buffer_bytes / sizeof(T)];

  // Written out, so that the arrays are not filled with zeros.
  Reducer(Op op, decltype(source) source, const Axes<2>& along, int64 gap)
      : op(op), source(source), along(along), gap(gap) {}

  void clear(int64 width) {
    OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) partials[j] = op.start();
  }

  // Elements `begin` to `end` of `width` rows, the first of which starts at `offset`.
  void by_rows(int64 offset, int64 width, int64 begin, int64 end) {
    const int64 most = (source.is_dense(along.step(0)) ? Op::run_bytes : buffer_bytes) / sizeof(T);
    clear(width);
    for (int64 n; begin < end; begin += n) {
      const auto [at, room] = along.locate(begin);
      n = least(least(room, end - begin), most);
      for (int64 j = 0; j < width; ++j) {
        if (op.is_settled(partials[j])) continue;
        const T* x = source.read(offset + at[0] + j * gap, along.step(0), n, buffer);
        op.add_run(partials[j], x, n, at[1], along.step(1));
      }
    }
  }

  // The same. A line is one element of each row. Where lines are too short for vectors but follow
  // one another in memory, as in a tall, thin matrix, `group` of them pass for one.
  void by_columns(int64 offset, int64 width, int64 begin, int64 end, int64 group) {
    const int64 full = width * group;
    const int64 line_gap = along.step(0) * group, step = along.step(1) * group;
    clear(full);
    while (begin < end) {
      const auto [at, room] = along.locate(begin);
      const int64 left = least(room, end - begin), rounds = left / (lines_at_once * group);
      // The lines of a round lie far apart, so that each continues a long stream through memory.
      for (int64 round = 0; round < rounds; ++round) {
        const int64 start = offset + at[0] + round * line_gap;
        const T* x = source.read(start, gap, full, buffer);
        for (int k = 1; x == buffer && k < lines_at_once; ++k) {
          source.read(start + k * rounds * line_gap, gap, full, buffer + k * full);
        }
        const int64 x_gap = x == buffer ? full : rounds * line_gap, position = at[1] + round * step;
        op.template add_lines<lines_at_once>(partials, x, x_gap, full, position, rounds * step);
      }
      begin += rounds * lines_at_once * group;
      if (rounds == 0) {
        const int64 n = least(left, group) * width;
        const T* x = source.read(offset + at[0], gap, n, buffer);
        op.template add_lines<1>(partials, x, 0, n, at[1], step);
        begin += least(left, group);
      }
    }
    OK_SCALAR_LOOP for (int64 line = 1; line < group; ++line) {
      OK_SCALAR_LOOP for (int64 j = 0; j < width; ++j) {
        Partial other = partials[line * width + j];
        if constexpr (Op::has_position) other.position += line * along.step(1);
        partials[j] = op.join(partials[j], other);
      }
    }
  }

  // Looking at the partials afterwards costs the ordinary path nothing for each element.
  void redo_overflows(int64 offset, int64 width, int64 begin, int64 end) {
    int64 overflows = 0;
    OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) {
      overflows |= !op.is_finite(partials[j] = op.shrunk(partials[j]));
    }
    OK_SCALAR_LOOP for (int64 j = 0; overflows && j < width; ++j) {
      if (op.is_finite(partials[j])) continue;
      partials[j] = op.carefully([&](auto take) {
        for (int64 i = begin, n; i < end; i += n) {
          const auto [at, room] = along.locate(i);
          n = least(least(room, end - i), buffer_bytes / sizeof(T));
          const T* x = source.read(offset + at[0] + j * gap, along.step(0), n, buffer);
          OK_SCALAR_LOOP for (int64 k = 0; k < n; ++k) {
            take(x[k]);
            if (x[k] != x[k]) return;  // nothing can change a NaN
          }
        }
      });
    }
  }

  template <class Out, class Finish>
  void finish(Target<Out> target, int64 offset, int64 step, int64 width, Finish result) {
    Out results[most_columns];
    Out* out = target.place(offset, step, results);
    OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) out[j] = result(partials[j]);
    target.write(offset, step, width, out);
  }
};

struct ReducePlan {
  int64 start, out_start; // where the iterators begin
  int64 dtype, out_dtype;
  int64 width;            // rows in a tile
  int64 group;            // 0 to go by rows
  int64 parts, part_size; // into which each row is cut
  int64 bits;             // a setting of the Op's
};

// An item is one part of a tile of rows. With several parts the partials go to `scratch`, and a
// second launch, in which an item is a tile, `joins` them in order. The cuts depend on the shape
// alone, so the bits do not depend on the threads.
template <class Op>
void reduce(ok::Range items, const void* x, void* first, void* second, void* scratch,
          const int64* settings, const int64* across_axes, const int64* along_axes, double option,
          bool joins) {
  const auto& plan = *reinterpret_cast<const ReducePlan*>(settings);
  const auto &across = Axes<2>::at(across_axes), &along = Axes<2>::at(along_axes);
  const Op op(plan.bits, option);
  Reducer<Op> reducer(op, {x, Dtype(plan.dtype)}, along, across.step(0));
  const int64 parts = joins ? 1 : plan.parts;

  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 tile = item / parts, part = item % parts;
    const auto [at, width] = across.tile(tile, plan.width);
    const auto saved = [&](int64 part) {
      return static_cast<typename Op::Partial*>(scratch) + (tile * plan.parts + part) * plan.width;
    };
    auto* partials = reducer.partials;

    if (joins) {
      reducer.clear(width);
      OK_SCALAR_LOOP for (int64 k = 0; k < plan.parts; ++k) {
        const auto* other = saved(k);
        OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) {
          partials[j] = op.join(partials[j], other[j]);
        }
      }
    } else {
      const int64 begin = part * plan.part_size, end = least(begin + plan.part_size, along.size);
      if (plan.group) reducer.by_columns(plan.start + at[0], width, begin, end, plan.group);
      else reducer.by_rows(plan.start + at[0], width, begin, end);
      if constexpr (Op::can_overflow) reducer.redo_overflows(plan.start + at[0], width, begin, end);
    }

    if (parts > 1) {
      OK_SCALAR_LOOP for (int64 j = 0; j < width; ++j) saved(part)[j] = partials[j];
      continue;
    }
    const Dtype dtype = Dtype(plan.out_dtype);
    const int64 to = plan.out_start + at[1];
    if (first) {
      reducer.finish(Target<typename Op::Result>{first, dtype}, to, across.step(1), width,
                    [&](auto partial) { return op.first(partial, along.size); });
    }
    if constexpr (Op::has_second) {
      if (!second) continue;
      const Target<typename Op::Second> target = {second, Op::has_position ? Dtype::int64 : dtype};
      reducer.finish(target, to, across.step(1), width,
                    [&](auto partial) { return op.second(partial, along.size); });
    }
  }
}
