// The `cuda` engine: any GPU from sm_80 on. It takes every valid input.
#pragma once

#include "verglas/engine.h"

// Not `cuda`, which would hide CCCL's namespace.
namespace verglas::cuda_engine {

Engine engine();

// Each op family appends its kernels.
void add_causal_conv1d(std::vector<Kernel>& kernels);
void add_b2b_causal_conv1d(std::vector<Kernel>& kernels);
void add_rms_norm(std::vector<Kernel>& kernels);
void add_delta_rule(std::vector<Kernel>& kernels);
void add_mamba2_decode(std::vector<Kernel>& kernels);
void add_mamba2(std::vector<Kernel>& kernels);
void add_matmul(std::vector<Kernel>& kernels);

}  // namespace verglas::cuda_engine
