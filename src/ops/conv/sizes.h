// The sizes of a convolution problem, as every engine reads them.
#pragma once

#include "verglas/ops/b2b_causal_conv1d.h"
#include "verglas/ops/causal_conv1d.h"

namespace verglas::conv {

struct Sizes {
  int64_t batch, tokens, channels, width;
  /// N: the batch size, or the number of sequences in `cu_seqlens`.
  int64_t states;
  /// L.
  int64_t state_length;

  /// The largest `num_accepted_tokens`: one more than the drafts that a slot has room for.
  constexpr int64_t most_accepted() const { return state_length - width + 2; }
};

template <class Inputs>
Sizes sizes_with(const Inputs& in, int64_t state_length) {
  return {.batch = in.x.shape[0],
          .tokens = in.x.shape[1],
          .channels = in.x.shape[2],
          .width = in.weight.shape[1],
          .states = in.cu_seqlens ? in.cu_seqlens.shape[0] - 1 : in.x.shape[0],
          .state_length = state_length};
}

/// The states that sequences start from; absent if they start from zero.
template <class Inputs>
const auto& states_before(const Inputs& in) {
  return in.state_pool ? in.state_pool : in.initial_state;
}

/// Where the final states go; absent if nowhere.
template <class Inputs, class Outputs>
const auto& states_after(const Inputs& in, const Outputs& out) {
  return in.state_pool ? in.state_pool : out.final_state;
}

/// `in` is the op's inputs, of any operand type, with checked ranks.
template <class Inputs>
Sizes sizes_of(const CausalConv1d& op, const Inputs& in) {
  const auto& state = states_before(in);
  return sizes_with(in, op.state_length.value_or(state ? state.shape[2] : in.weight.shape[1] - 1));
}

template <class Inputs>
Sizes sizes_of(const CausalConv1dBackward& /*op*/, const Inputs& in) {
  const auto& state = in.initial_state ? in.initial_state : in.d_final_state;
  return sizes_with(in, state ? state.shape[2] : in.weight.shape[1] - 1);
}

/// Whether x, which is [B,T,C], has its tokens side by side in memory, and not its channels.
inline bool is_time_contiguous(const TensorSpec& x) { return x.strides[1] == 1 && x.strides[2] != 1; }

struct B2bSizes {
  /// `channels` is D.
  int64_t batch, channels, tokens, proj_width, mixer_width;
};

template <class Inputs>
B2bSizes b2b_sizes_of(const Inputs& in) {
  return {.batch = in.x.shape[0],
          .channels = in.x.shape[1] / 3,
          .tokens = in.x.shape[2],
          .proj_width = in.weights_proj.shape[1],
          .mixer_width = in.weights_mixer.shape[1]};
}

}  // namespace verglas::conv
