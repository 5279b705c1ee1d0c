#include "blackwell/kernels.h"
#include "device/launch.cuh"
#include "device/tensor.cuh"
#include "engines/blackwell/cutlass/types.cuh"
#include "ops/matmul/codes.h"

namespace verglas::test {
namespace {

using namespace blackwell;
using matmul::Encoding;

template <Format F>
struct Row {
  static constexpr Encoding kEncoding = matmul::encoding_of(F);
  static constexpr matmul::Number kData = kEncoding.data, kScale = kEncoding.scale;
  static constexpr int kBlock = kEncoding.block(), kPacking = kEncoding.packing();

  const Groups::Operand& operand;
  int expert, row;

  __device__ float element(int k) const {
    const int64_t at = row * cute::get<0>(static_cast<const RowStride*>(operand.strides)[expert]) + k;
    const auto byte = static_cast<uint32_t>(operand.data[expert][at >> kPacking]);
    return matmul::decode(kData, kPacking == 0 ? byte : byte >> at % 2 * 4 & 15);
  }
  __device__ float scale(int k) const {
    const auto layout = static_cast<const ScaleMap<kBlock>*>(operand.scale_layouts)[expert];
    return matmul::decode(kScale, static_cast<uint32_t>(operand.scales[expert][layout(row, k, 0)]));
  }
};

template <Format F>
__global__ void multiply(Groups groups) {
  constexpr int kBlock = Row<F>::kBlock;
  const int e = blockIdx.x;
  const auto [rows, columns, depth] = static_cast<const GroupShape*>(groups.shapes)[e];
  for (int i = threadIdx.x; i < rows * columns; i += blockDim.x) {
    const Row<F> x{groups.x, e, i / columns}, w{groups.w, e, i % columns};
    float sum = 0;
    for (int first = 0; first < gpu::ceil_div(depth, 4 * kBlock) * 4 * kBlock; first += kBlock) {
      float part = 0;
      for (int k = first; k < min(first + kBlock, depth); ++k) part += x.element(k) * w.element(k);
      sum += part * x.scale(first) * w.scale(first);
    }
    const int64_t at = x.row * cute::get<0>(static_cast<const RowStride*>(groups.y_strides)[e]) + w.row;
    reinterpret_cast<__nv_bfloat16*>(groups.y[e])[at] = sum * *groups.alpha_addresses[e];
  }
}

template <Format F>
FormatKernel stand_in() {
  const auto launch = [](const Groups& groups, int, std::byte*, const Call& call) {
    gpu::launch(multiply<F>, {.blocks = dim3(groups.count), .threads = 256}, call, groups);
  };
  return {F, {0, [](int) { return int64_t{0}; }, launch}};
}

template <int Block>
std::vector<uint8_t> laid_out(const Array& scales) {
  const int rows = scales.shape[0], blocks = scales.shape[1];
  const auto layout = ScaleConfig<Block>::tile_atom_to_shape_SFA(GroupShape(rows, 1, blocks * Block));
  std::vector<uint8_t> bytes(cute::cosize(layout));
  for (int row = 0; row < rows; ++row) {
    for (int block = 0; block < blocks; ++block) bytes.at(layout(row, block * Block, 0)) = scales.at(row, block);
  }
  return bytes;
}

}  // namespace

std::vector<FormatKernel> stand_ins() {
  return {stand_in<Format::nvfp4>(), stand_in<Format::mxfp4>(), stand_in<Format::mxfp8>()};
}

std::vector<uint8_t> laid_out_by_cutlass(const Array& scales, int block) {
  return block == 16 ? laid_out<16>(scales) : laid_out<32>(scales);
}

}  // namespace verglas::test
