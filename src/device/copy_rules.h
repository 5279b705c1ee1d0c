// Which inputs of an op may be replaced with a dense copy, and in which layouts the GPU kernels read them slowly.
#pragma once

#include "verglas/engine.h"

namespace verglas::gpu {

struct CopyRule {
  /// The layout of the copy.
  TensorSpec dense;
  /// Whether the kernels read the copy so much faster than the operand that it repays its own cost.
  bool pays;
};

/// Nothing for an input that must not be copied, or that is dense already.
std::optional<CopyRule> copy_rule(const Node& node, const Operand& input);

}  // namespace verglas::gpu
