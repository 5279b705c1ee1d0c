// The warp-specialised scan of Mamba-2, forward or in reverse. `Scan` in device/mamba2/passes.cuh has the equations,
// and docs/mamba2.md the notation. Forward, the queries are C, the keys B and the values X. In reverse, the queries are
// B, the keys C and the values dY. A prime transposes.
//
// A block takes two slices through one split of the tokens (see splits.cuh), a chunk of 64 tokens in each step. A slice
// is 64 channels of one head. Both are in one group, so they share the queries and keys. There are four warpgroups:
//
//   helpers     one warp lists the steps, one issues their TMA loads, and one for each consumer stores its results
//   producer    computes each slice's scores, W * L * d' + D I, from the W of raw_scores.cuh
//   consumers   two, each with the state of one slice in its accumulators
//
// L has the decays between pairs of tokens, and d the step sizes. A span is two chunks (device/mamba2/prepared.cuh),
// and a subsplit is the part of a split that one block of the first pass takes (splits.cuh).
//
// The budget of one step with N = 128: it reads 57 KB from L2, 16 of them from memory, and writes 16 KB. Sharing B and
// C between two slices keeps L2 from being the bound. The MMAs take 1280 cycles, and with TMA they move 195 KB through
// shared memory, which takes 1520. A step takes about 2500 cycles, bound by latency: each consumer runs one dependent
// chain, whose loads from shared memory queue behind the MMAs. With the producer and the stores left out it takes 2000.
#pragma once

#include "engines/hopper/mamba2/scan/consumer.cuh"
#include "engines/hopper/mamba2/scan/lister.cuh"
#include "engines/hopper/mamba2/scan/producer.cuh"

namespace verglas::hopper::mamba2 {
namespace scan {

constexpr int kThreads = 4 * kWarpgroupThreads;

/// One thread moves each listed step to a stage, and loads its tiles.
template <class Shared>
__device__ void load_tiles(const ScanParams& a, Shared& shared) {
  const Slice slices[] = {Slice::of_consumer(a.prepared.sizes, 0), Slice::of_consumer(a.prepared.sizes, 1)};
  typename Shared::ListState listed;
  for (typename Shared::State at;; at.advance(), listed.advance()) {
    shared.list.consumer_wait(listed);
    const Chunk chunk = shared.listed_steps[listed.index].chunk;
    const bool ends = shared.listed_steps[listed.index].load_count == Step::kEnd;
    auto& stage = shared.stages[at.index];
    Barrier& full = shared.pipeline.full[at];
    shared.pipeline.producer_acquire(at);
    if (chunk.size > 0) {
      gpu::unrolled<kSlicesPerBlock>(
          [&](int i) { a.values.load(&stage.values[i], chunk, slices[i].head, slices[i].channel, full); });
      a.keys.load(stage.keys, chunk, slices[0].group, full);
      if constexpr (Shared::kResults) a.queries.load(stage.queries, chunk, slices[0].group, full);
    }
    shared.steps[at.index] = shared.listed_steps[listed.index];
    full.arrive_expecting(chunk.size > 0 ? (Shared::kResults ? 2 : 1) * sizeof stage.keys + sizeof stage.values : 0);
    if (ends) return;
    shared.list.consumer_release(listed);
    for (const Slice& slice : slices) {
      if (a.has_gate && slice.channel == 0) a.gate.prefetch(chunk, slice.head, a.prepared.sizes.row_tiles);
    }
  }
}

/// Stores a consumer's results by TMA. One thread does this for each consumer, so that the proxy fence and the waits
/// for the other warps and for TMA are off the consumer's serial path. It first loads the gate into the same tile.
template <class Shared>
__device__ void store_results(const ScanParams& a, Shared& shared, int index) {
  const Slice slice = Slice::of_consumer(a.prepared.sizes, index);
  Barrier& writable = shared.writable[index];
  int stored = 0;
  for (typename Shared::State state;; state.advance()) {
    shared.pipeline.consumer_wait(state);
    const Chunk chunk = shared.steps[state.index].chunk;
    if (shared.steps[state.index].load_count == Step::kEnd) return;
    shared.pipeline.consumer_release(state);
    if (chunk.size == 0) continue;
    writable.arrive_expecting(a.has_gate ? sizeof(SmemTile) : 0);
    if (a.has_gate) a.gate.load(&shared.results[index], chunk, slice.head, slice.channel, writable);
    shared.written[index].wait(stored++);
    fence_proxy_async();
    if (slice.exists) a.result.store(chunk, slice.head, slice.channel, &shared.results[index]);
    tma_commit();
    tma_wait_read<0>();
  }
}

template <class T, class Shared>
__global__ void __launch_bounds__(kThreads, 1) mamba2_scan(const __grid_constant__ ScanParams a) {
  constexpr bool kIsWide = Shared::kTiles == 4 && Shared::kResults;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = reinterpret_cast<Shared&>(memory);
  if (threadIdx.x == 0) {
    // A stage is filled by the loader and the producer's four warps. It is released by each consumer's four warps, and
    // by the thread that stores its results.
    shared.pipeline.init(5, (Shared::kResults ? 5 : 4) * kSlicesPerBlock);
    for (int i = 0; i < kSlicesPerBlock; ++i) shared.written[i].init(4), shared.writable[i].init(1);
    shared.list.init(1, 5);
    fence_barrier_init();
  }
  const int warpgroup = warp_index() / 4;
  // The producer writes only the blocks of the triangle.
  if constexpr (Shared::kResults) {
    if (warpgroup < Shared::kStages) {
      for (SmemTile& scores : shared.stages[warpgroup].scores) clear(scores);
    }
    fence_proxy_async();
  }
  __syncthreads();
  gpu::await_previous_kernel();
  if (warpgroup == 0) {
    setmaxnreg_dec<kIsWide ? 32 : 48>();
    if (const int warp = warp_index(); warp == 0) {
      Lister<Shared>(a, shared).run();
    } else if (warp == 1) {
      if (elect_one()) load_tiles(a, shared);
    } else if (Shared::kResults && elect_one()) {
      store_results(a, shared, warp - 2);
    }
  } else if (warpgroup == 1) {
    setmaxnreg_dec<kIsWide ? 64 : 80>();
    Producer<T, Shared>(a, shared).run();
  } else {
    setmaxnreg_inc<kIsWide ? 208 : 192>();
    Consumer<T, Shared>(a, shared, warpgroup - 2).run();
  }
}

}  // namespace scan

template <class T>
void launch_scan(const Call& call, const ScanParams& params, bool has_results) {
  const Extents& sizes = params.prepared.sizes;
  const auto launch = [&]<class Shared>(const Shared*) {
    gpu::launch(scan::mamba2_scan<T, Shared>,
                {.blocks = dim3(params.splits.count * sizes.groups * pairs_per_group(sizes)),
                 .threads = scan::kThreads,
                 .shared_bytes = sizeof(Shared),
                 .starts_early = true},
                call, params);
  };
  const auto with_tiles = [&]<int Tiles>(std::integral_constant<int, Tiles>) {
    has_results ? launch(static_cast<scan::Shared<Tiles, true>*>(nullptr))
                : launch(static_cast<scan::Shared<Tiles, false>*>(nullptr));
  };
  const int tiles = scan_tiles(sizes);
  if (tiles == 1) return with_tiles(std::integral_constant<int, 1>{});
  tiles == 2 ? with_tiles(std::integral_constant<int, 2>{}) : with_tiles(std::integral_constant<int, 4>{});
}

}  // namespace verglas::hopper::mamba2
