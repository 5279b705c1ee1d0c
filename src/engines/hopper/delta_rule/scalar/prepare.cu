// The prepare kernel for a scalar gate. A warpgroup prepares one chunk for one value head in each turn.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class Config>
struct PreparerShared {
  SmemTile q[Config::kKeyTiles], k[Config::kKeyTiles];
  PreparerScratch<typename Config::T> scratch;
  ChunkGates gates;
  ScalarFactors factors;
  Barrier loaded;
};

// The warpgroups that an SM has registers for.
constexpr int kResidentGroups = 5;

// The gates, q and k are in shared memory.
template <class Config, bool Overlaps>
__device__ void prepare(const KeyInputs& in, Worker<Overlaps> worker, PreparerShared<Config>& shared,
                        PreparedScalarChunk& prepared) {
  const int warp = worker.warp;
  Preparation<Config> chunk(in, shared.q, shared.k, shared.gates, shared.scratch, warp, worker.barrier());
  chunk.measure_keys(shared.factors);
  chunk.invert(shared.factors);
  chunk.measure_queries(shared.factors);
  chunk.emit(
      shared.factors, [] {},
      [&](int j, const Fragment& fragment) { prepared.triangles.t.store_lower(warp, j, fragment); },
      [&](int j, const Fragment& fragment) { prepared.triangles.p.store_lower(warp, j, fragment); });
  if (const unsigned i = threadIdx.x % kWarpgroupThreads; i < sizeof shared.factors / sizeof(uint4))
    reinterpret_cast<uint4*>(&prepared.factors)[i] = reinterpret_cast<uint4*>(&shared.factors)[i];
}

template <class Config, bool Overlaps>
__global__ void __launch_bounds__((Overlaps ? kResidentGroups : 1) * kWarpgroupThreads, Overlaps ? 1 : kResidentGroups)
    prepare_chunks(const __grid_constant__ KeyInputs in, const __grid_constant__ PrepareWork work,
                   PreparedScalarChunk* prepared_chunks, const __grid_constant__ Splits splits) {
  extern __shared__ __align__(1024) std::byte memory[];
  const Worker<Overlaps> worker;
  auto& shared = reinterpret_cast<PreparerShared<Config>*>(memory)[worker.group];
  if (worker.is_elected(3)) {
    shared.loaded.init(1);
    fence_barrier_init();
  }
  __syncwarp();
  work.start(in, worker);

  for (unsigned next = work.first_turn(in, worker), taken = 0; next < work.turns(in); next += worker.count()) {
    const Turn turn = work.at<Overlaps>(in, next);
    const bool is_wanted =
        turn.chunk.size > 0 && (Overlaps || splits.split_points == 0 || splits.summarise(turn.chunk, turn.head));
    if (is_wanted) {
      const int k_head = turn.head / in.group;
      if (worker.is_elected(3))
        start_loading_q_and_k<Config>(in, turn.chunk, k_head, k_head, shared.q, shared.k, shared.loaded);
      shared.gates.template write<typename Config::T>(in, ChunkGates::fetch(in, turn.chunk, turn.head, worker.warp),
                                                      turn.chunk, turn.head, worker.warp);
      if constexpr (!Overlaps) worker.sync();
      shared.loaded.wait(taken++);
      prepare(in, worker, shared, prepared_chunks[turn.place]);
    }
    if constexpr (!Overlaps) return;
    worker.sync();
    if (worker.is_elected(2)) work.ready.set(turn.place);
  }
}

template <class T, bool Reverse, int KeyTiles>
void launch_instance(const KeyInputs& in, const PrepareWork& work, void* prepared_chunks, const Splits& splits,
                     const Call& call) {
  // One tile of V selects the balanced division of the work, which ends `measure_queries` with a barrier.
  using Config = ScanConfig<T, Reverse, ScanShape{KeyTiles, 1}>;
  gpu::launch(work.ready ? prepare_chunks<Config, KeyTiles == kHeadTiles> : prepare_chunks<Config, false>,
              work.grid(in.v_heads, kResidentGroups, sizeof(PreparerShared<Config>)), call, in, work,
              static_cast<PreparedScalarChunk*>(prepared_chunks), splits);
}

}  // namespace

template <class T>
void launch_scalar_prepare(const KeyInputs& in, const PrepareWork& work, void* prepared_chunks, const Splits& splits,
                           const Call& call) {
  const auto narrow = splits.reverse ? launch_instance<T, true, kHeadTiles> : launch_instance<T, false, kHeadTiles>;
  const auto wide =
      splits.reverse ? launch_instance<T, true, 2 * kHeadTiles> : launch_instance<T, false, 2 * kHeadTiles>;
  (in.keys > kHead ? wide : narrow)(in, work, prepared_chunks, splits, call);
}

template void launch_scalar_prepare<gpu::bf16>(const KeyInputs&, const PrepareWork&, void*, const Splits&, const Call&);
template void launch_scalar_prepare<gpu::fp16>(const KeyInputs&, const PrepareWork&, void*, const Splits&, const Call&);

}  // namespace verglas::hopper::delta_rule
