// Finds a sequence's state in a pool. device/slots.cuh gives the same answers on a GPU.
#pragma once

#include "host/elements.h"

namespace verglas::host {

/// Without a pool, the state of sequence n is row n of the initial and final states, and so its slot is n.
class Slots {
 public:
  /// The slot of a sequence that has zero output and touches no state.
  static constexpr int64_t kPadding = -1;

  /// `serving` comes from `serving_of(op, inputs)`.
  template <class Serving>
  explicit Slots(const Serving& serving)
      : indices_(serving.state_indices),
        has_initial_state_(serving.has_initial_state),
        accepted_(serving.num_accepted_tokens),
        count_(serving.state_pool ? serving.state_pool.shape[0] : INT64_MAX),
        null_slot_(serving.null_slot.value_or(kPadding)) {}

  /// D if `state_indices` is [N,D], or 1.
  int64_t columns() const { return indices_.rank() == 2 ? indices_.shape[1] : 1; }

  int64_t slot(int64_t n, int64_t column = 0) const {
    if (column >= columns()) return kPadding;
    const int64_t slot = indices_ ? index_at(indices_, n, column) : n;
    return slot < 0 || slot >= count_ || slot == null_slot_ ? kPadding : slot;
  }

  /// False if the sequence starts from zero, whatever its slot holds.
  bool resumes(int64_t n) const { return !has_initial_state_ || at(has_initial_state_, n) != 0; }

  bool speculative() const { return static_cast<bool>(accepted_); }
  /// False for a sequence without drafts, even in a speculative call.
  bool has_drafts(int64_t n) const { return accepted_ && index_at(accepted_, n) >= 0; }
  /// From 1 to `most`; 1 without drafts.
  int64_t accepted(int64_t n, int64_t most) const {
    return accepted_ ? std::clamp<int64_t>(index_at(accepted_, n), 1, most) : 1;
  }

 private:
  TensorView indices_, has_initial_state_, accepted_;
  int64_t count_, null_slot_;
};

}  // namespace verglas::host
