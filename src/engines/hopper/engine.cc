#include "engines/hopper/engine.h"

#include "device/dense_copies.h"
#include "device/runtime.h"

namespace verglas::hopper {

Engine engine() {
  Engine engine{.name = "hopper", .device_type = DeviceType::cuda, .read_back = gpu::read_back};
#ifdef VERGLAS_WITH_HOPPER
  engine.unavailable = [](const DeviceInfo& device) -> std::string {
    if (device.compute_capability == 90) return {};
    return concat("it needs sm_90, and the GPU is sm_", device.compute_capability);
  };
  add_delta_rule(engine.kernels);
  add_mamba2(engine.kernels);
  add_matmul(engine.kernels);
  add_moe(engine.kernels);
  gpu::use_dense_copies(engine.kernels);
#elif defined(VERGLAS_OLDEST_GPU)
  engine.unavailable = [](const DeviceInfo&) { return "it was left out of this build"; };
#else
  engine.unavailable = [](const DeviceInfo&) { return gpu::census().reason; };
#endif
  return engine;
}

}  // namespace verglas::hopper
