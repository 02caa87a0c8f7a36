// Depthwise convolution: each result has one channel under its window. That is too little for a
// matrix product, so the windows are summed where they lie, in an input that is padded already.

#include "cpu/packs.h"
#include "cpu/odometer.h"

template <class T> struct Taps {
  const ok::int64* offsets;  // from a window's first element, in the input
  ok::int64 count, channels;
  const T *weight, *bias;  // the weight is (count, channels); the bias may be null
};

// `Packs` packs of N results. They are independent sums, so no addition waits for the one before.
// Lanes are channels if those are last, and else neighbours in a row, which share their weights.
template <int Packs, int N, int Step, bool channels_last, class T>
OK_INLINE void weigh(const T* x, ok::int64 step, T* out, const Taps<T>& taps, ok::int64 channel,
                     ok::int64 x_apart, ok::int64 out_apart) {
  const auto of_channel = [&](const T* values) OK_METHOD {
    return channels_last ? load_pack<N>(values + channel) : splat<N>(values[channel]);
  };
  Pack<T, N> sums[Packs];
  for (auto& sum : sums) sum = taps.bias ? of_channel(taps.bias) : splat<N>(T(0));
  for (ok::int64 tap = 0; tap < taps.count; ++tap) {
    const auto weight = of_channel(taps.weight + tap * taps.channels);
    const T* under = x + taps.offsets[tap];
    for (int k = 0; k < Packs; ++k)
      sums[k] = multiply_add(load_every<N, Step>(under + k * x_apart, step), weight, sums[k]);
  }
  for (int k = 0; k < Packs; ++k) store_pack(out + k * out_apart, sums[k]);
}

// A tile of results: lines of `length`, which are dense in `out` and `step` apart in `x`.
struct Tile { ok::int64 lines, x_apart, length, step; };

template <int N, int Step, bool channels_last, class T>
OK_INLINE void weigh_tile(const T* x, T* out, Tile tile, const Taps<T>& taps, ok::int64 channel) {
  const auto some_lines = [&](auto packs, ok::int64 line) OK_METHOD {
    in_runs_of<N>(0, tile.length, [&](ok::int64 i) OK_METHOD {
      weigh<packs, N, Step, channels_last>(x + line * tile.x_apart + i * tile.step, tile.step,
                                           out + line * tile.length + i, taps,
                                           channels_last ? i : channel, tile.x_apart, tile.length);
    });
  };
  if (tile.lines >= 7) in_runs_of<7>(0, tile.lines, [&](ok::int64 line) OK_METHOD { some_lines(Count<7>(), line); });
  else for (ok::int64 line = 0; line < tile.lines; ++line) some_lines(Count<1>(), line);
}

// `axes` counts the tiles. Unless channels are last, its last but one axis is the channel.
template <class T, bool channels_last>
void depthwise(ok::Range tiles, const T* x, const T* weight, const T* bias, T* out, const ok::int64* axes,
               ok::int64 rank, const ok::int64* sides, const ok::int64* offsets, ok::int64 count,
               ok::int64 channels) {
  const Taps<T> taps{offsets, count, channels, weight, bias};
  const Tile tile{sides[0], sides[1], sides[2], sides[3]};
  Odometer at(axes, rank, tiles.begin);
  for (ok::int64 left = tiles.end - tiles.begin; left > 0; --left, at.advance()) {
    const T* from = x + at.from;
    T* to = out + at.to;
    const ok::int64 channel = channels_last ? 0 : at.index[rank - 2];
    if (tile.length < 4) weigh_tile<1, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.length < 8 && tile.step == 1) weigh_tile<4, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.step == 1) weigh_tile<8, 1, channels_last>(from, to, tile, taps, channel);
    else if (tile.step == 2 && tile.length >= 8) weigh_tile<8, 2, channels_last>(from, to, tile, taps, channel);
    else weigh_tile<4, any_step, channels_last>(from, to, tile, taps, channel);
  }
}
