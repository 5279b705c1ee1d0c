// The `cpu` engine: SIMD and threads. It takes every valid input.
#pragma once

#include "verglas/engine.h"

namespace verglas::cpu {

/// The engine as compiled for each instruction set that this processor has, the fastest first.
std::vector<Engine> engines();

/// `processors` is OpenMP's thread count.
DeviceInfo query_device();

}  // namespace verglas::cpu
