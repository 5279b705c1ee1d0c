// The prepare kernel for a vector gate. A warpgroup prepares one chunk for one value head in each turn.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/vector/preparation.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// It follows the `KeyTiles`.
template <class T>
struct alignas(SmemTile) PreparerShared {
  VectorScratch<T> scratch;
  Barrier loaded;
};

// The warpgroups that an SM has registers for.
constexpr int kResidentGroups = 4;

template <class T>
__host__ __device__ int shared_bytes(const KeyInputs& in) {
  return static_cast<int>(KeyTiles<T>::count(in) * sizeof(SmemTile) + sizeof(PreparerShared<T>));
}

__device__ void start_storing(void* to, const SmemTile (&tiles)[kHeadTiles]) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, tiles, sizeof tiles);
}

// One thread of warp 0 does all the copying, because that warp has the fewest pairs of tokens.
template <class T, bool Overlaps>
__global__ void __launch_bounds__((Overlaps ? kResidentGroups : 1) * kWarpgroupThreads, Overlaps ? 1 : kResidentGroups)
    prepare_chunks(const __grid_constant__ KeyInputs in, const __grid_constant__ PrepareWork work,
                   const __grid_constant__ PreparedVectorChunks chunks) {
  extern __shared__ __align__(1024) std::byte memory[];
  Worker<Overlaps> worker;
  // Later tokens have more pairs. Rotating the warps' tokens evens that out among the SM's four schedulers.
  worker.warp = (worker.warp + (Overlaps ? worker.group : blockIdx.x / in.processors)) % kFragments;
  auto* const first_tile = reinterpret_cast<SmemTile*>(memory + worker.group * shared_bytes<T>(in));
  auto& shared = *reinterpret_cast<PreparerShared<T>*>(first_tile + KeyTiles<T>::count(in));
  const KeyTiles<T> tiles(first_tile, in);
  if (worker.is_elected(0)) {
    shared.loaded.init(1);
    fence_barrier_init();
  }
  worker.sync();
  work.start(in, worker);

  const auto turn_at = [&](unsigned number) {
    return number < work.turns(in) ? work.at<Overlaps>(in, number) : Turn{};
  };
  const auto start_loading = [&](const Turn& turn) {
    if (turn.chunk.size > 0) tiles.start_loading(turn.chunk, turn.head, shared.loaded);
  };
  const unsigned stride = Overlaps ? worker.count() : kResidentGroups * in.processors;
  Turn turn = turn_at(work.first_turn(in, worker));
  if (worker.is_elected(0)) start_loading(turn);
  for (unsigned number = work.first_turn(in, worker), taken = 0; number < work.turns(in); number += stride) {
    if (turn.chunk.size == 0) {
      if constexpr (!Overlaps) return;
      turn = turn_at(number + stride);
      if (worker.is_elected(0)) start_loading(turn);
      continue;
    }
    PreparedVectorChunk& prepared = chunks.prepared[turn.place];
    DecayedChunk* const decayed = Overlaps || chunks.decayed != nullptr ? chunks.decayed + turn.place : nullptr;
    VectorPreparation<T> chunk(in, tiles, shared.scratch,
                               {.factors = decayed != nullptr ? &decayed->factors : nullptr,
                                .kept = chunks.keeps_gates ? &prepared : nullptr,
                                .looks_back = !Overlaps && chunks.looks_back},
                               turn.chunk, turn.head, worker.warp, worker.barrier());
    const GateParameters parameters(in, turn.head, worker.warp);
    shared.loaded.wait(taken++);
    chunk.sum_scores(parameters);
    if (worker.is_elected(0)) {
      // Any earlier, and the lines would be evicted again.
      if (const Turn later = turn_at(number + stride); later.chunk.size > 0)
        KeyTiles<T>::prefetch(in, later.chunk, later.head);
    }
    chunk.invert();
    chunk.emit(prepared.triangles);
    if (!Overlaps && decayed == nullptr) return;
    fence_proxy_async();
    worker.sync();
    const int place = turn.place;
    turn = Overlaps ? turn_at(number + stride) : Turn{};
    if (worker.is_elected(0)) {
      start_storing(decayed->e, tiles.e()), start_storing(decayed->q, tiles.q()), start_storing(decayed->k, tiles.k());
      tma_commit();
      tma_wait_read<0>();
      if constexpr (Overlaps) {
        start_loading(turn);
        cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
        ReadyFlags::fence();
        work.ready.set(place);
      }
    }
    if constexpr (!Overlaps) return;
  }
}

}  // namespace

template <class T>
void launch_vector_prepare(const KeyInputs& in, const PrepareWork& work, const PreparedVectorChunks& chunks,
                           const Call& call) {
  constexpr bool kCanOverlap = std::is_same_v<T, gpu::bf16>;
  gpu::launch(work.ready ? prepare_chunks<T, kCanOverlap> : prepare_chunks<T, false>,
              work.grid(in.v_heads, kResidentGroups, shared_bytes<T>(in)), call, in, work, chunks);
}

template VectorPrepareLauncher launch_vector_prepare<gpu::bf16>;
template VectorPrepareLauncher launch_vector_prepare<gpu::fp16>;

}  // namespace verglas::hopper::delta_rule
