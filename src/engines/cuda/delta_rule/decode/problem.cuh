// The host side of the tiled decode kernel, which serves the delta rule alone, with the norm after it, or with the
// convolution before it too.
#pragma once

#include <optional>

#include "engines/cuda/delta_rule/decode/arguments.cuh"
#include "verglas/ops/causal_conv1d.h"
#include "verglas/ops/rms_norm.h"

namespace verglas::cuda_engine::delta_rule::decode {

/// Where the ops are among a problem's nodes.
struct Chain {
  explicit Chain(const Problem& problem)
      : has_convolution(problem.nodes.size() == 3),
        has_norm(problem.nodes.size() > 1),
        delta(has_convolution ? 1 : 0) {}

  bool has_convolution, has_norm;
  int delta, norm = delta + 1;
};

inline int64_t byte_stride(const TensorSpec& x, int axis) {
  return axis < x.rank() && x.shape[axis] > 1 ? x.strides[axis] * size_of(x.dtype) : 0;
}

/// The first reason why the kernel does not apply, if there is one.
std::optional<Refusal> find_refusal(const Problem& problem);

/// The arguments but for their tensors.
Arguments describe(const Problem& problem, const Tiling& tiling);
/// Fills those in.
void bind(Arguments& a, const Chain& chain, const Call& call);

}  // namespace verglas::cuda_engine::delta_rule::decode
