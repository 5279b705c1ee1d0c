// The sizes and constants of a Mamba-2 problem, as every engine reads them.
#pragma once

#include "ops/check.h"
#include "ops/serving.h"
#include "verglas/ops/mamba2.h"

namespace verglas::mamba {

/// On a GPU a sequence is divided into spans of this many tokens. Backward has the state before each.
constexpr int kSpan = 128;
/// The side of the square tiles into which the GPU kernels divide a state.
constexpr int kTile = 64;

struct Sizes {
  int64_t batch, tokens, sequences;
  /// H, P, G and N.
  int64_t heads, head_size, groups, state_size;
  bool packed;

  constexpr int64_t heads_per_group() const { return heads / groups; }
  /// The tiles of a state along P, and along N.
  constexpr int64_t row_tiles() const { return (head_size + kTile - 1) / kTile; }
  constexpr int64_t column_tiles() const { return (state_size + kTile - 1) / kTile; }
  /// How many indices the spans have, as device/chunk_numbering.cuh numbers them.
  constexpr int64_t spans() const {
    return packed && sequences > 0 ? tokens / kSpan + sequences : sequences * spans_per_row();
  }
  /// Even an empty sequence has a span, in which its state passes through.
  constexpr int64_t spans_per_row() const { return std::max<int64_t>((tokens + kSpan - 1) / kSpan, 1); }
  Dims state_shape() const { return {sequences, heads, head_size, state_size}; }
};

/// The inputs of any op of the family as those of the forward op. A summary lacks one of B and C, and the other stands
/// in for it, as d_y does for x.
template <class Inputs>
auto forward_inputs(const Inputs& in) {
  using Forward = Mamba2::Inputs<decltype(in.dt)>;
  if constexpr (requires { in.state_pool; }) {
    return in;
  } else if constexpr (requires { in.D; }) {
    return Forward{in.x, in.dt, in.A, in.B, in.C, in.D, in.z, in.dt_bias, in.initial_state, in.cu_seqlens, in.seq_idx};
  } else if constexpr (requires { in.x; }) {
    return Forward{in.x, in.dt, in.A, in.B, in.B, {}, {}, in.dt_bias, {}, in.cu_seqlens};
  } else {
    return Forward{in.d_y, in.dt, in.A, in.C, in.C, {}, in.z, in.dt_bias, {}, in.cu_seqlens};
  }
}

inline void require_one_rate_each(const Operand& rates) {
  require(rates.rank() <= 1, "A has shape ", rates.shape,
          ", but it must be [H]: a decay for each element of the state is Mamba-1, which Verglas does not have");
  require_axes(rates, "[H]");
}

/// The ranks must have been checked.
template <class T>
Sizes sizes_of(const Mamba2::Inputs<T>& in) {
  return {.batch = in.x.shape[0],
          .tokens = in.x.shape[1],
          .sequences = in.cu_seqlens ? in.cu_seqlens.shape[0] - 1 : in.x.shape[0],
          .heads = in.x.shape[2],
          .head_size = in.x.shape[3],
          .groups = in.B.shape[2],
          .state_size = in.B.shape[3],
          .packed = static_cast<bool>(in.cu_seqlens)};
}

/// The state before each span: [span, head, row tile and column tile, 4096]. A tile is 8 x 8 blocks of 8 x 8 values,
/// both in row-major order, which is how an MMA holds them and how wgmma reads them. 16-bit calls save bfloat16, for
/// its range.
inline TensorSpec saved_states_of(const Sizes& s, const TensorSpec& x) {
  return TensorSpec::contiguous(x.dtype == DType::float32 ? DType::float32 : DType::bfloat16,
                                {s.spans(), s.heads, s.row_tiles() * s.column_tiles(), int64_t{kTile} * kTile},
                                x.device);
}

/// D or its gradient as [H,P]. The last stride is 0 if it has one value for each head.
template <class Tensor>
Tensor by_channel(Tensor skip, const Sizes& s) {
  if (skip.rank() == 1) skip.shape.push_back(s.head_size), skip.strides.push_back(0);
  return skip;
}

}  // namespace verglas::mamba
