// The filter of a few channels in registers, for the tuned kernels.
#pragma once

#include "engines/cuda/conv/operands.cuh"

namespace verglas::cuda_engine::convolution {

template <int Channels, int Width = kTunedWidth>
struct Taps {
  /// By lag. Those past the width are never used, because no token reaches that far.
  float weight[Width][Channels] = {};
  float bias[Channels] = {};

  /// Channels c and up, where c is a multiple of `Channels`.
  __device__ Taps(const Filter& filter, int64_t c) {
    if (Channels > 1 && Width == kTunedWidth && filter.dense) {
      gpu::with_float_type(filter.weight.dtype, [&]<class W>(W) {
        load_dense(filter.weight.as<W>() + c * kTunedWidth);
        if (filter.bias) load_dense_bias<W>(filter, c);
      });
      return;
    }
    gpu::with_float_type(filter.weight.dtype, [&]<class W>(W) { load_strided<W>(filter, c); });
    if (filter.bias) gpu::with_float_type(filter.bias.dtype, [&]<class W>(W) { load_bias<W>(filter, c); });
  }

  /// z = bias + the sum of weight[lag] input(lag) for lags up to `reach`. Every kernel adds the oldest first, and so
  /// gives the same bits.
  template <class Input>
  __device__ float sum(int channel, int reach, const Input& input) const {
    float z = bias[channel];
#pragma unroll
    for (int lag = Width - 1; lag >= 0; --lag) {
      if (lag == 0 || lag <= reach) z = fmaf(weight[lag][channel], input(lag), z);
    }
    return z;
  }

 private:
  template <class W>
  __device__ void load_dense(const W* source) {
    constexpr int kSize = Pack<W>::kSize;
#pragma unroll
    for (int first = 0; first + kSize <= Channels * kTunedWidth; first += kSize) {
      const auto values = Pack<W>::load(source + first);
#pragma unroll
      for (int i = first; i < first + kSize; ++i) {
        weight[kTunedWidth - 1 - i % kTunedWidth][i / kTunedWidth] = values[i - first];
      }
    }
  }

  template <class W>
  __device__ void load_strided(const Filter& filter, int64_t c) {
#pragma unroll
    for (int lag = 0; lag < Width; ++lag) {
      const W* source = filter.weight.as<W>() + filter.weight.offset(c, max(filter.width - 1 - lag, 0));
#pragma unroll
      for (int i = 0; i < Channels; ++i) weight[lag][i] = static_cast<float>(source[filter.weight.offset(i)]);
    }
  }

  template <class W>
  __device__ void load_dense_bias(const Filter& filter, int64_t c) {
    constexpr int kSize = Pack<W>::kSize;
    if (Channels < kSize) load_bias<W>(filter, c);
#pragma unroll
    for (int first = 0; first + kSize <= Channels; first += kSize) {
      const auto values = Pack<W>::load(filter.bias.as<W>() + c + first);
#pragma unroll
      for (int i = 0; i < kSize; ++i) bias[first + i] = values[i];
    }
  }

  template <class W>
  __device__ void load_bias(const Filter& filter, int64_t c) {
#pragma unroll
    for (int i = 0; i < Channels; ++i) bias[i] = static_cast<float>(filter.bias.as<W>()[filter.bias.offset(c + i)]);
  }
};

/// The last four inputs of a pack of channels.
template <class T>
struct Window {
  static constexpr int kSize = Pack<T>::kSize;
  /// By lag.
  Pack<T> x[kTunedWidth] = {};

  __device__ void push(const Pack<T>& newest) {
#pragma unroll
    for (int lag = kTunedWidth - 1; lag > 0; --lag) x[lag] = x[lag - 1];
    x[0] = newest;
  }

  __device__ float sum(const Taps<kSize>& taps, int i, int reach) const {
    return taps.sum(i, reach, [&](int lag) { return x[lag][i]; });
  }

  /// The output for the newest input.
  __device__ Pack<T> output(const Filter& filter, const Taps<kSize>& taps, int reach) const {
    return Pack<T>::of([&](int i) { return filter.activate(sum(taps, i, reach)); });
  }
};

}  // namespace verglas::cuda_engine::convolution
