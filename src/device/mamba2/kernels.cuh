// The Mamba-2 kernels that both GPU engines use, which are those without MMAs.
#pragma once

#include "device/decode_check.cuh"
#include "device/launch.cuh"
#include "device/mamba2/prepared.cuh"
#include "device/slots.cuh"
#include "ops/draft_tree.h"

namespace verglas::gpu::mamba2 {

using Inputs = Mamba2::Inputs<TensorView>;

/// In a call that may also have prompts.
__device__ inline bool goes_token_by_token(const Slots& slots, const DraftTree& tree, int n, int length) {
  return length <= kMostDecodeTokens || slots.has_drafts(n) || (tree && tree.row(n) >= 0);
}

/// Where checkpoints go, if anywhere.
inline const TensorView& checkpoints_of(const Inputs& in) {
  return in.checkpoint_offsets ? in.state_pool : in.checkpoints;
}

/// Lists the spans and computes their gates. It zeros `results`, which are [B,T,...] or absent, at the tokens that are
/// in no sequence or in one that is padding. With `skips_decodes` it leaves out the sequences that go token by token.
void prepare(const Call& call, const Prepared& prepared, const Mamba2& op, const Inputs& in,
             std::initializer_list<TensorView> results, bool skips_decodes = false);

/// gated = values silu(z), in the listed spans. If `d_z` is present it holds y before the gate, and receives the
/// gradient of z, for which `values` is the gradient of y.
void apply_gate(const Call& call, const Prepared& prepared, const TensorView& z, const TensorView& values,
                const TensorView& gated, const TensorView& d_z = {});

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

/// Takes sequences token by token, in float32: all of them, or only those that `goes_token_by_token` names.
void decode(const Call& call, const Mamba2& op, bool has_prompts, const DecodeCheck& check = {});

}  // namespace verglas::gpu::mamba2
