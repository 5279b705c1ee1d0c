// Makes the record of one chunk and one value head in each block.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scalar/record_feed.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T>
struct MakerShared {
  Panel q[kHeadPanels], k[kHeadPanels];
  PreparerScratch<T> scratch;
  ChunkGates gates;
  Barrier loaded;
};

template <class T, Sweep Kind>
__device__ void make_record(const KeyInputs& in, const ChunkTask& task, MakerShared<T>& shared, ScalarRecord& record) {
  using Config = SweepConfig<T, kHeadPanels, kHeadPanels, Kind>;
  const int warp = warp_index(), k_head = task.head / in.group;
  if (warp == kBlocks - 1 && elect_one()) {
    shared.loaded.init(1);
    fence_barrier_init();
    start_loading_q_and_k<Config>(in, task.chunk, k_head, k_head, shared.q, shared.k, shared.loaded);
  }
  shared.gates.template write<T>(in, ChunkGates::fetch(in, task.chunk, task.head, warp), task.chunk, task.head, warp);
  __syncthreads();
  shared.loaded.wait(0);

  Preparation<Config> chunk(in, shared.q, shared.k, shared.gates, shared.scratch, warp, 1);
  chunk.measure_keys(record.factors);
  chunk.invert();
  if constexpr (Config::kReadsQ) chunk.measure_queries(record.factors);
  chunk.emit([&](int j, const Block& block) { record.triangles.t.store_lower(warp, j, block); },
             [&](int j, const Block& block) { record.triangles.p.store_lower(warp, j, block); });
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, 5)
    make_records(const __grid_constant__ KeyInputs in, ScalarRecord* forward, ScalarRecord* reverse) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<MakerShared<T>*>(memory);
  // A chunk's two records are made side by side, so that its keys are read from memory once.
  const unsigned place = reverse != nullptr ? blockIdx.x / 2 : blockIdx.x;
  const ChunkTask task(in.segments, in.v_heads, place);
  if (!task) return;
  if (reverse == nullptr) return make_record<T, Sweep::outputs>(in, task, shared, forward[place]);
  if (blockIdx.x % 2 == 0) return make_record<T, Sweep::states>(in, task, shared, forward[place]);
  make_record<T, Sweep::gradients>(in, task, shared, reverse[place]);
}

}  // namespace

template <class T>
void launch_scalar_records(const KeyInputs& in, void* forward, void* reverse, int slots, const Call& call) {
  const gpu::Grid grid{.blocks = dim3((reverse != nullptr ? 2 : 1) * slots * in.v_heads),
                       .shared_bytes = sizeof(MakerShared<T>)};
  gpu::launch(make_records<T>, grid, call, in, static_cast<ScalarRecord*>(forward),
              static_cast<ScalarRecord*>(reverse));
}

template void launch_scalar_records<gpu::bf16>(const KeyInputs&, void*, void*, int, const Call&);
template void launch_scalar_records<gpu::fp16>(const KeyInputs&, void*, void*, int, const Call&);

}  // namespace verglas::hopper::delta_rule
