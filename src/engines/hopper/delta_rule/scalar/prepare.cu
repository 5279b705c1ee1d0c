// The prepare kernel for a scalar gate. Each block prepares one chunk for one value head.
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

template <class Config>
__global__ void __launch_bounds__(kWarpgroupThreads, 5)
    prepare_chunks(const __grid_constant__ KeyInputs in, PreparedScalarChunk* prepared_chunks,
                   const __grid_constant__ Splits splits) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<PreparerShared<Config>*>(memory);
  gpu::await_previous_kernel();
  const ChunkTask task(in.segments, in.v_heads, blockIdx.x);
  if (!task || (splits.split_points > 0 && !splits.summarise(task.chunk, task.head))) return;
  const int warp = warp_index(), k_head = task.head / in.group;
  if (warp == kFragments - 1 && elect_one()) {
    shared.loaded.init(1);
    fence_barrier_init();
    start_loading_q_and_k<Config>(in, task.chunk, k_head, k_head, shared.q, shared.k, shared.loaded);
  }
  shared.gates.template write<typename Config::T>(in, ChunkGates::fetch(in, task.chunk, task.head, warp), task.chunk,
                                                  task.head, warp);
  __syncthreads();
  shared.loaded.wait(0);

  PreparedScalarChunk& prepared = prepared_chunks[blockIdx.x];
  Preparation<Config> chunk(in, shared.q, shared.k, shared.gates, shared.scratch, warp, 1);
  chunk.measure_keys(shared.factors);
  chunk.invert(shared.factors);
  chunk.measure_queries(shared.factors);
  chunk.emit([&](int j, const Fragment& fragment) { prepared.triangles.t.store_lower(warp, j, fragment); },
             [&](int j, const Fragment& fragment) { prepared.triangles.p.store_lower(warp, j, fragment); });
  if (threadIdx.x < sizeof shared.factors / sizeof(uint4))
    reinterpret_cast<uint4*>(&prepared.factors)[threadIdx.x] = reinterpret_cast<uint4*>(&shared.factors)[threadIdx.x];
}

template <class T, bool Reverse, int KeyTiles>
void launch_instance(const KeyInputs& in, void* prepared_chunks, int chunk_count, const Splits& splits,
                     const Call& call) {
  // One tile of V selects the balanced division of the work, which ends `measure_queries` with a barrier.
  using Config = ScanConfig<T, Reverse, ScanShape{KeyTiles, 1}>;
  const gpu::Grid grid{
      .blocks = dim3(chunk_count * in.v_heads), .shared_bytes = sizeof(PreparerShared<Config>), .starts_early = true};
  gpu::launch(prepare_chunks<Config>, grid, call, in, static_cast<PreparedScalarChunk*>(prepared_chunks), splits);
}

}  // namespace

template <class T>
void launch_scalar_prepare(const KeyInputs& in, void* prepared_chunks, int chunk_count, const Splits& splits,
                           const Call& call) {
  const auto narrow = splits.reverse ? launch_instance<T, true, kHeadTiles> : launch_instance<T, false, kHeadTiles>;
  const auto wide =
      splits.reverse ? launch_instance<T, true, 2 * kHeadTiles> : launch_instance<T, false, 2 * kHeadTiles>;
  (in.keys > kHead ? wide : narrow)(in, prepared_chunks, chunk_count, splits, call);
}

template void launch_scalar_prepare<gpu::bf16>(const KeyInputs&, void*, int, const Splits&, const Call&);
template void launch_scalar_prepare<gpu::fp16>(const KeyInputs&, void*, int, const Splits&, const Call&);

}  // namespace verglas::hopper::delta_rule
