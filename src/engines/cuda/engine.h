// The `cuda` engine: any GPU from sm_80 on. It takes every valid input.
#pragma once

#include "verglas/engine.h"

// Not `cuda`, which would hide CCCL's namespace.
namespace verglas::cuda_engine {

Engine engine();

// Each op family appends its kernels.

}  // namespace verglas::cuda_engine
