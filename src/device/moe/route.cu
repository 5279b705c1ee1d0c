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

struct Counts {
  int total, before;
};

// For this thread's expert: the choices of all blocks, and of those before this one. With few experts, several threads
// share the blocks of each.
__device__ Counts sum_block_counts(const int* block_counts, int experts, int (&totals)[kThreads],
                                   int (&befores)[kThreads]) {
  const int shift = 32 - __clz(max(experts, 32) - 1), expert = threadIdx.x & ((1 << shift) - 1);
  totals[threadIdx.x] = befores[threadIdx.x] = 0;
  Counts own{};
#pragma unroll 16
  for (uint32_t block = threadIdx.x >> shift; block < gridDim.x; block += kThreads >> shift) {
    const int count = block_counts[block * kThreads + expert];
    own.total += count;
    own.before += block < blockIdx.x ? count : 0;
  }
  __syncthreads();
  atomicAdd(&totals[expert], own.total);
  atomicAdd(&befores[expert], own.before);
  __syncthreads();
  return {totals[threadIdx.x], befores[threadIdx.x]};
}

// How many of one expert's choices each warp has, in a byte.
struct alignas(16) WarpCounts {
  uint32_t words[kWarps / 4];

  __device__ void set(int warp, int count) { reinterpret_cast<uint8_t*>(words)[warp] = count; }
  __device__ int sum_before(int warp) const {
    const WarpCounts counts = *this;
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps / 4; ++i)
      sum = __dp4a(counts.words[i], __funnelshift_lc(0x01010101, 0, max(8 * warp - 32 * i, 0)), sum);
    return sum;
  }
};

// The lanes that have the same expert, or none. `__match_any_sync` takes a turn for each value, and is slower.
__device__ uint32_t lanes_with(int expert, int experts) {
  const uint32_t valid = __ballot_sync(gpu::kAllLanes, expert != kNone);
  uint32_t lanes = expert != kNone ? valid : ~valid;
  for (int bit = 1; bit < experts; bit *= 2) {
    const uint32_t with_bit = __ballot_sync(gpu::kAllLanes, (expert & bit) != 0);
    lanes &= (expert & bit) != 0 ? with_bit : ~with_bit;
  }
  return lanes;
}

// A lone block needs no `block_counts`.
__global__ void __launch_bounds__(kThreads) place_choices(Choices choices, const int* block_counts, Routing out) {
  __shared__ int next_row[kThreads], expert_totals[kThreads], totals[32], live_rows;
  __shared__ WarpCounts warp_counts[kThreads];
  const int own = threadIdx.x, warp = own / 32, lane = own % 32, experts = choices.experts.end;
  const auto weight_of = [&](uint32_t i) {
    return out.weights && i < choices.count ? out.weights.at(i / choices.top_k, i % choices.top_k) : 0;
  };
  // After `count_choices`, which has itself waited, the choices are final already.
  if (gridDim.x == 1) gpu::await_previous_kernel();
  uint32_t i = choices.begin() + own;
  float weight = weight_of(i);
  int expert = choices.expert(i);
  uint32_t peers = lanes_with(expert, experts);
  if (gridDim.x > 1) gpu::await_previous_kernel();
  const Counts counts = gridDim.x == 1 ? Counts{count_share(choices, next_row), 0}
                                       : sum_block_counts(block_counts, experts, expert_totals, next_row);
  const int end = gpu::block_scan(counts.total, totals, [](int a, int b) { return a + b; });
  next_row[own] = end - counts.total + counts.before;
  if (own == kThreads - 1) live_rows = end;
  if (blockIdx.x == 0 && own < experts) out.offsets.as<int>()[out.offsets.offset(own)] = end;

  while (true) {
    if (own < experts) warp_counts[own] = {};
    __syncthreads();
    int row = __popc(peers & ((1U << lane) - 1));
    if (expert != kNone && row == 0) warp_counts[expert].set(warp, __popc(peers));
    __syncthreads();
    if (i < choices.count) {
      const uint32_t token = i / choices.top_k, j = i % choices.top_k;
      if (expert != kNone) {
        row += next_row[expert] + warp_counts[expert].sum_before(warp);
        out.set_row(row, token, weight);
      }
      out.rows.as<int>()[out.rows.offset(token, j)] = expert != kNone ? row : kNone;
      if (i >= live_rows) out.set_row(i, kNone, 0);
    }
    i += kThreads;
    if (i - own >= choices.end()) return;
    weight = weight_of(i);
    expert = choices.expert(i);
    peers = lanes_with(expert, experts);
    __syncthreads();
    if (own < experts) next_row[own] += warp_counts[own].sum_before(kWarps);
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
