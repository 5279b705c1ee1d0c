#include "engines/cuda/engine.h"

#include "device/runtime.h"

namespace verglas::cuda_engine {

Engine engine() {
  Engine engine{.name = "cuda", .device_type = DeviceType::cuda, .read_back = gpu::read_back};
#ifdef VERGLAS_OLDEST_GPU
  add_causal_conv1d(engine.kernels);
  add_b2b_causal_conv1d(engine.kernels);
  add_rms_norm(engine.kernels);
  // The build holds PTX for its oldest architecture, which every later GPU can run.
  engine.unavailable = [](const DeviceInfo& device) -> std::string {
    if (device.compute_capability >= VERGLAS_OLDEST_GPU) return {};
    return concat("it was built for sm_", VERGLAS_OLDEST_GPU, " and later, and the GPU is sm_",
                  device.compute_capability);
  };
  add_delta_decode(engine.kernels);
  add_delta_rule(engine.kernels);
  add_matmul(engine.kernels);
#else
  engine.unavailable = [](const DeviceInfo&) { return gpu::census().reason; };
#endif
  return engine;
}

}  // namespace verglas::cuda_engine
