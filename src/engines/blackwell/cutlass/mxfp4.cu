#include "engines/blackwell/cutlass/launcher.cuh"

namespace verglas::blackwell {

GroupedKernel mxfp4_kernel() {
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100;
  return Launcher<BlockScaled<cutlass::mx_float4_t<cutlass::float_e2m1_t>, 32, Schedule>>::kernel();
}

}  // namespace verglas::blackwell
