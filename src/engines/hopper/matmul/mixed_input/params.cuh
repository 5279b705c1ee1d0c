// The arguments of the mixed-input GEMM kernel, which kernel.cuh describes.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/linear.cuh"
#include "engines/hopper/matmul/lane_weights.cuh"
#include "engines/hopper/ptx/tensor_map.cuh"

namespace verglas::hopper::mixed_input {

using namespace matmul;
using gemm::kTileBytes, gemm::kWarpRows, gemm::Unpacking;

/// A row tile has up to this many tokens of one expert.
constexpr int kMostTokens = 64;
constexpr int kConsumerWarps = 16, kTokenWarps = 3, kThreads = 32 * (kConsumerWarps + 1 + kTokenWarps);
/// A work tile has this many rows of the weights. A stage is [row][128 bytes] of them, and then the tokens.
constexpr int kTileRows = kConsumerWarps * kWarpRows, kWeightBytes = kTileRows * kTileBytes;
constexpr int kMostStages = 4;

/// How the work is divided.
struct Partition {
  /// The columns of y that a work tile gives.
  int tile_width = 0;
  int column_tiles = 0, k_tiles = 0, blocks = 0;
  /// The quotient and remainder of `blocks` by `column_tiles`, so that a block finds its next work tile without
  /// dividing.
  int row_stride = 0, column_stride = 0;
  int stages = 0, stage_bytes = 0;
};

/// A lane has two rows of the weights: a gate and its value, or else two rows that are two apart.
struct RowPairs {
  /// From the first to the second, in the weights and in a stage.
  int distance = 0, staged_distance = 0;
  /// Column c of y has its first row at `c + (c & spread)`.
  int spread = 0;
  /// From a work tile's first row of the weights to that of its second half.
  int second_half = 0;
};

struct Params {
  /// y is the activation if there is a GLU.
  Matrix x, w, y;
  Linear linear;
  bool has_glu = false;
  GluOptions options{};
  TileTable table{};
  gpu::Indices<1> x_rows{};
  /// Multiplies the GLU's result.
  gpu::Tensor<1> prob{};

  Partition partition{};
  RowPairs pairs{};
  gemm::ScaleSteps scale_steps{};
  CUtensorMap w_map{};

  __host__ __device__ bool is_gated() const { return has_glu && options.is_gated(); }
};

/// The kernel for one type of x. Each has a translation unit of its own.
using KernelFunction = void (*)(Params);
template <class T>
KernelFunction kernel_for(Unpacking unpacking);

}  // namespace verglas::hopper::mixed_input
