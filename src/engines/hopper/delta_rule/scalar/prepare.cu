// The prepare kernel for a scalar gate. Each block prepares one chunk for one value head.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T>
struct PreparerShared {
  SmemTile q[kHeadTiles], k[kHeadTiles];
  PreparerScratch<T> scratch;
  ChunkGates gates;
  Barrier loaded;
};

template <class T, ScanKind Kind>
__device__ void prepare_chunk(const KeyInputs& in, const ChunkTask& task, PreparerShared<T>& shared,
                              PreparedScalarChunk& prepared) {
  using Config = ScanConfig<T, kHeadTiles, kHeadTiles, Kind>;
  const int warp = warp_index(), k_head = task.head / in.group;
  if (warp == kFragments - 1 && elect_one()) {
    shared.loaded.init(1);
    fence_barrier_init();
    start_loading_q_and_k<Config>(in, task.chunk, k_head, k_head, shared.q, shared.k, shared.loaded);
  }
  shared.gates.template write<T>(in, ChunkGates::fetch(in, task.chunk, task.head, warp), task.chunk, task.head, warp);
  __syncthreads();
  shared.loaded.wait(0);

  Preparation<Config> chunk(in, shared.q, shared.k, shared.gates, shared.scratch, warp, 1);
  chunk.measure_keys(prepared.factors);
  chunk.invert();
  if constexpr (Config::kReadsQ) chunk.measure_queries(prepared.factors);
  chunk.emit([&](int j, const Fragment& fragment) { prepared.triangles.t.store_lower(warp, j, fragment); },
             [&](int j, const Fragment& fragment) { prepared.triangles.p.store_lower(warp, j, fragment); });
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, 5)
    prepare_chunks(const __grid_constant__ KeyInputs in, PreparedScalarChunk* forward, PreparedScalarChunk* reverse) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<PreparerShared<T>*>(memory);
  // Adjacent blocks prepare the same chunk for the two scans, so that its keys are read from HBM once.
  const unsigned place = reverse != nullptr ? blockIdx.x / 2 : blockIdx.x;
  const ChunkTask task(in.segments, in.v_heads, place);
  if (!task) return;
  if (reverse == nullptr) return prepare_chunk<T, ScanKind::outputs>(in, task, shared, forward[place]);
  if (blockIdx.x % 2 == 0) return prepare_chunk<T, ScanKind::states>(in, task, shared, forward[place]);
  prepare_chunk<T, ScanKind::gradients>(in, task, shared, reverse[place]);
}

}  // namespace

template <class T>
void launch_scalar_prepare(const KeyInputs& in, void* forward, void* reverse, int chunk_count, const Call& call) {
  const gpu::Grid grid{.blocks = dim3((reverse != nullptr ? 2 : 1) * chunk_count * in.v_heads),
                       .shared_bytes = sizeof(PreparerShared<T>)};
  gpu::launch(prepare_chunks<T>, grid, call, in, static_cast<PreparedScalarChunk*>(forward),
              static_cast<PreparedScalarChunk*>(reverse));
}

template void launch_scalar_prepare<gpu::bf16>(const KeyInputs&, void*, void*, int, const Call&);
template void launch_scalar_prepare<gpu::fp16>(const KeyInputs&, void*, void*, int, const Call&);

}  // namespace verglas::hopper::delta_rule
