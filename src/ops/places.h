// Where a recurrent op reads and writes the states of one sequence, for engines that run on the host.
#pragma once

#include "host/slots.h"
#include "ops/serving.h"

namespace verglas {

class Places {
 public:
  /// With absent `states`, a read gives zero and a write does nothing.
  struct Place {
    TensorView states{};
    int64_t slot = 0;
  };

  /// For sequence n, of a call whose activations are [B,`tokens`,...].
  template <class O, class Inputs>
  Places(const O& op, const Inputs& in, int64_t tokens, const TensorView& final_state, int64_t n)
      : initial_(in.state_pool ? in.state_pool : in.initial_state),
        final_(in.state_pool ? in.state_pool : final_state),
        checkpoints_(in.checkpoints),
        slots_(serving_of(op, in)),
        n_(n),
        slot_(slots_.slot(n, slots_.accepted(n, slots_.columns()) - 1)),
        every_(op.checkpoint_every_n_tokens.value_or(INT64_MAX)) {
    const auto checkpoints_of = [&](int64_t number) {
      const host::Sequence sequence = host::sequence_at(in.cu_seqlens, number, tokens);
      return (sequence.end - sequence.begin) / every_;
    };
    for (int64_t earlier = 0; checkpoints_of(n) > 0 && earlier < n; ++earlier)
      first_checkpoint_ += checkpoints_of(earlier);
  }

  bool is_padding() const { return slot_ == host::Slots::kPadding; }

  Place initial() const { return slots_.resumes(n_) ? Place{initial_, slot_} : Place{}; }

  /// For the state after the first `tokens` tokens: a draft's slot, a checkpoint or nowhere.
  Place after(int64_t tokens) const {
    if (slots_.speculative()) {
      const int64_t slot = slots_.slot(n_, tokens - 1);
      return slot != host::Slots::kPadding ? Place{final_, slot} : Place{};
    }
    const int64_t number = first_checkpoint_ + tokens / every_ - 1;
    return tokens % every_ == 0 && number < checkpoints_.shape[0] ? Place{checkpoints_, number} : Place{};
  }

  Place final() const { return slots_.speculative() ? Place{} : Place{final_, slot_}; }

 private:
  const TensorView &initial_, &final_, &checkpoints_;
  host::Slots slots_;
  int64_t n_, slot_, every_, first_checkpoint_ = 0;
};

}  // namespace verglas
