// The back-to-back convolution. A block owns a window of tokens of one output channel, and keeps every stage in shared
// memory. It computes each stage over the whole window, and stores the part whose inputs all lay inside.
#include "device/launch.cuh"
#include "device/pack.cuh"
#include "device/sum_parts.h"
#include "device/tensor.cuh"
#include "engines/cuda/engine.h"
#include "ops/conv/sizes.h"

namespace verglas::cuda_engine {
namespace {

using gpu::ceil_div;
using gpu::Tensor;

// Four consecutive tokens: a thread's share of a window.
using Quad = gpu::Pack<float>;
constexpr int kQuad = Quad::kSize, kMostThreads = 512;
constexpr int kProjTaps = B2bCausalConv1d::kMaxProjWidth, kMixerTaps = B2bCausalConv1d::kMaxMixerWidth;

// The rows of shared memory. There are three each of x and dp.
enum Row : uint8_t { kX = 0, kU = 3, kForwardRows = 4, kDMixed = 4, kDp = 5, kBackwardRows = 8 };

struct Windows {
  /// A window has `size` tokens, and stores `owned` of them from `lead` on. Each row has `margin` zeros on both sides.
  int size, lead, owned, margin;
  int64_t per_row;

  Windows(const conv::B2bSizes& s, bool backward) {
    lead = static_cast<int>(ceil_div(s.proj_width - 1 + s.mixer_width - 1, 2 * kQuad) * 2 * kQuad);
    margin = static_cast<int>(ceil_div(std::max(s.proj_width, s.mixer_width), kQuad) * kQuad);
    const int overlap = backward ? 2 * lead : lead;
    const int64_t most = kQuad * (overlap <= 64 ? kMostThreads / 2 : kMostThreads);
    size = static_cast<int>(std::min(ceil_div(s.tokens + overlap + 1, 32 * kQuad) * 32 * kQuad, most));
    owned = size - overlap;
    per_row = ceil_div(s.tokens, owned);
  }

  gpu::Grid grid(const conv::B2bSizes& s, int rows) const {
    return {.blocks = dim3(s.batch * s.channels * per_row),
            .threads = size / kQuad,
            .shared_bytes = (rows * (size + margin) + margin) * static_cast<int>(sizeof(float))};
  }
};

struct Arguments {
  conv::B2bSizes sizes;
  Windows windows;
  Tensor<3> x;
  Tensor<2> proj, mixer;
  Tensor<1> skip;

  template <class Inputs>
  Arguments(const Inputs& in, const Windows& cut)
      : sizes(conv::b2b_sizes_of(in)),
        windows(cut),
        x(in.x),
        proj(in.weights_proj),
        mixer(in.weights_mixer),
        skip(in.skip_bias) {}
};

// By lag. The skip term is part of the mixer's lag 0.
struct alignas(16) Taps {
  float proj[3][kProjTaps], mixer[kMixerTaps];
};

// Calls `visit(k, i, value)` with row[i + Direction (first + k)], for the four tokens i and the four lags k that are
// below the width. Taps past it are left out rather than zero, because the value may be infinite.
template <int Direction, class Visit>
__device__ void for_each_term(const float* row, int first, int width, const Visit& visit) {
  const Quad near = Quad::load(row + Direction * first), far = Quad::load(row + Direction * (first + kQuad));
#pragma unroll
  for (int k = 0; k < kQuad; ++k) {
    if (first + k >= width) break;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int j = i + Direction * k;
      visit(k, i, 0 <= j && j < kQuad ? near[j] : far[j - Direction * kQuad]);
    }
  }
}

// The convolution for Direction -1, and its transpose for +1.
template <int Direction>
__device__ Quad filter(const float* row, const float* taps, int width) {
  float sums[kQuad] = {};
  for (int first = 0; first < width; first += kQuad) {
    const Quad weight = Quad::load(taps + first);
    for_each_term<Direction>(row, first, width, [&](int k, int i, float x) { sums[i] = fmaf(weight[k], x, sums[i]); });
  }
  return Quad::of([&](int i) { return sums[i]; });
}

__device__ Quad operator*(const Quad& a, const Quad& b) {
  return Quad::of([&](int i) { return a[i] * b[i]; });
}

// One block's window, from its inputs up to the forward results.
struct Block {
  const Arguments& a;
  Taps& taps;
  int64_t window, batch, channel, origin;
  int proj_width, mixer_width;
  Quad p[3], mixed;

  __device__ Block(const Arguments& arguments, Taps& shared_taps, int rows)
      : a(arguments),
        taps(shared_taps),
        window(blockIdx.x % a.windows.per_row),
        batch(blockIdx.x / a.windows.per_row / a.sizes.channels),
        channel(blockIdx.x / a.windows.per_row % a.sizes.channels),
        origin(window * a.windows.owned - a.windows.lead),
        proj_width(static_cast<int>(a.sizes.proj_width)),
        mixer_width(static_cast<int>(a.sizes.mixer_width)) {
    Quad x[3];
    load_quads(x, a.x, 3 * channel);
    prepare(rows);
    for (int i = 0; i < 3; ++i) x[i].store(own(kX + i));
    __syncthreads();
    for (int i = 0; i < 3; ++i) p[i] = filter<-1>(own(kX + i), taps.proj[i], proj_width);
    (p[1] * p[2]).store(own(kU));
    __syncthreads();
    mixed = filter<-1>(own(kU), taps.mixer, mixer_width);
  }

  __device__ float* row(int index) const {
    extern __shared__ float4 rows[];
    return reinterpret_cast<float*>(rows) + a.windows.margin + index * (a.windows.size + a.windows.margin);
  }
  __device__ float* own(int index) const { return row(index) + kQuad * threadIdx.x; }
  __device__ int64_t token() const { return origin + kQuad * threadIdx.x; }

  __device__ void prepare(int rows) const {
    for (int i = threadIdx.x; i < a.windows.margin; i += blockDim.x) {
      for (int index = 0; index <= rows; ++index) row(index)[-1 - i] = 0;
    }
    for (int lag = threadIdx.x; lag < mixer_width; lag += blockDim.x) {
      taps.mixer[lag] = a.mixer.at(channel, mixer_width - 1 - lag) + (lag == 0 ? a.skip.at(channel) : 0);
    }
    for (int i = threadIdx.x; i < 3 * kProjTaps; i += blockDim.x) {
      const int line = i / kProjTaps, lag = i % kProjTaps;
      if (lag < proj_width) taps.proj[line][lag] = a.proj.at(3 * channel + line, proj_width - 1 - lag);
    }
  }

  // This thread's tokens of `Count` lines. Those outside the tensor are zero.
  template <int Count>
  __device__ void load_quads(Quad (&quads)[Count], const Tensor<3>& x, int64_t first_line) const {
    gpu::with_float_type(x.dtype, [&]<class T>(T) {
      T raw[Count][kQuad];
#pragma unroll
      for (int i = 0; i < Count * kQuad; ++i) {
        const int64_t t = token() + i % kQuad;
        const bool inside = 0 <= t && t < a.sizes.tokens;
        raw[i / kQuad][i % kQuad] = inside ? x.as<T>()[x.offset(batch, first_line + i / kQuad, t)] : T{};
      }
#pragma unroll
      for (int line = 0; line < Count; ++line) quads[line] = Quad::of([&](int i) { return float(raw[line][i]); });
    });
  }

  __device__ void store_quad(const Quad& values, const Tensor<3>& x, int64_t line) const {
    if (static_cast<unsigned>(kQuad * threadIdx.x - a.windows.lead) >= a.windows.owned) return;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (token() + i < a.sizes.tokens) x.store(x.offset(batch, line, token() + i), values[i]);
    }
  }

  // One warp sums gradient[t] input[t - lag] over the owned tokens for four lags, and calls `put(lag, sum)`.
  template <class Put>
  __device__ void correlate(int gradient, int input, int first, int width, const Put& put) const {
    const int lane = threadIdx.x % 32;
    const auto end = static_cast<int>(min(int64_t{a.windows.lead + a.windows.owned}, a.sizes.tokens - origin));
    float sums[kQuad] = {};
    for (int t = a.windows.lead + kQuad * lane; t < end; t += 32 * kQuad) {
      const Quad g = Quad::load(row(gradient) + t);
      for_each_term<-1>(row(input) + t, first, width, [&](int k, int i, float x) { sums[k] = fmaf(g[i], x, sums[k]); });
    }
#pragma unroll
    for (int k = 0; k < kQuad; ++k) {
      const float sum = gpu::lane_sum(sums[k]);
      if (lane == 0 && first + k < width) put(first + k, sum);
    }
  }
};

__global__ void __launch_bounds__(kMostThreads) b2b_forward(const __grid_constant__ Arguments a, Tensor<3> y) {
  __shared__ Taps taps;
  const Block block(a, taps, kForwardRows);
  block.store_quad(block.p[0] * block.mixed, y, block.channel);
}

__host__ __device__ int64_t part_columns(const conv::B2bSizes& s) {
  return s.channels * (3 * s.proj_width + s.mixer_width + 1);
}

// Each warp takes groups of four lags, of the mixer and then of the three projections.
__device__ void store_weight_sums(const Block& block, float* parts) {
  const conv::B2bSizes& s = block.a.sizes;
  float* dproj = parts + (block.batch * block.a.windows.per_row + block.window) * part_columns(s);
  float* dmixer = dproj + 3 * s.channels * s.proj_width + block.channel;
  const int mixer_groups = ceil_div(block.mixer_width, kQuad), proj_groups = ceil_div(block.proj_width, kQuad);
  for (int task = threadIdx.x / 32; task < mixer_groups + 3 * proj_groups; task += blockDim.x / 32) {
    if (task < mixer_groups) {
      block.correlate(kDMixed, kU, kQuad * task, block.mixer_width, [&](int lag, float sum) {
        dmixer[(s.mixer_width - 1 - lag) * s.channels] = sum;
        if (lag == 0) dmixer[s.mixer_width * s.channels] = sum;  // dskip_bias
      });
      continue;
    }
    const int line = (task - mixer_groups) % 3, group = (task - mixer_groups) / 3;
    block.correlate(kDp + line, kX + line, kQuad * group, block.proj_width, [&](int lag, float sum) {
      dproj[3 * ((s.proj_width - 1 - lag) * s.channels + block.channel) + line] = sum;
    });
  }
}

__global__ void __launch_bounds__(kMostThreads)
    b2b_backward(const __grid_constant__ Arguments a, Tensor<3> dy, Tensor<3> dx, float* parts) {
  __shared__ Taps taps;
  const Block block(a, taps, kBackwardRows);
  Quad gradient[1];
  block.load_quads(gradient, dy, block.channel);
  (gradient[0] * block.p[0]).store(block.own(kDMixed));
  (gradient[0] * block.mixed).store(block.own(kDp));
  __syncthreads();
  const Quad du = filter<1>(block.own(kDMixed), taps.mixer, block.mixer_width);
  (du * block.p[2]).store(block.own(kDp + 1));
  (du * block.p[1]).store(block.own(kDp + 2));
  __syncthreads();
  for (int i = 0; i < 3; ++i) {
    block.store_quad(filter<1>(block.own(kDp + i), taps.proj[i], block.proj_width), dx, 3 * block.channel + i);
  }
  store_weight_sums(block, parts);
}

Decision configure_forward(const Problem& problem) {
  const conv::B2bSizes s = conv::b2b_sizes_of(problem.inputs<B2bCausalConv1d>());
  const Windows windows(s, false);
  const auto run = [=](const Call& call) {
    gpu::launch(b2b_forward, windows.grid(s, kForwardRows), call, Arguments(call.inputs<B2bCausalConv1d>(), windows),
                Tensor<3>(call.outputs<B2bCausalConv1d>().y));
  };
  return Launch{.run = run, .detail = concat("windows of ", windows.size)};
}

Decision configure_backward(const Problem& problem) {
  const conv::B2bSizes s = conv::b2b_sizes_of(problem.inputs<B2bCausalConv1dBackward>());
  const Windows windows(s, true);
  const int64_t count = s.batch * windows.per_row;
  const auto run = [=](const Call& call) {
    const auto in = call.inputs<B2bCausalConv1dBackward>();
    const auto out = call.outputs<B2bCausalConv1dBackward>();
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(b2b_backward, windows.grid(s, kBackwardRows), call, Arguments(in, windows), Tensor<3>(in.d_y),
                Tensor<3>(out.d_x), parts);
    gpu::sum_parts(call, parts, count, part_columns(s), {out.d_weights_proj, out.d_weights_mixer, out.d_skip_bias});
  };
  return Launch{.run = run,
                .workspace_bytes = count * part_columns(s) * size_of(DType::float32),
                .detail = concat("windows of ", windows.size)};
}

}  // namespace

void add_b2b_causal_conv1d(std::vector<Kernel>& kernels) {
  kernels.push_back({std::string(B2bCausalConv1d::kName), {B2bCausalConv1d::kName}, configure_forward});
  kernels.push_back(
      {std::string(B2bCausalConv1dBackward::kName), {B2bCausalConv1dBackward::kName}, configure_backward});
}

}  // namespace verglas::cuda_engine
