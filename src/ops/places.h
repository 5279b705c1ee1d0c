// Where a recurrent op reads and writes the states of one sequence, for engines that run on the host.
#pragma once

#include "host/slots.h"
#include "ops/draft_tree.h"
#include "ops/slot_checkpoints.h"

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
        slot_checkpoints_(serving_of(op, in)),
        tree_(serving_of(op, in)),
        drafts_(tree_.row(n) >= 0 ? draft_row(in.draft_states, tree_.row(n)) : TensorView{}),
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
  /// If so, the state after each token is needed.
  bool has_drafts() const { return drafts_ || slots_.has_drafts(n_); }

  /// Where the state before a token comes from, unless it is the state after the token before. Token 0 always has a
  /// place.
  std::optional<Place> before(int64_t token) const {
    const int64_t parent = drafts_ ? tree_.parent(n_, token) : token - 1;
    if (parent < 0) return slots_.resumes(n_) ? Place{initial_, slot_} : Place{};
    return parent < token - 1 ? std::optional(Place{drafts_, parent}) : std::nullopt;
  }

  /// For the state after the first `tokens` tokens: a draft's, a checkpoint or nowhere.
  Place after(int64_t tokens) const {
    if (drafts_) return tokens <= tree_.length ? Place{drafts_, tokens - 1} : Place{};
    if (has_drafts()) {
      const int64_t slot = slots_.slot(n_, tokens - 1);
      return slot != host::Slots::kPadding ? Place{final_, slot} : Place{};
    }
    if (tokens == slot_checkpoints_.offset(n_)) return {final_, slot_checkpoints_.slot(n_)};
    const int64_t number = first_checkpoint_ + tokens / every_ - 1;
    return tokens % every_ == 0 && number < checkpoints_.shape[0] ? Place{checkpoints_, number} : Place{};
  }

  Place final() const { return has_drafts() ? Place{} : Place{final_, slot_}; }

 private:
  const TensorView &initial_, &final_, &checkpoints_;
  host::Slots slots_;
  SlotCheckpoints slot_checkpoints_;
  DraftTree tree_;
  /// The sequence's row of `draft_states`, if it has one.
  TensorView drafts_;
  int64_t n_, slot_, every_, first_checkpoint_ = 0;
};

}  // namespace verglas
