// Where the forward op reads and writes the states of one sequence, for engines that run on the host.
#pragma once

#include "host/slots.h"
#include "ops/serving.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::delta {

class Places {
 public:
  /// With absent `states`, a read gives zero and a write does nothing.
  struct Place {
    TensorView states{};
    int64_t slot = 0;
  };

  Places(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in, const TensorView& final_state, int64_t n)
      : in_(in),
        final_state_(final_state),
        slots_(serving_of(op, in)),
        n_(n),
        slot_(slots_.slot(n, slots_.accepted(n, slots_.columns()) - 1)),
        every_(op.checkpoint_every_n_tokens.value_or(INT64_MAX)) {
    for (int64_t earlier = 0; checkpoints_of(n) > 0 && earlier < n; ++earlier)
      first_checkpoint_ += checkpoints_of(earlier);
  }

  bool is_padding() const { return slot_ == host::Slots::kPadding; }

  Place initial() const {
    return slots_.resumes(n_) ? Place{in_.state_pool ? in_.state_pool : in_.initial_state, slot_} : Place{};
  }

  /// For the state after the first `tokens` tokens: a draft's slot, a checkpoint or nowhere.
  Place after(int64_t tokens) const {
    if (slots_.speculative()) {
      const int64_t slot = slots_.slot(n_, tokens - 1);
      return slot != host::Slots::kPadding ? Place{in_.state_pool, slot} : Place{};
    }
    const int64_t number = first_checkpoint_ + tokens / every_ - 1;
    return tokens % every_ == 0 && number < in_.checkpoints.shape[0] ? Place{in_.checkpoints, number} : Place{};
  }

  Place final() const {
    return slots_.speculative() ? Place{} : Place{in_.state_pool ? in_.state_pool : final_state_, slot_};
  }

 private:
  int64_t checkpoints_of(int64_t n) const {
    const host::Sequence sequence = host::sequence_at(in_.cu_seqlens, n, in_.q.shape[1]);
    return (sequence.end - sequence.begin) / every_;
  }

  const DeltaRule::Inputs<TensorView>& in_;
  const TensorView& final_state_;
  host::Slots slots_;
  int64_t n_, slot_, every_, first_checkpoint_ = 0;
};

}  // namespace verglas::delta
