#include "blackwell/kernels.h"
#include "engines/blackwell/cutlass/launcher.cuh"

namespace verglas::test {

struct Twin {
  using Arch = cutlass::arch::Sm90;
  using OperatorClass = cutlass::arch::OpClassTensorOp;
  using Element = cutlass::bfloat16_t;
  static constexpr int kAlignment = 8;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
  using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

blackwell::GroupedKernel hopper_twin() { return blackwell::Launcher<Twin>::kernel(); }

}  // namespace verglas::test
