// The host side of the tiled decode kernel, which serves the delta rule alone, or with the convolution before it, the
// norm after it, or both.
#pragma once

#include <optional>

#include "device/delta_rule/decode/arguments.cuh"
#include "verglas/ops/causal_conv1d.h"
#include "verglas/ops/rms_norm.h"

namespace verglas::gpu::delta_rule::decode {

/// Where the ops are among a problem's nodes.
struct Chain {
  explicit Chain(const Problem& problem)
      : has_convolution(problem.nodes.front().op.name() == CausalConv1d::kName),
        has_norm(problem.nodes.back().op.name() == RmsNorm::kName),
        delta(has_convolution ? 1 : 0) {}

  bool has_convolution, has_norm;
  int delta, norm = delta + 1;
};

inline int64_t byte_stride(const TensorSpec& x, int axis) {
  return axis < x.rank() && x.shape[axis] > 1 ? x.strides[axis] * size_of(x.dtype) : 0;
}

/// The first reason why the kernel does not take the operands, if there is one. The lengths do not matter here.
std::optional<Refusal> find_refusal(const Problem& problem);

/// The arguments but for their tensors.
Arguments describe(const Problem& problem, const Tiling& tiling);
/// Fills those in.
void bind(Arguments& a, const Chain& chain, const Call& call);
DraftArguments drafts_of(const Serving<TensorView>& serving);

}  // namespace verglas::gpu::delta_rule::decode
