#include "engines/blackwell/cutlass/launcher.cuh"

namespace verglas::blackwell {

GroupedKernel mxfp8_kernel() {
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100;
  return Launcher<BlockScaled<cutlass::mx_float8_t<cutlass::float_e4m3_t>, 32, Schedule>>::kernel();
}

}  // namespace verglas::blackwell
