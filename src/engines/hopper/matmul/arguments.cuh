// The arguments of the GEMM kernel.
//
// Except with `fp8_block`, the kernel computes the transposed result. The weights are wgmma's A operand, which may come
// from registers. The tokens are its N dimension, which is chosen for each tile in units of 8 or 16, so an expert's
// rows are covered with almost no padding.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/linear.cuh"
#include "device/matmul/tile_epilogue.cuh"
#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper::gemm {

using namespace matmul;

/// A block's tile has this many columns of the GEMM. Each of the two consumer warpgroups has half of them, as two slabs
/// of 64: a slab is the M of one wgmma.
constexpr int kColumns = 256, kConsumers = 2 * kWarpgroupThreads;
/// The producer warpgroup's other warps, beside the one that issues TMA copies.
constexpr int kHelpers = 3;
constexpr int kThreads = kConsumers + kWarpgroupThreads;

/// The bytes that a gathered operand may span: 2^32 vectors of 16, less the one that stands for no row.
constexpr int64_t kGatherReach = int64_t{UINT32_MAX} * 16;

/// In an `fp8_block` weight gradient, each block of tokens has room for the scales of whole tiles of `rows`.
__host__ __device__ inline int64_t scales_pitch(int64_t rows) { return (rows / kColumns + 2) * kColumns; }

/// The `fp8_block` scales of one block's tokens in one k-tile. A quad of lanes holds four rows of the accumulators, and
/// finds their four scales side by side.
struct KTileScales {
  static constexpr int kTileK = 128, kUnit = 64;
  float4 of_quad[32];

  /// Row i of the four that a quad holds, in two slabs.
  __device__ static int row_of(int quad, int i) { return i / 2 * 64 + quad / 8 * 16 + i % 2 * 8 + quad % 8; }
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
  /// With `fp8_block`: [row tile, block of the cluster, k-tile].
  KTileScales* x_scales = nullptr;
  /// In an `fp8_block` weight gradient: the scales of w and of x, as [block of tokens, row].
  float* scales_by_block[2] = {};
  /// Whether the weights' scales of 64 adjacent values are one aligned word.
  bool has_scale_words = false;
  /// Whether each row's scales are also whole aligned vectors of 16 bytes.
  bool has_scale_vectors = false;
  /// Whether most experts have one row tile, so that their weights are read once.
  bool streams_weights = false;
};

}  // namespace verglas::hopper::gemm
