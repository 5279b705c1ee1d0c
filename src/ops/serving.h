// The rules on state pools, which every op with a state shares.
//
// An op that serves has the option `null_slot` and the inputs of `Serving`, which `DeltaRule` documents. The op itself
// checks the pool's dtype and the shape of a slot. Engines look slots up with host/slots.h and device/slots.cuh.
#pragma once

#include "verglas/op.h"

namespace verglas {

/// A sequence of at most this many tokens is a decode. Token by token it is faster than as a chunk.
constexpr int64_t kMostDecodeTokens = 8;
/// The checkpoints of a recurrence lie at multiples of this many tokens.
constexpr int64_t kCheckpointMultiple = 64;

/// Where an op keeps the states of the drafts that `num_accepted_tokens` selects from.
enum class Drafts : uint8_t {
  /// Token t of sequence n has the slot `state_indices[n,t]`.
  slot_each,
  /// A sequence has one wide slot.
  in_one_slot,
};

template <class T>
struct Serving {
  const T &cu_seqlens, &state_pool, &state_indices, &has_initial_state, &num_accepted_tokens;
  const T &checkpoint_offsets, &checkpoint_indices, &draft_states, &draft_indices, &draft_parents;
  std::optional<int64_t> null_slot;

  bool has_drafts() const { return num_accepted_tokens || draft_states; }
  /// D, or 1 without drafts. Not for `Drafts::in_one_slot`.
  int64_t drafts_each() const {
    return draft_states ? draft_states.shape[1] : state_indices.rank() == 2 ? state_indices.shape[1] : 1;
  }
};

/// The serving operands among an op's inputs.
template <class O, class Inputs>
Serving<decltype(Inputs::state_pool)> serving_of(const O& op, const Inputs& in) {
  return {in.cu_seqlens,          in.state_pool,         in.state_indices,      in.has_initial_state,
          in.num_accepted_tokens, in.checkpoint_offsets, in.checkpoint_indices, in.draft_states,
          in.draft_indices,       in.draft_parents,      op.null_slot};
}

/// Gives `to` the serving operands that a mixer's convolution and its recurrence share.
template <class Inputs, class Others>
void share_serving(const Inputs& from, Others& to) {
  const auto shared = [](auto& x) {
    return std::tie(x.has_initial_state, x.num_accepted_tokens, x.checkpoint_offsets, x.checkpoint_indices,
                    x.draft_indices, x.draft_parents);
  };
  shared(to) = shared(from);
}

/// Of a call whose activations are [B,`tokens`,...].
struct SequenceSizes {
  int64_t sequences, tokens;
};

/// Whether packed sequences are likely enough to be decodes or drafts that a GPU takes them all token by token, and
/// spares the launches that a prompt needs. At worst one sequence has all the tokens.
constexpr bool has_only_decodes(int64_t tokens, int64_t sequences, int64_t drafts_each) {
  // A GPU takes the first number of tokens in about the time of those launches. The second bounds the worst case.
  constexpr int64_t kFewTokens = 32, kMostTokens = 256;
  return tokens <=
         std::clamp(sequences * drafts_each, std::min(kFewTokens, sequences * kMostDecodeTokens), kMostTokens);
}

/// Whether all the packed sequences of a recurrence's forward call go token by token, whatever their lengths.
template <class O, class Inputs>
bool takes_all_as_decodes(const O& op, const Inputs& in, SequenceSizes sizes) {
  const bool may_checkpoint = (in.checkpoints || in.checkpoint_offsets) && sizes.tokens >= kCheckpointMultiple;
  return !op.batch_invariant && !may_checkpoint &&
         has_only_decodes(sizes.tokens, sizes.sequences, serving_of(op, in).drafts_each());
}

/// For `infer`, once the pool's rank is checked. A pool takes the place of the initial and the final state.
void check_serving(const Serving<Operand>& serving, SequenceSizes sizes, Drafts drafts, const Operand& initial_state,
                   bool output_final_state);

/// For `infer`, once the rank of `checkpoints` is checked. `x` is an activation, [B,T,...].
void check_checkpoints(std::optional<int64_t> every, const Operand& checkpoints, const Serving<Operand>& serving,
                       const Operand& x);

/// What an op allows of its indices.
struct IndexLimits {
  /// `most_drafts` bounds the length of a sequence that has a count of accepted tokens.
  int64_t most_accepted, most_drafts = most_accepted, checkpoint_multiple = kCheckpointMultiple;
};

/// For `check_indices`: enforces the rules of index_rules.h and serving_rules.h.
void check_serving_indices(const Serving<TensorView>& serving, SequenceSizes sizes, IndexLimits limits,
                           const HostReader& read);

}  // namespace verglas
