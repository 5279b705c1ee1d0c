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
  void (*launch)(Arguments& args, int processors, const Call& call);
};

/// Fills in `args.x_scales`, from the table of tiles.
void launch_token_scales(const Arguments& args, const Call& call);
/// Fills in `args.scales_by_block`.
void launch_scales_by_block(const Arguments& args, const matmul::Work& work, const Call& call);

Variant forward_16_bit();
Variant transposed_16_bit();
Variant wgrad_16_bit();
Variant fp8_blocks();
Variant fp8_low_blocks();
Variant fp8_wgrad();
Variant four_bit_weights();
Variant eight_bit_weights();
/// Not a form of that kernel: see mixed_input/kernel.cuh.
Variant mixed_inputs();

}  // namespace verglas::hopper::gemm
