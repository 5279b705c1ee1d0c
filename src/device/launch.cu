#include <unordered_map>

#include "device/context.h"
#include "device/launch.cuh"

namespace verglas::gpu {
namespace {

// What a launch must know of a kernel in one context.
struct Prepared {
  uint64_t context = 0;
  /// Code from PTX older than sm_90 does not wait for the previous kernel, on whichever GPU it runs.
  bool can_start_early = false;
  int most_shared_bytes = -1;
};

Prepared prepare(const void* kernel, int shared_bytes, Device device) {
  cudaFuncAttributes function{};
  check(cudaFuncGetAttributes(&function, kernel), "loading a kernel");
  if (function.maxDynamicSharedSizeBytes < shared_bytes) {
    // The attribute belongs to the function, so it is set to the device's limit: threads that launch one kernel with
    // different sizes cannot then lower it under each other.
    int limit = 0;
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.index),
          "reading the shared memory limit");
    function.maxDynamicSharedSizeBytes = limit - static_cast<int>(function.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, function.maxDynamicSharedSizeBytes),
          "raising a kernel's shared memory limit");
  }
  return {current_context_id(), function.ptxVersion >= 90, function.maxDynamicSharedSizeBytes};
}

// Asking the runtime would add a good part of a launch's time to each launch.
const Prepared& prepared(const void* kernel, int shared_bytes, Device device) {
  thread_local std::unordered_map<const void*, Prepared> known;
  Prepared& entry = known[kernel];
  if (entry.most_shared_bytes < shared_bytes || entry.context != current_context_id())
    entry = prepare(kernel, shared_bytes, device);
  return entry;
}

}  // namespace

void launch_untyped(const void* kernel, const Grid& grid, const Call& call, const void* const* arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const DeviceGuard guard(call.device());
  const bool can_start_early = prepared(kernel, grid.shared_bytes, call.device()).can_start_early;
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.starts_early && can_start_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(call.stream()),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)), "launching a kernel");
}

}  // namespace verglas::gpu
