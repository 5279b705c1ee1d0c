#include "engines/cpu/simd/kernels.h"

namespace verglas::cpu::VERGLAS_ISA {

std::vector<Kernel> kernels() {
  std::vector<Kernel> all;
  add_causal_conv1d(all);
  add_b2b_causal_conv1d(all);
  add_rms_norm(all);
  add_delta_rule(all);
  add_mamba2(all);
  add_matmul(all);
  add_routing(all);
  return all;
}

}  // namespace verglas::cpu::VERGLAS_ISA
