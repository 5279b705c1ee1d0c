#include "engines/cpu/simd/kernels.h"

namespace verglas::cpu::VERGLAS_ISA {

std::vector<Kernel> kernels() {
  std::vector<Kernel> all;
  add_delta_rule(all);
  return all;
}

}  // namespace verglas::cpu::VERGLAS_ISA
