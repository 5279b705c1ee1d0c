// What CUTLASS's epilogue leaves undone: the factors of rows and columns, the bias, and the rows of no expert.
#include "device/launch.cuh"
#include "device/matmul/linear.cuh"
#include "engines/blackwell/passes.h"

namespace verglas::blackwell {
namespace {

using matmul::Linear, matmul::Matrix, matmul::RowTile, matmul::TileTable;

// A block takes 256 columns of a tile: a lane has 16 bytes, and the warps share the rows.
constexpr int kWidth = 8, kColumns = 32 * kWidth, kWarps = 8;

__device__ void apply_factors(const Matrix& y, const Linear& linear, RowTile tile, int64_t column) {
  float scales[kWidth], biases[kWidth];
  gpu::unrolled<kWidth>([&](int i) {
    scales[i] = linear.scales_columns() ? linear.column_scale(tile.expert, column + i) : 1;
    biases[i] = linear.bias(tile.expert, column + i);
  });
  for (int r = threadIdx.x / 32; r < tile.rows; r += kWarps) {
    auto* at = reinterpret_cast<uint4*>(y.address(0, tile.begin + r, column));
    const float2 factors = linear.factors_of_row(tile.expert, tile.begin + r);
    auto run = matmul::unpack_run<kWidth>(DType::bfloat16, [&](int) { return *at; });
    gpu::unrolled<kWidth>([&](int i) {
      run[i] *= scales[i] * factors.x;
      if (linear.has_bias()) run[i] += factors.y * biases[i];
    });
    matmul::pack_run(DType::bfloat16, run, [&](int, uint4 bits) { *at = bits; });
  }
}

__global__ void finish(Matrix y, TileTable table, Linear linear, bool has_factors) {
  const uint32_t each = matmul::blocks_of(y.columns, kColumns);
  const RowTile tile = table.tiles[blockIdx.x / each];
  const int64_t column = blockIdx.x % each * kColumns + threadIdx.x % 32 * kWidth;
  if (column >= y.columns) return;
  if (tile.expert == RowTile::kNoExpert) {
    for (int r = threadIdx.x / 32; r < tile.rows; r += kWarps)
      *reinterpret_cast<uint4*>(y.address(0, tile.begin + r, column)) = {};
  } else if (has_factors) {
    apply_factors(y, linear, tile, column);
  }
}

}  // namespace

void launch_finish(const matmul::Work& work, const TileTable& table, const Call& call) {
  const Matrix& y = work.epilogue.copy;
  gpu::launch(finish, {.blocks = dim3(table.capacity * matmul::blocks_of(y.columns, kColumns)), .threads = 32 * kWarps},
              call, y, table, Linear(*work.gemm), needs_factor_pass(*work.gemm));
}

}  // namespace verglas::blackwell
