// Depthwise convolution: each result reads a window of one channel. That is too little work for a
// matrix product, so the windows are summed directly. The input is already padded.

#include "cpu/vectors.h"
#include "cpu/iterator.h"

template <class T> struct Taps {
  const int64* offsets;  // from a window's first element, in the input
  int64 count, channels;
  const T *weight, *bias;  // the weight is (count, channels); the bias may be null
};

// Computes several vectors of N results. Their sums are independent, so no addition waits for the
// one before. The lanes are channels in channels-last memory. Otherwise they are neighbouring
// pixels of a row, which share their weights.
template <int Vectors, int N, int Step, bool channels_last, class T>
OK_INLINE void convolve_vectors(const T* x, int64 step, T* out, const Taps<T>& taps, int64 channel,
                                int64 x_apart, int64 out_apart) {
  const auto of_channel = [&](const T* values) OK_METHOD {
    return channels_last ? load<N>(values + channel) : repeated<N>(values[channel]);
  };
  Vector<T, N> sums[Vectors];
  for (auto& sum : sums) sum = taps.bias ? of_channel(taps.bias) : repeated<N>(T(0));
  for (int64 tap = 0; tap < taps.count; ++tap) {
    const auto weight = of_channel(taps.weight + tap * taps.channels);
    const T* under = x + taps.offsets[tap];
    for (int k = 0; k < Vectors; ++k)
      sums[k] = multiply_add(load_every<N, Step>(under + k * x_apart, step), weight, sums[k]);
  }
  for (int k = 0; k < Vectors; ++k) store(out + k * out_apart, sums[k]);
}

// A tile of results: lines of `length`, which are dense in `out` and `step` apart in `x`.
struct Tile { int64 lines, x_apart, length, step; };

template <int N, int Step, bool channels_last, class T>
OK_INLINE void convolve_tile(const T* x, T* out, Tile tile, const Taps<T>& taps, int64 channel) {
  const auto some_lines = [&](auto vectors, int64 line) OK_METHOD {
    in_blocks_of<N>(0, tile.length, [&](int64 i) OK_METHOD {
      convolve_vectors<vectors, N, Step, channels_last>(
          x + line * tile.x_apart + i * tile.step, tile.step, out + line * tile.length + i, taps,
          channels_last ? i : channel, tile.x_apart, tile.length);
    });
  };
  constexpr int most = is_neon && N > lanes<T> ? 4 : 7;  // as many as stay in registers
  const auto many_lines = [&](int64 line) OK_METHOD { some_lines(Count<most>(), line); };
  if (tile.lines >= most) in_blocks_of<most>(0, tile.lines, many_lines);
  else
    for (int64 line = 0; line < tile.lines; ++line) some_lines(Count<1>(), line);
}

// `axes` counts the tiles. Unless channels are last, its last but one axis is the channel.
template <class T, bool channels_last>
void depthwise(ok::Range tiles, const T* x, const T* weight, const T* bias, T* out,
               const int64* axes, int64 rank, const int64* sides, const int64* offsets, int64 count,
               int64 channels) {
  const Taps<T> taps{offsets, count, channels, weight, bias};
  const Tile tile{sides[0], sides[1], sides[2], sides[3]};
  Iterator at(axes, rank, tiles.begin);
  for (int64 left = tiles.end - tiles.begin; left > 0; --left, at.advance()) {
    const T* from = x + at.from;
    T* to = out + at.to;
    const int64 channel = channels_last ? 0 : at.index[rank - 2];
    if (tile.length < 4) convolve_tile<1, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.length < 8 && tile.step == 1)
      convolve_tile<4, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.step == 1) convolve_tile<8, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.step == 2 && tile.length >= 8)
      convolve_tile<8, 2, channels_last>(from, to, tile, taps, channel);
    else convolve_tile<4, any_step, channels_last>(from, to, tile, taps, channel);
  }
}
