// A block that takes one span of 16 heads. Global memory has the heads of a token together, and a prefix sum wants the
// tokens of a head together. So the threads have two arrangements, between which values pass through shared memory.
#pragma once

#include "device/launch.cuh"
#include "device/mamba2/prepared.cuh"
#include "device/unroll.cuh"

namespace verglas::gpu::mamba2 {

struct HeadBlock {
  static constexpr int kHeads = 16, kThreads = 256, kHeadsPerWarp = 2, kTokensEach = kSpan * kHeads / kThreads;
  /// A value for each head and token. The padding spreads the heads over the banks.
  struct alignas(16) Table {
    float values[kHeads][kSpan + 4];
  };

  static Grid grid(const Extents& sizes, int spans) {
    return {.blocks = dim3(spans * ceil_div(sizes.heads, kHeads)), .threads = kThreads, .starts_early = true};
  }

  __device__ explicit HeadBlock(const Extents& sizes)
      : blocks_per_span(ceil_div(sizes.heads, kHeads)),
        span(blockIdx.x / blocks_per_span),
        first_head(blockIdx.x % blocks_per_span * kHeads) {}

  // For global memory: a thread has one head, and every 16th token.
  __device__ int head() const { return first_head + threadIdx.x % kHeads; }
  __device__ static int token(int i) { return threadIdx.x / kHeads + kThreads / kHeads * i; }
  __device__ static float& element(Table& table, int i) { return table.values[threadIdx.x % kHeads][token(i)]; }

  // For prefix sums: a warp has two heads, and a lane four consecutive tokens of each.
  __device__ static int warp_row(int j) { return threadIdx.x / 32 * kHeadsPerWarp + j; }
  __device__ int warp_head(int j) const { return first_head + warp_row(j); }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static float4& quad(Table& table, int j) {
    return reinterpret_cast<float4*>(table.values[warp_row(j)])[lane()];
  }

  /// The steps of the thread's tokens. They are all zero past the end of the span.
  __device__ void load_steps(Step (&found)[kTokensEach], const Steps& steps, const Span& tokens, int heads) const {
    const int own = min(head(), heads - 1);
    const Line line = steps.inputs(tokens.batch, own);
    Fetched inputs[kTokensEach];
    if (tokens.size > 0)
      unrolled<kTokensEach>([&](int i) { inputs[i] = line[tokens.begin + min(token(i), tokens.size - 1)]; });
    const Steps::Head parameters = steps.head(own);
    unrolled<kTokensEach>([&](int i) {
      const Step step = steps.step(parameters, inputs[i]);
      found[i] = token(i) < tokens.size ? step : Step{};
    });
  }

  int blocks_per_span, span, first_head;
};

}  // namespace verglas::gpu::mamba2
