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
};

/// Does nothing for an empty grid.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Call& call, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const DeviceGuard guard(call.device());
  if (grid.shared_bytes > 48 * 1024) {
    // The attribute belongs to the function, so it is set to the device's limit: threads that launch one kernel with
    // different sizes cannot then lower it under each other.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    if (attributes.maxDynamicSharedSizeBytes < grid.shared_bytes) {
      int limit = 0;
      check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, call.device().index),
            "reading the shared memory limit");
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limit - static_cast<int>(attributes.sharedSizeBytes)),
            "raising a kernel's shared memory limit");
    }
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(call.stream()),
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster > 1 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace verglas::gpu
