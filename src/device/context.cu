// The runtime API knows only primary contexts: cudaSetDevice replaces whatever context is current, and creates one on
// the device that it names. So this uses the driver API.
#include <cudaTypedefs.h>

#include "device/context.h"
#include "device/launch.cuh"

namespace verglas::gpu {
namespace {

template <class Function>
Function driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault), concat("finding ", name));
  require<DeviceError>(found != nullptr, "the driver has no ", name);
  return reinterpret_cast<Function>(found);
}

struct Driver {
  PFN_cuCtxGetDevice_v2000 current_device = driver_function<PFN_cuCtxGetDevice_v2000>("cuCtxGetDevice");
  PFN_cuCtxGetId_v12000 context_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  PFN_cuCtxPushCurrent_v4000 push = driver_function<PFN_cuCtxPushCurrent_v4000>("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop = driver_function<PFN_cuCtxPopCurrent_v4000>("cuCtxPopCurrent");
  PFN_cuDeviceGet_v2000 device = driver_function<PFN_cuDeviceGet_v2000>("cuDeviceGet");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_primary =
      driver_function<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain");
  PFN_cuDevicePrimaryCtxRelease_v11000 release_primary =
      driver_function<PFN_cuDevicePrimaryCtxRelease_v11000>("cuDevicePrimaryCtxRelease");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult status, std::string_view action) {
  require<DeviceError>(status == CUDA_SUCCESS, "CUDA failed while ", action, ": driver error ",
                       static_cast<int>(status));
}

}  // namespace

DeviceGuard::DeviceGuard(Device device) {
  CUdevice wanted = 0, current = 0;
  check_driver(driver().device(&wanted, device.index), "finding the device");
  if (driver().current_device(&current) == CUDA_SUCCESS && current == wanted) return;
  // The runtime keeps a reference of its own, so the context outlives this guard.
  check(cudaInitDevice(device.index, 0, 0), "initialising the device");
  CUcontext primary = nullptr;
  check_driver(driver().retain_primary(&primary, wanted), "finding the device's context");
  check_driver(driver().push(primary), "making the device's context current");
  pushed_ = wanted;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first call of `driver` can throw, and the constructor made it
DeviceGuard::~DeviceGuard() {
  if (pushed_ < 0) return;
  CUcontext primary = nullptr;
  driver().pop(&primary);
  driver().release_primary(pushed_);
}

uint64_t current_context_id() {
  unsigned long long id = 0;
  check_driver(driver().context_id(nullptr, &id), "identifying the current context");
  return id;
}

}  // namespace verglas::gpu
