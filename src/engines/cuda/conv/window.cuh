// Wide filters along time. A block owns a window of tokens of one channel, and keeps its signals in rows of shared
// memory. It computes each convolution over the whole window, and stores the part whose inputs all lay inside.
#pragma once

#include "engines/cuda/conv/operands.cuh"

namespace verglas::cuda_engine::convolution {

/// Four consecutive tokens: a thread's share of a window.
using Quad = Vector<float>;
constexpr int kQuad = Quad::kSize, kMostWindowThreads = 512;

__device__ inline Quad operator*(const Quad& a, const Quad& b) {
  return Quad::of([&](int i) { return a[i] * b[i]; });
}

/// How the tokens of [B,C,T] tensors are divided into windows.
struct Windows {
  /// A window has `size` tokens, and stores `owned` of them from `lead` on. Each row has `margin` zeros on both sides.
  int size, lead, owned, margin;
  int64_t batch, channels, tokens, per_row;

  /// An output depends on `history` earlier tokens, and in backward on as many later ones.
  template <class S>
  Windows(const S& s, int64_t history, bool backward) : batch(s.batch), channels(s.channels), tokens(s.tokens) {
    constexpr int kSectorTokens = 16, kWarpTokens = 32 * kQuad;
    lead = static_cast<int>(ceil_div(history, kSectorTokens) * kSectorTokens);
    margin = lead + kQuad;
    const int overlap = backward ? 2 * lead : lead;
    const int64_t most = kQuad * (overlap <= 64 ? kMostWindowThreads / 2 : kMostWindowThreads);
    // Equal windows, so that the last is not mostly empty.
    per_row = ceil_div(tokens, most - overlap);
    const int64_t share = per_row > 0 ? ceil_div(tokens, per_row) : 1;
    size = static_cast<int>(ceil_div(share + overlap, kWarpTokens) * kWarpTokens);
    owned = size - overlap;
  }

  int64_t parts() const { return batch * per_row; }
  gpu::Grid grid(int rows) const {
    return {.blocks = dim3(parts() * channels),
            .threads = size / kQuad,
            .shared_bytes = (rows * (size + margin) + margin) * static_cast<int>(sizeof(float))};
  }
};

/// Calls `visit(k, i, value)` with row[i + Direction (first + k)], for the four tokens i and the four lags k, the
/// largest first. Lags past `count` are left out rather than given a zero weight, because the value may be infinite.
template <int Direction, class Visit>
__device__ void for_each_term(const float* row, int first, int count, const Visit& visit) {
  const Quad near = Quad::load(row + Direction * first), far = Quad::load(row + Direction * (first + kQuad));
#pragma unroll
  for (int k = kQuad - 1; k >= 0; --k) {
    if (k >= count) continue;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int j = i + Direction * k;
      visit(k, i, 0 <= j && j < kQuad ? near[j] : far[j - Direction * kQuad]);
    }
  }
}

/// The convolution for Direction -1, and its transpose for +1. `taps` are by lag, and aligned like a vector.
template <int Direction>
__device__ Quad apply_taps(const float* row, const float* taps, int width, float start = 0) {
  float sums[kQuad] = {start, start, start, start};
  const auto add_group = [&](int first, int count) {
    const Quad weight = Quad::load(taps + first);
    for_each_term<Direction>(row, first, count, [&](int k, int i, float x) { sums[i] = fmaf(weight[k], x, sums[i]); });
  };
  const int last = (width - 1) / kQuad * kQuad;
  add_group(last, width - last);
  for (int first = last - kQuad; first >= 0; first -= kQuad) add_group(first, kQuad);
  return Quad::of([&](int i) { return sums[i]; });
}

/// One block's window. Its tensors are [B,C,T].
class WindowBlock {
 public:
  int64_t batch, channel, part;

  /// Zeroes the margins; the caller's first barrier publishes them.
  __device__ WindowBlock(const Windows& windows, int rows) : windows_(windows) {
    const auto per_row = static_cast<unsigned>(windows.per_row), channels = static_cast<unsigned>(windows.channels);
    const unsigned line = blockIdx.x / per_row, window = blockIdx.x % per_row;
    batch = line / channels;
    channel = line % channels;
    part = batch * per_row + window;
    origin_ = int64_t{window} * windows.owned - windows.lead;
    for (int i = threadIdx.x; i < windows.margin; i += blockDim.x) {
      for (int index = 0; index <= rows; ++index) row(index)[-1 - i] = 0;
    }
  }

  /// This thread's quad of a row, and its first token.
  __device__ float* own(int index) const { return row(index) + kQuad * threadIdx.x; }
  __device__ int64_t token() const { return origin_ + kQuad * threadIdx.x; }

  /// This thread's tokens of `Count` lines. Those outside the tensor are zero.
  template <int Count>
  __device__ void load(Quad (&quads)[Count], const Tensor<3>& x, int64_t first_line) const {
    gpu::with_float_type(x.dtype, [&]<class T>(T) {
      Elements<T> raw[Count] = {};
#pragma unroll
      for (int line = 0; line < Count; ++line) {
        const T* source = x.as<T>() + x.offset(batch, first_line + line, token());
        if (is_whole(x, source)) {
          raw[line] = *reinterpret_cast<const Elements<T>*>(source);
        } else {
          for_each_inside([&](int i) { raw[line].values[i] = source[i * x.strides[2]]; });
        }
      }
#pragma unroll
      for (int line = 0; line < Count; ++line)
        quads[line] = Quad::of([&](int i) { return float(raw[line].values[i]); });
    });
  }

  __device__ void store(const Quad& quad, const Tensor<3>& x, int64_t line) const {
    if (static_cast<unsigned>(kQuad * threadIdx.x - windows_.lead) >= windows_.owned) return;
    gpu::with_float_type(x.dtype, [&]<class T>(T) {
      const Elements<T> rounded{{T(quad[0]), T(quad[1]), T(quad[2]), T(quad[3])}};
      T* target = x.as<T>() + x.offset(batch, line, token());
      if (is_whole(x, target)) {
        *reinterpret_cast<Elements<T>*>(target) = rounded;
      } else {
        for_each_inside([&](int i) { target[i * x.strides[2]] = rounded.values[i]; });
      }
    });
  }

  /// One warp sums gradient[t] input[t - lag] over the owned tokens, for four lags from `first` that are below the
  /// width, and calls `put(lag, sum)`.
  template <class Put>
  __device__ void correlate(int gradient, int input, int first, int width, const Put& put) const {
    const int lane = threadIdx.x % 32;
    const auto end = static_cast<int>(min(int64_t{windows_.lead + windows_.owned}, windows_.tokens - origin_));
    float sums[kQuad] = {};
    for (int t = windows_.lead + kQuad * lane; t < end; t += 32 * kQuad) {
      const Quad g = Quad::load(row(gradient) + t);
      for_each_term<-1>(row(input) + t, first, kQuad, [&](int k, int i, float x) { sums[k] = fmaf(g[i], x, sums[k]); });
    }
#pragma unroll
    for (int k = 0; k < kQuad; ++k) {
      const float sum = gpu::lane_sum(sums[k]);
      if (lane == 0 && first + k < width) put(first + k, sum);
    }
  }

 private:
  template <class T>
  struct alignas(kQuad * sizeof(T)) Elements {
    T values[kQuad];
  };

  __device__ float* row(int index) const {
    extern __shared__ float4 rows[];
    return reinterpret_cast<float*>(rows) + windows_.margin + index * (windows_.size + windows_.margin);
  }

  template <class T>
  __device__ bool is_whole(const Tensor<3>& x, const T* address) const {
    return x.strides[2] == 1 && token() >= 0 && token() + kQuad <= windows_.tokens &&
           reinterpret_cast<uintptr_t>(address) % sizeof(Elements<T>) == 0;
  }

  template <class Visit>
  __device__ void for_each_inside(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (token() >= 0 && token() + i < windows_.tokens) visit(i);
    }
  }

  const Windows& windows_;
  int64_t origin_;
};

}  // namespace verglas::cuda_engine::convolution
