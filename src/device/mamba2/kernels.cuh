// The Mamba-2 kernels that both GPU engines use, which are those without MMAs.
#pragma once

#include "device/decode_check.cuh"
#include "device/decode_list.cuh"
#include "device/launch.cuh"
#include "device/mamba2/prepared.cuh"

namespace verglas::gpu::mamba2 {

using Inputs = Mamba2::Inputs<TensorView>;

/// In a call that may also have prompts.
__device__ inline bool goes_token_by_token(const Decodes& decodes, int n, int length) {
  return length <= kMostDecodeTokens || decodes.has_drafts(n);
}

/// For a packed call: fills `list` and, if it is present, `prepared.first_spans`.
void sort_sequences(const Call& call, const Prepared& prepared, const Decodes& decodes, const DecodeList& list);

/// Where checkpoints go, if anywhere.
inline const TensorView& checkpoints_of(const Inputs& in) {
  return in.checkpoint_offsets ? in.state_pool : in.checkpoints;
}

/// Lists the spans and computes their gates. It zeros `results`, which are [B,T,...] or absent, at the tokens that are
/// in no sequence or in one that is padding.
void prepare(const Call& call, const Prepared& prepared, const Mamba2& op, const Inputs& in,
             std::initializer_list<TensorView> results);

/// In the listed spans, `gated` = d_y silu(z), and `slopes`, if it is present, = d_y silu'(z).
void differentiate_gate(const Call& call, const Prepared& prepared, const TensorView& z, const TensorView& d_y,
                        const TensorView& gated, const TensorView& slopes = {});

/// The natural log of each sequence's whole decay.
void sum_log_decays(const Call& call, const Prepared& prepared, const TensorView& log_decay);

/// The floats that `differentiate_steps` needs for each span.
inline int64_t parameter_columns(const TensorSpec& rates, const TensorSpec& biases, const TensorSpec& skips) {
  return rates.elements() + (biases ? biases.elements() : 0) + (skips ? skips.elements() : 0);
}

/// Turns the terms into the gradients of dt, A, dt_bias and D. `d_y` is the gradient before the gate.
void differentiate_steps(const Call& call, const Prepared& prepared, const Mamba2& op, const Inputs& in,
                         const TensorView& d_y, const AllStepTerms& terms, float* parts,
                         const Mamba2Backward::Outputs<TensorView>& out);

/// Takes all sequences token by token, in float32.
void decode(const Call& call, const Mamba2& op, const DecodeCheck& check = {});
/// Takes only the listed ones.
void decode_listed(const Call& call, const Mamba2& op, const DecodeList& list, int processors);

}  // namespace verglas::gpu::mamba2
