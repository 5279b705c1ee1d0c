// What the host gives the matmul kernel.
//
// The kernel computes the transposed product, but for `fp8_block`. Weights are wgmma's A, which may come from
// registers, and tokens are its N, which is chosen for each tile in units of 16. So an expert's rows are covered with
// almost no padding.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/linear.cuh"
#include "device/matmul/staged_tile.cuh"
#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper::gemm {

using namespace matmul;

/// A block's tile has this many columns of the product. Each of two warpgroups has a half, as two slabs of 64.
constexpr int kColumns = 256, kConsumers = 2 * kWarpgroupThreads;
/// The warps beside the one that issues TMA copies.
constexpr int kHelpers = 3;
constexpr int kThreads = kConsumers + kWarpgroupThreads;

/// The bytes that a gathered operand may span: 2^32 pieces of 16, less the one that stands for no row.
constexpr int64_t kGatherReach = int64_t{UINT32_MAX} * 16;

/// The `fp8_block` scales of one block's tokens in one step. Each quad of a warpgroup's lanes has those of its four.
struct StepScales {
  static constexpr int kDepth = 128, kUnit = 64;
  float4 of_quad[32];
};

struct Arguments {
  CUtensorMap w_map, x_map, tall_x_map, y_map;
  Matrix w, x;
  /// If present, x is gathered.
  gpu::Indices<1> tokens;
  /// In a weight gradient: the schedule is that of dw's transpose.
  bool swapped;
  /// 1, or 2 blocks that split a tile's tokens and share its weights.
  int cluster;
  Schedule schedule;
  Linear linear;
  Epilogue epilogue;
  /// With `fp8_block`: [row tile, block of the cluster, step].
  StepScales* x_scales = nullptr;
};

}  // namespace verglas::hopper::gemm
