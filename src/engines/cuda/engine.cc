#include "engines/cuda/engine.h"

#include "device/delta_rule/route.h"
#include "device/dense_copies.h"
#include "device/runtime.h"

namespace verglas::cuda_engine {

Engine engine() {
  Engine engine{.name = "cuda", .device_type = DeviceType::cuda, .read_back = gpu::read_back};
#ifdef VERGLAS_OLDEST_GPU
  // The build holds PTX for its oldest architecture, which every later GPU can run.
  engine.unavailable = [](const DeviceInfo& device) -> std::string {
    if (device.compute_capability >= VERGLAS_OLDEST_GPU) return {};
    return concat("it was built for sm_", VERGLAS_OLDEST_GPU, " and later, and the GPU is sm_",
                  device.compute_capability);
  };
  // The time of a decode step goes to its states, so these kernels read activations in place, whatever their layout.
  gpu::delta_rule::add_decode_kernels(engine.kernels);
  add_mamba2_decode(engine.kernels);
  std::vector<Kernel> others;
  add_causal_conv1d(others);
  add_b2b_causal_conv1d(others);
  add_rms_norm(others);
  add_delta_rule(others);
  add_mamba2(others);
  add_matmul(others);
  const std::vector<Kernel> last_resorts = gpu::without_dense_copies(others);
  gpu::use_dense_copies(others);
  engine.kernels.insert(engine.kernels.end(), others.begin(), others.end());
  engine.kernels.insert(engine.kernels.end(), last_resorts.begin(), last_resorts.end());
#else
  engine.unavailable = [](const DeviceInfo&) { return gpu::census().reason; };
#endif
  return engine;
}

}  // namespace verglas::cuda_engine
