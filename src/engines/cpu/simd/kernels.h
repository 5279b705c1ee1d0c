// The op families of the `cpu` engine. VERGLAS_ISA names the instruction set that is being compiled.
#pragma once

#include "verglas/engine.h"

namespace verglas::cpu::VERGLAS_ISA {

/// For a launch's detail.
constexpr std::string_view kIsaName = VERGLAS_ISA_NAME;

std::vector<Kernel> kernels();

// Each op family appends its kernels.
void add_causal_conv1d(std::vector<Kernel>& kernels);
void add_b2b_causal_conv1d(std::vector<Kernel>& kernels);
void add_rms_norm(std::vector<Kernel>& kernels);
void add_delta_rule(std::vector<Kernel>& kernels);
void add_mamba2(std::vector<Kernel>& kernels);
void add_matmul(std::vector<Kernel>& kernels);
void add_routing(std::vector<Kernel>& kernels);

}  // namespace verglas::cpu::VERGLAS_ISA
