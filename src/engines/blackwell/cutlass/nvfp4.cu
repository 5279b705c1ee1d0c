#include "engines/blackwell/cutlass/launcher.cuh"

namespace verglas::blackwell {

GroupedKernel nvfp4_kernel() {
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100;
  return Launcher<BlockScaled<cutlass::nv_float4_t<cutlass::float_e2m1_t>, 16, Schedule>>::kernel();
}

}  // namespace verglas::blackwell
