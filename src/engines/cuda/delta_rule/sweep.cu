#include "engines/cuda/delta_rule/sweep.cuh"

namespace verglas::cuda_engine::delta_rule {

int stages_for(const DeviceInfo& device, const Record& record) {
  const int64_t fitting = device.shared_memory_per_block / stage_bytes(record);
  return is_staged(record) ? static_cast<int>(std::clamp<int64_t>(fitting, 1, kMostStages)) : 0;
}

void sweep(const Call& call, const Job& job, const Chunks& chunks, const Sweeps& sweeps, int stages) {
  (chunks.record.planes == 1 ? launch_sweeps<1> : launch_sweeps<2>)(call, job, chunks, sweeps, stages);
}

}  // namespace verglas::cuda_engine::delta_rule
