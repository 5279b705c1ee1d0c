// The `hopper` engine: sm_90a, with TMA, wgmma and specialised warps. It takes the common cases, at full speed.
#pragma once

#include "verglas/engine.h"

namespace verglas::hopper {

Engine engine();

// Each op family appends its kernels.
void add_delta_rule(std::vector<Kernel>& kernels);
void add_mamba2(std::vector<Kernel>& kernels);
void add_matmul(std::vector<Kernel>& kernels);
void add_moe(std::vector<Kernel>& kernels);

}  // namespace verglas::hopper
