// A stable counting sort of the choices. Each block takes a consecutive share of them, and has a thread for each
// expert.
#include "device/block_scan.cuh"
#include "device/indices.cuh"
#include "device/launch.cuh"
#include "device/moe/kernels.h"
#include "verglas/ops/matmul.h"
#include "verglas/ops/route.h"

namespace verglas::moe {
namespace {

constexpr int kThreads = kMaxExperts, kWarps = kThreads / 32, kMostBlocks = 128, kNone = gpu::Indices<2>::kNone;

struct Choices {
  gpu::Indices<2> experts;
  uint32_t count, top_k;
  /// Of each block; a multiple of `kThreads`.
  uint32_t share;

  __device__ uint32_t begin() const { return blockIdx.x * share; }
  __device__ uint32_t end() const { return min(begin() + share, count); }
  __device__ int expert(uint32_t i) const { return i < count ? experts.at(i / top_k, i % top_k) : kNone; }
};

struct Routing {
  gpu::Tensor<1> offsets, tokens, prob;
  gpu::Tensor<2> rows, weights;

  __device__ void set_row(int row, int token, float weight) const {
    tokens.as<int>()[tokens.offset(row)] = token;
    if (prob) prob.as<float>()[prob.offset(row)] = weight;
  }
};

// How many of the block's choices are of this thread's expert.
__device__ int count_share(const Choices& choices, int (&counts)[kThreads]) {
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (uint32_t i = choices.begin() + threadIdx.x; i < choices.end(); i += kThreads) {
    if (const int expert = choices.expert(i); expert != kNone) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  return counts[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads) count_choices(Choices choices, int* block_counts) {
  __shared__ int counts[kThreads];
  gpu::await_previous_kernel();
  block_counts[blockIdx.x * kThreads + threadIdx.x] = count_share(choices, counts);
}

// A lone block needs no `block_counts`.
__global__ void __launch_bounds__(kThreads) place_choices(Choices choices, const int* block_counts, Routing out) {
  __shared__ int next_row[kThreads], totals[32], live_rows;
  __shared__ uint8_t warp_counts[kWarps][kThreads];
  const int own = threadIdx.x, warp = own / 32, lane = own % 32;
  const bool has_expert = own < choices.experts.end;
  gpu::await_previous_kernel();
  int total = 0, before = 0;
  if (gridDim.x == 1) {
    total = count_share(choices, next_row);
  } else if (has_expert) {
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int count = block_counts[block * kThreads + own];
      total += count;
      before += block < blockIdx.x ? count : 0;
    }
  }
  const int end = gpu::block_scan(total, totals, [](int a, int b) { return a + b; });
  next_row[own] = end - total + before;
  if (own == kThreads - 1) live_rows = end;
  if (blockIdx.x == 0 && has_expert) out.offsets.as<int>()[out.offsets.offset(own)] = end;

  for (uint32_t first = choices.begin(); first < choices.end(); first += kThreads) {
    const uint32_t i = first + own;
    const int expert = choices.expert(i);
    for (auto& counts : warp_counts) counts[own] = 0;
    __syncthreads();
    const uint32_t peers = __match_any_sync(gpu::kAllLanes, expert);
    int row = __popc(peers & ((1U << lane) - 1));
    if (expert != kNone && row == 0) warp_counts[warp][expert] = __popc(peers);
    __syncthreads();
    if (i < choices.count) {
      const uint32_t token = i / choices.top_k, j = i % choices.top_k;
      if (expert != kNone) {
        row += next_row[expert];
        for (int earlier = 0; earlier < warp; ++earlier) row += warp_counts[earlier][expert];
        out.set_row(row, token, out.weights ? out.weights.at(token, j) : 0);
      }
      out.rows.as<int>()[out.rows.offset(token, j)] = expert != kNone ? row : kNone;
      if (i >= live_rows) out.set_row(i, kNone, 0);
    }
    __syncthreads();
    for (const auto& counts : warp_counts) next_row[own] += counts[own];
  }
}

Decision configure(const Problem& problem) {
  const int64_t count = problem.inputs<Route>().topk_indices.elements();
  const int64_t share = std::max<int64_t>(gpu::ceil_div(count, kThreads * kMostBlocks), 1) * kThreads;
  const int64_t blocks = std::max<int64_t>(gpu::ceil_div(count, share), 1);
  const auto run = [=](const Call& call) {
    const auto in = call.inputs<Route>();
    const auto out = call.outputs<Route>();
    const Choices choices{{in.topk_indices, out.offsets.shape[0]},
                          static_cast<uint32_t>(count),
                          static_cast<uint32_t>(in.topk_indices.shape[1]),
                          static_cast<uint32_t>(share)};
    const gpu::Grid grid{.blocks = dim3(blocks), .threads = kThreads, .starts_early = true};
    int* block_counts = reinterpret_cast<int*>(call.workspace());
    if (blocks > 1) gpu::launch(count_choices, grid, call, choices, block_counts);
    gpu::launch(place_choices, grid, call, choices, block_counts,
                Routing{gpu::Tensor<1>(out.offsets), gpu::Tensor<1>(out.tokens), gpu::Tensor<1>(out.prob),
                        gpu::Tensor<2>(out.rows), gpu::Tensor<2>(in.topk_weights)});
  };
  return Launch{run, blocks * kThreads * size_of(DType::int32)};
}

}  // namespace

Kernel route_kernel() { return {.name = "route", .chain = {Route::kName}, .configure = configure}; }

}  // namespace verglas::moe
