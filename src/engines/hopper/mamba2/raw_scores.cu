// A block is one warpgroup, and takes one chunk of one group at a time.
#include "device/beside.cuh"
#include "device/unroll.cuh"
#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/launch.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::mamba2 {
namespace {

// 64 of the state's columns.
struct Operands {
  SmemTile b, c;
};

// After the operands.
struct Scratch {
  Barrier loaded;
  float largest[4];
};

template <class T>
__device__ void multiply_and_store(const Operands* operands, int tiles, RawScores& raw_scores, float (&of_warps)[4]) {
  Accumulators w = {};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    wgmma_fence(w);
    gpu::unrolled<kFragments>(
        [&](int k) { wgmma<T>(w, along_rows(&operands[tile].c, k), along_rows(&operands[tile].b, k)); });
    wgmma_commit();
    wgmma_wait<0>(w);
  }
  float largest = 0;
  gpu::unrolled<2 * RawScores::kSide>([&](int i) {
    const RawScores::Block at{static_cast<int>(threadIdx.x / 32 * 2) + i % 2, i / 2};
    if (at.column > at.row) return;
    const float2 pair{w[2 * i], w[2 * i + 1]};
    raw_scores.pair(at, lane_index()) = pair, largest = fmaxf(largest, finite_magnitude(pair));
  });
  if constexpr (kNeedsScales<T>) {
    largest = largest_in_warpgroup(largest, of_warps, 1);
    if (threadIdx.x == 0) raw_scores.largest = largest;
  }
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads) mamba2_raw_scores(const __grid_constant__ ScanParams a) {
  extern __shared__ __align__(1024) std::byte memory[];
  const int tiles = a.prepared.sizes.column_tiles, groups = a.prepared.sizes.groups;
  auto* operands = reinterpret_cast<Operands*>(memory);
  auto& scratch = *reinterpret_cast<Scratch*>(operands + tiles);
  Barrier& loaded = scratch.loaded;
  if (threadIdx.x == 0) loaded.init(1), fence_barrier_init();
  const ChunkMap &b = a.reverse ? a.queries : a.keys, &c = a.reverse ? a.keys : a.queries;
  // A first pass is bound by latency, so this kernel runs beside it.
  const bool has_first_pass = a.splits.subsplits() > 0;
  has_first_pass ? gpu::start_beside_previous_kernel() : gpu::await_previous_kernel();
  int phase = 0;
  for (int task = blockIdx.x; task < a.prepared.span_count() * 2 * groups; task += gridDim.x) {
    const int group = task % groups, number = task / groups % 2;
    const Span span = a.prepared.spans[task / groups / 2];
    const Chunk chunk{span.batch, span.begin + number * kChunk, span.chunk_size(number)};
    if (span.sequence < 0 || chunk.size == 0) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      loaded.arrive_expecting(tiles * sizeof(Operands));
      for (int i = 0; i < tiles; ++i)
        b.load(&operands[i].b, chunk, group, i * kChunk, loaded),
            c.load(&operands[i].c, chunk, group, i * kChunk, loaded);
    }
    loaded.wait(phase++);
    multiply_and_store<T>(operands, tiles, a.raw_scores[task], scratch.largest);
  }
  if (has_first_pass) gpu::end_after_previous_kernel();
}

}  // namespace

template <class T>
void launch_raw_scores(const Call& call, const ScanParams& params) {
  const Extents& sizes = params.prepared.sizes;
  gpu::launch(mamba2_raw_scores<T>,
              {.blocks = dim3(params.prepared.likely_spans() * 2 * sizes.groups),
               .shared_bytes = static_cast<int>(sizes.column_tiles * sizeof(Operands) + sizeof(Scratch)),
               .starts_early = true},
              call, params);
}

template void launch_raw_scores<gpu::bf16>(const Call& call, const ScanParams& params);
template void launch_raw_scores<gpu::fp16>(const Call& call, const ScanParams& params);

}  // namespace verglas::hopper::mamba2
