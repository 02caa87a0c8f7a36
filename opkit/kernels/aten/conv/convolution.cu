// Convolution as a matrix product for each group: filters (channels, taps) by windows (taps,
// pixels). The windows' matrix is never built. Each element is found in the image when a tile
// needs it, which cuDNN calls an implicit GEMM.
//
// Settings: T, as stored; spatial, the number of spatial axes; transposed; those of tiles.cuh.

#include "tiles.cuh"

using PerAxis = ok::Numbers<spatial>;
using Channel = ok::Numbers<4>;  // strides in the output, the weight, the bias and the input

// A tap is an input channel and a place in the window. A pixel is an image and a place in the
// result. The operands of `taps` are the weight, the input, and a coordinate for each spatial axis;
// those of `pixels` are the output, the input and the same coordinates. `bias` may be null.
extern "C" __global__ void convolution(T* out, const T* input, const T* weight, const T* bias,
                                       ok::Iterator<2 + spatial> taps,
                                       ok::Iterator<2 + spatial> pixels, Index channels,
                                       Channel per_group, Channel per_channel, PerAxis lens,
                                       PerAxis strides, PerAxis shift, PerAxis step) {
  const ok::Tile tile = ok::find_tile(channels, taps.count, pixels.count);
  const auto offset = [&](int operand, Index channel) {
    return tile.batch * per_group[operand] + channel * per_channel[operand];
  };
  const auto read_filter = [&](Index channel, Index tap) {
    return ok::to<Wide>(weight[offset(1, channel) + taps.at(tap)[0]]);
  };
  const auto read_window = [&](Index pixel, Index tap) {
    const auto p = pixels.at(pixel), t = taps.at(tap);
    Index place = offset(3, 0) + p[1] + t[1];
#pragma unroll
    for (int axis = 0; axis < spatial; ++axis) {
      Index x = p[2 + axis] + t[2 + axis] + shift[axis];
      if constexpr (transposed) {  // it is a convolution of the input spread out with zeros
        if (x % step[axis] != 0) return Wide(0);
        x /= step[axis];
      }
      if (x < 0 || x >= lens[axis]) return Wide(0);
      place += x * strides[axis];
    }
    return ok::to<Wide>(input[place]);
  };
  const auto write = [&](Index channel, Index pixel, Wide sum) {
    if (bias) sum += ok::to<Wide>(bias[offset(2, channel)]);
    out[offset(0, channel) + pixels.at(pixel)[0]] = ok::to<T>(sum);
  };
  const bool is_channels_last = taps.axes[0].strides[1] == 1;
  ok::multiply(tile, read_filter, true, read_window, is_channels_last, write);
}
