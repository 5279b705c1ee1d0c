// Launches a kernel on a call's device and stream.
#pragma once

#include <cuda_runtime.h>

#include "verglas/engine.h"

namespace verglas::gpu {

inline void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) throw DeviceError(concat("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

/// Makes sure that a context of the device is current on this thread while it lives. The caller's own stays if it is on
/// that device. Otherwise the device's primary context is pushed, and popped again at the end.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  /// The driver's handle of the device whose primary context was pushed, or -1.
  int pushed_ = -1;
};

struct Grid {
  dim3 blocks;
  int threads = 128;
  int shared_bytes = 0;
  /// Blocks for each cluster, along x. Above 1 needs sm_90.
  int cluster = 1;
  /// Programmatic dependent launch: the blocks may start before the stream's previous kernel ends. The kernel must then
  /// call `await_previous_kernel` before it writes global memory, or relies on what it read there.
  bool starts_early = false;
};

#ifdef __CUDACC__
/// Waits for the previous kernel's writes, then lets the next kernel start early in turn.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Only the second of those.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
#endif

/// `arguments` has the address of a value for each of the kernel's parameters.
void launch_untyped(const void* kernel, const Grid& grid, const Call& call, const void* const* arguments);

/// Does nothing for an empty grid.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Call& call, const Arguments&... arguments) {
  const auto launch_converted = [&](const Parameters&... converted) {
    const void* const addresses[] = {&converted..., nullptr};  // NOLINT(*-pointer-conversion): some are pointers.
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, call, addresses);
  };
  launch_converted(arguments...);
}

}  // namespace verglas::gpu
