// For a kernel that starts early and needs nothing of the kernel before it, so that the two run at the same time. That
// kernel must let it start only after it has itself waited, as `await_previous_kernel` does.
#pragma once

#include "device/launch.cuh"

namespace verglas::gpu {

/// In place of `await_previous_kernel`. The writes of the kernels before the previous one are in L2 by now. PTX
/// promises them only to a kernel that waits, and the fence drops the stale lines that L1 may hold.
__device__ inline void start_beside_previous_kernel() {
  let_next_kernel_start();
  __threadfence();
}

/// Comes last. The next kernel waits for this one alone, so one block outlasts the previous kernel. The others free
/// their SMs.
__device__ inline void end_after_previous_kernel() {
  if (blockIdx.x == 0) await_previous_kernel();
}

}  // namespace verglas::gpu
