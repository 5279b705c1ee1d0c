// The rules on state pools, which every op with a state shares.
//
// An op that serves has the option `null_slot` and the inputs `state_pool`, `state_indices`, `has_initial_state` and
// `num_accepted_tokens`. The op itself checks the pool's dtype and the shape of a slot. Engines look slots up with
// host/slots.h and device/slots.cuh.
#pragma once

#include "verglas/op.h"

namespace verglas {

/// Where an op keeps the states of speculative tokens.
enum class Drafts : uint8_t {
  /// Token t of sequence n has the slot `state_indices[n,t]`.
  slot_each,
  /// A sequence has one wide slot.
  in_one_slot,
};

template <class T>
struct Serving {
  const T &state_pool, &state_indices, &has_initial_state, &num_accepted_tokens;
  std::optional<int64_t> null_slot;
};

/// The serving operands among an op's inputs.
template <class O, class Inputs>
Serving<decltype(Inputs::state_pool)> serving_of(const O& op, const Inputs& in) {
  return {in.state_pool, in.state_indices, in.has_initial_state, in.num_accepted_tokens, op.null_slot};
}

/// For `infer`, once the pool's rank is checked. A pool takes the place of the initial and the final state.
void check_serving(const Serving<Operand>& serving, int64_t sequences, Drafts drafts, const Operand& initial_state,
                   bool output_final_state);

/// For `infer`, once the rank of `checkpoints` is checked. `x` is an activation, [B,T,...].
void check_checkpoints(std::optional<int64_t> every, const Operand& checkpoints, const Operand& num_accepted_tokens,
                       const Operand& x);

/// For `check_indices`: no two sequences share a slot, and each one that is not padding has accepted from 0 to
/// `most_accepted` tokens. Engines count 0 as 1.
void check_slots(const Serving<TensorView>& serving, int64_t sequences, int64_t most_accepted, const HostReader& read);

}  // namespace verglas
