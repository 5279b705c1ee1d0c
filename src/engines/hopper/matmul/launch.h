// The compiled forms of the matmul kernel. Each has a translation unit of its own.
#pragma once

#include "device/matmul/kernels.h"

namespace verglas::hopper::gemm {

struct Arguments;

struct Variant {
  std::string_view name;
  /// The tiling of one block's tokens.
  matmul::Tiling tiling;
  /// Fills in the tensor maps.
  void (*launch)(Arguments& args, int blocks, const Call& call);
};

/// Fills in `args.x_scales`, from the table of tiles.
void launch_token_scales(const Arguments& args, const Call& call);

Variant forward_16_bit();
Variant transposed_16_bit();
Variant wgrad_16_bit();
Variant fp8_blocks();
Variant four_bit_weights();
Variant four_bit_decode();
Variant eight_bit_weights();

}  // namespace verglas::hopper::gemm
