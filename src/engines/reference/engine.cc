#include "engines/reference/engine.h"

namespace verglas::reference {

Engine engine() {
  Engine engine{.name = "reference", .device_type = DeviceType::cpu, .automatic = false};
  add_causal_conv1d(engine.kernels);
  add_b2b_causal_conv1d(engine.kernels);
  add_rms_norm(engine.kernels);
  add_delta_rule(engine.kernels);
  add_mamba2(engine.kernels);
  add_matmul(engine.kernels);
  add_routing(engine.kernels);
  return engine;
}

}  // namespace verglas::reference
