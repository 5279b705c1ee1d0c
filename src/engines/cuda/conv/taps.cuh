// The filter of a few channels in registers, for the tuned kernels.
#pragma once

#include "device/unroll.cuh"
#include "engines/cuda/conv/operands.cuh"

namespace verglas::cuda_engine::convolution {

/// Four 16-bit floats, with the interface of a `Vector`.
template <class T>
struct HalfVector {
  static constexpr int kSize = 4;
  uint32_t words[2];

  __device__ static HalfVector load(const void* source) {
    const uint2 bits = *static_cast<const uint2*>(source);
    return {{bits.x, bits.y}};
  }
  template <class Value>
  __device__ static HalfVector of(const Value& value) {
    return {{gpu::pack<T>(value(0), value(1)), gpu::pack<T>(value(2), value(3))}};
  }
  __device__ void store(void* target) const { *static_cast<uint2*>(target) = {words[0], words[1]}; }
  __device__ float operator[](int i) const {
    const float2 pair = gpu::unpack<T>(words[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

/// The channels that one thread takes. With eight taps for each, its registers hold only four.
template <class T, int Width>
using ChannelsOf = std::conditional_t<Width == kTunedWidth || sizeof(T) == 4, Vector<T>, HalfVector<T>>;

/// Calls `use(T{}, Width{})` with the type of `dtype`, and as a constant the taps in registers that serve `width`.
template <class Use>
auto with_type_and_taps(DType dtype, int64_t width, const Use& use) {
  return gpu::with_float_type(dtype, [&](auto type) {
    return width <= kTunedWidth ? use(type, std::integral_constant<int, kTunedWidth>{})
                                : use(type, std::integral_constant<int, kMostTunedWidth>{});
  });
}

template <int Channels, int Width>
struct Taps {
  /// By lag. Those past the width are never used, because no token reaches that far.
  float weight[Width][Channels] = {};
  float bias[Channels] = {};

  /// Channels c and up, where c is a multiple of `Channels`.
  __device__ Taps(const Filter& filter, int64_t c) {
    if constexpr (Channels > 1) {
      if (filter.dense && filter.width >= kLeastDenseWidth) {
        gpu::with_float_type(filter.weight.dtype, [&]<class W>(W) {
          gpu::with_constant<kLeastDenseWidth, Width, 1>(
              filter.width, [&](auto width) { load_dense<W, width>(filter.weight.as<W>() + c * width); });
          if (filter.bias) load_dense_bias<W>(filter, c);
        });
        return;
      }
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
  // A dense filter of this width or more is loaded in vectors, by code for its exact width.
  static constexpr int kLeastDenseWidth = Width == kTunedWidth ? kTunedWidth : kTunedWidth + 1;

  template <class W, int Exact>
  __device__ void load_dense(const W* source) {
    using ChannelVector = ChannelsOf<W, Width>;
#pragma unroll
    for (int first = 0; first < Channels * Exact; first += ChannelVector::kSize) {
      const auto values = ChannelVector::load(source + first);
#pragma unroll
      for (int i = first; i < first + ChannelVector::kSize; ++i)
        weight[Exact - 1 - i % Exact][i / Exact] = values[i - first];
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
    using ChannelVector = ChannelsOf<W, Width>;
    constexpr int kSize = ChannelVector::kSize;
    if (Channels < kSize) load_bias<W>(filter, c);
#pragma unroll
    for (int first = 0; first + kSize <= Channels; first += kSize) {
      const auto values = ChannelVector::load(filter.bias.as<W>() + c + first);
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

/// The last `Width` inputs of a thread's channels.
template <class T, int Width>
struct Window {
  using ChannelVector = ChannelsOf<T, Width>;
  static constexpr int kSize = ChannelVector::kSize;
  /// By lag.
  ChannelVector x[Width] = {};

  template <class Input>
  __device__ void push(const Input& newest) {
#pragma unroll
    for (int lag = Width - 1; lag > 0; --lag) x[lag] = x[lag - 1];
    if constexpr (std::is_same_v<Input, ChannelVector>) {
      x[0] = newest;
    } else {
      x[0] = ChannelVector::of([&](int i) { return newest[i]; });
    }
  }

  __device__ float sum(const Taps<kSize, Width>& taps, int i, int reach) const {
    return taps.sum(i, reach, [&](int lag) { return x[lag][i]; });
  }

  /// The output for the newest input.
  template <class Output = ChannelVector>
  __device__ Output output(const Filter& filter, const Taps<kSize, Width>& taps, int reach) const {
    return Output::of([&](int i) { return filter.activate(sum(taps, i, reach)); });
  }
};

}  // namespace verglas::cuda_engine::convolution
