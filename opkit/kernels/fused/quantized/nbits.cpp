// Floats times quantized weights. nbits.py describes how the weights are packed: a line holds one
// word for each column of a panel, and a word holds the codes of 4, 8 or 16 rows.
//
// With one row on the left each weight is used once, so it becomes a float only in a register, and
// the time is that of reading the codes. With more, a slab of floats is made in the cache, and the
// rest is the ordinary float product.

#include "cpu/bands.h"

constexpr int N = register_lanes<float>, line = panel_width<float>, vectors = line / N;
using Floats = Register<float>;
using Words = Register<unsigned>;

struct Header { Floats scales[vectors], zero_points[vectors]; };  // of one block of a panel

template <int Bits> struct Weights {
  static constexpr int per_word = 32 / Bits;
  const unsigned* data;
  int64 blocks, block_size, header;  // the header's lines are the scales and any zero points

  OK_METHOD const unsigned* block(int64 column, int64 index) const {
    return data + (column / line * blocks + index) * (header + block_size / per_word) * line;
  }
  OK_METHOD Header header_of(const unsigned* block) const {
    constexpr float middle = 1 << (Bits - 1);
    Header found;
    OK_UNROLLED for (int j = 0; j < vectors; ++j) {
      found.scales[j] = Floats(load<N>(block + j * N));
      found.zero_points[j] = header > 1 ? Floats(load<N>(block + line + j * N)) : middle - Floats{};
    }
    return found;
  }
  // One code of each word, less the zero point. A code is masked where it lies, and the
  // multiply-add that subtracts also scales it down, which saves a shift.
  OK_METHOD static Floats centred(Words words, int place, Floats zero_points) {
    const int shift = place * Bits;
    if (place == per_word - 1) return as_floats(words >> shift) - zero_points;  // it has the sign
    const Floats code = as_floats(words & ((1u << Bits) - 1) << shift);
    return multiply_add(code, 1.0f / (1u << shift) - Floats{}, -zero_points);
  }
  OK_METHOD static Floats as_floats(Words x) {
    return __builtin_convertvector(Register<int>(x), Floats);
  }
};

// Ask for the codes 8 kB ahead. By itself, the processor keeps too few requests under way.
OK_INLINE void fetch_after(const unsigned* words) { __builtin_prefetch(words + 128 * line); }

// The sums of one row with one panel. The scale is applied once for each block.
template <int Bits>
OK_INLINE void multiply_one_row(const float* x, Weights<Bits> w, int64 inner, int64 column,
                                float* out) {
  constexpr int per_word = w.per_word;
  constexpr int chains = 4 / vectors;  // four sums in all, so that none waits for its last term
  Floats totals[vectors] = {};
  for (int64 index = 0, k = 0; k < inner; ++index) {
    const unsigned *block = w.block(column, index), *words = block + w.header * line;
    const Header header = w.header_of(block);
    Floats sums[vectors][chains] = {};
    const auto add_line = [&](int64 count) OK_METHOD {
      OK_UNROLLED for (int place = 0; place < per_word; ++place)
        OK_UNROLLED for (int j = 0; j < vectors && place < count; ++j) {
          const Floats weight = w.centred(load<N>(words + j * N), place, header.zero_points[j]);
          Floats& sum = sums[j][place % chains];
          sum = multiply_add(x[k + place] - Floats{}, weight, sum);
        }
    };
    const int64 end = least(k + w.block_size, inner);
    fetch_after(block), fetch_after(words - line);
    OK_SCALAR_LOOP for (; k + per_word <= end; k += per_word, words += line)
      fetch_after(words), add_line(per_word);
    if (k < end) add_line(end - k), k = end;
    OK_UNROLLED for (int j = 0; j < vectors; ++j) {
      OK_UNROLLED for (int chain = 1; chain < chains; ++chain) sums[j][0] += sums[j][chain];
      totals[j] = multiply_add(sums[j][0], header.scales[j], totals[j]);
    }
  }
  OK_UNROLLED for (int j = 0; j < vectors; ++j) store(out + j * N, totals[j]);
}

// Writes `depth` rows of one panel as floats, from row `first` on, and the rest of the last word.
template <int Bits>
OK_APART void expand(Weights<Bits> w, int64 column, int64 first, int64 depth, float* out) {
  constexpr int per_word = w.per_word;
  for (int64 k = first, index = k / w.block_size; k < first + depth; ++index) {
    const int64 end = least((index + 1) * w.block_size, first + depth);
    const unsigned* block = w.block(column, index);
    const unsigned* words = block + (w.header + (k - index * w.block_size) / per_word) * line;
    const Header header = w.header_of(block);
    fetch_after(block);
    OK_SCALAR_LOOP for (; k < end; k += per_word, words += line, out += per_word * line) {
      fetch_after(words);
      OK_UNROLLED for (int j = 0; j < vectors; ++j) {
        const Words codes = load<N>(words + j * N);
        OK_UNROLLED for (int place = 0; place < per_word; ++place)
          store(out + place * line + j * N,
                w.centred(codes, place, header.zero_points[j]) * header.scales[j]);
      }
    }
  }
}

template <int Bits>
void multiply_nbits(ok::Range items, const float* x, int64 x_pitch, const int* packed,
                    int64 block_size, int64 header, float* out, int64 rows, int64 inner,
                    int64 columns, const float* bias, const float* residual, int64 residual_pitch,
                    const float* gate, int64 gate_pitch, int activation, float alpha, float beta) {
  constexpr int width = strip_width<float>;
  const Weights<Bits> w{reinterpret_cast<const unsigned*>(packed),
                        ceiling_divide(inner, block_size), block_size, header};
  const Epilogue<float> epilogue{{out, columns}, bias, {residual, residual_pitch},
                                 Activation(activation), alpha, beta, {gate, gate_pitch}};
  for (int64 item = items.begin; item < items.end; ++item) {
    const Block block = block_at<float>(item, rows, columns);
    if (rows == 1) {
      alignas(64) float sums[width];
      OK_SCALAR_LOOP for (int64 j = 0; j < block.columns; j += line)
        multiply_one_row(x, w, inner, block.column + j, sums + j);
      finish(epilogue, {sums, width}, block);
      continue;
    }
    const auto slab_at = [&](int64 first, int64 depth, float* spare) OK_METHOD {
      for (int64 j = 0; j < block.columns; j += line)
        expand(w, block.column + j, first, depth, spare + j * slab_depth);
      const unsigned* next = first + depth < inner
                                 ? w.block(block.column, (first + depth) / block_size)
                                 : w.block(block.column + width, 0);
      return Slab<float>{{spare, line, line * slab_depth},
                         {reinterpret_cast<const float*>(next), line, w.block(line, 0) - w.data}};
    };
    multiply_block<float>({x, x_pitch, 1}, slab_at, inner, block, epilogue);
  }
}
