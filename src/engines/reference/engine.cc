#include "engines/reference/engine.h"

namespace verglas::reference {

Engine engine() {
  Engine engine{.name = "reference", .device_type = DeviceType::cpu, .automatic = false};
  add_delta_rule(engine.kernels);
  return engine;
}

}  // namespace verglas::reference
