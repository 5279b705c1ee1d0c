#include "engines/blackwell/engine.h"

#include "device/runtime.h"

namespace verglas::blackwell {

std::vector<FormatKernel> built_kernels() {
  return {
#ifdef VERGLAS_WITH_nvfp4
      {Format::nvfp4, nvfp4_kernel()},
#endif
#ifdef VERGLAS_WITH_mxfp4
      {Format::mxfp4, mxfp4_kernel()},
#endif
#ifdef VERGLAS_WITH_mxfp8
      {Format::mxfp8, mxfp8_kernel()},
#endif
  };
}

Engine engine([[maybe_unused]] const Engine& trusted) {
  Engine engine{.name = "blackwell", .device_type = DeviceType::cuda, .automatic = false, .read_back = gpu::read_back};
#ifdef VERGLAS_WITH_BLACKWELL
  engine.unavailable = [](const DeviceInfo& device) -> std::string {
    const int capability = device.compute_capability;
    if (capability == 100 || capability == 103 || capability == 107) return {};
    return concat("it needs sm_100, sm_103 or sm_107, and the GPU is sm_", capability);
  };
  engine.kernels.push_back(with_self_check(grouped_matmul(built_kernels()), trusted));
#elif defined(VERGLAS_OLDEST_GPU)
  engine.unavailable = [](const DeviceInfo&) { return "it was left out of this build"; };
#else
  engine.unavailable = [](const DeviceInfo&) { return gpu::census().reason; };
#endif
  return engine;
}

}  // namespace verglas::blackwell
