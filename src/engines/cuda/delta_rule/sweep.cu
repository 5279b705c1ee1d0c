#include "engines/cuda/delta_rule/sweep.cuh"

namespace verglas::cuda_engine::delta_rule {

SweepShape shape_sweeps(const DeviceInfo& device, const delta::Sizes& sizes, const Record& record, int sweeps) {
  // Narrow blocks shorten the serial path but fetch more in all, so they pay only on idle multiprocessors.
  const int64_t narrow_blocks = sweeps * sizes.sequences * sizes.v_heads * gpu::ceil_div(sizes.value_size, 32);
  const int64_t fitting = device.shared_memory_per_block / stage_bytes(record);
  return {.carriers = narrow_blocks <= device.processors || sizes.value_size <= 32 ? kSweepWarps / 2 : kSweepWarps,
          .stages = is_staged(record) ? static_cast<int>(std::clamp<int64_t>(fitting, 1, kMostStages)) : 0};
}

void sweep(const Call& call, const Job& job, const Chunks& chunks, const Sweeps& sweeps, SweepShape shape) {
  (chunks.record.planes == 1 ? launch_sweeps<1> : launch_sweeps<2>)(call, job, chunks, sweeps, shape);
}

}  // namespace verglas::cuda_engine::delta_rule
