// What the host gives the `cuda` engine's matmul kernel.
#pragma once

#include "device/matmul/linear.cuh"
#include "device/matmul/tile_epilogue.cuh"
#include "engines/cuda/matmul/mainloop.cuh"

namespace verglas::cuda_engine::gemm {

struct Shared {
  Pipeline pipeline;
  RowFactors<kTile> factors;
  /// Kept here while the mainloop needs the registers.
  Tile tile;
};

struct Arguments {
  Method method;
  Schedule schedule;
  Linear linear;
  Epilogue epilogue;
};

/// `is_usual` promises 16-bit operands that need no conversion, and dense results.
void launch_tiles(const Arguments& args, bool is_usual, const Call& call);

}  // namespace verglas::cuda_engine::gemm
