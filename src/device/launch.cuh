// Launches a kernel on a call's device and stream.
#pragma once

#include <cuda_runtime.h>

#include "verglas/engine.h"

namespace verglas::gpu {

inline void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) throw DeviceError(concat("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

/// Makes a device current on this thread while it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) : wanted_(device.index) {
    check(cudaGetDevice(&previous_), "reading the current device");
    // Always set: on a new thread this also binds the context that driver calls need.
    check(cudaSetDevice(wanted_), "setting the device");
  }
  ~DeviceGuard() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int wanted_, previous_ = 0;
};

struct Grid {
  dim3 blocks;
  int threads = 128;
  int shared_bytes = 0;
  /// Blocks for each cluster, along x. Above 1 needs sm_90.
  int cluster = 1;
  /// Lets the blocks start before the stream's previous kernel ends, which hides the launch of a short kernel. The
  /// kernel must then call `await_previous_kernel` before it writes global memory, or relies on what it read there.
  bool starts_early = false;
};

#ifdef __CUDACC__
/// Waits for the previous kernel's writes, then lets the next kernel start early in turn.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif

/// Does nothing for an empty grid.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Call& call, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const DeviceGuard guard(call.device());
  // The default limit of 48 KiB covers static shared memory too.
  const bool may_need_more_shared = grid.shared_bytes > 16 * 1024;
  cudaFuncAttributes function{};
  if (may_need_more_shared || grid.starts_early) check(cudaFuncGetAttributes(&function, kernel), "loading a kernel");
  if (may_need_more_shared && function.maxDynamicSharedSizeBytes < grid.shared_bytes) {
    // The attribute belongs to the function, so it is set to the device's limit: threads that launch one kernel with
    // different sizes cannot then lower it under each other.
    int limit = 0;
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, call.device().index),
          "reading the shared memory limit");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limit - static_cast<int>(function.sharedSizeBytes)),
          "raising a kernel's shared memory limit");
  }
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  // Code from PTX older than sm_90 does not wait, on whichever GPU it runs.
  if (grid.starts_early && function.ptxVersion >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(call.stream()),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace verglas::gpu
