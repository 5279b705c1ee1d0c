// Every variant as one sequence of steps, each of which may decay, then update, then read the state.
#pragma once

#include "ops/delta_rule/sizes.h"

namespace verglas::delta {

/// A part that a step leaves out behaves as zeros would: g = 0, k = v = 0 or q = 0.
struct Step {
  int64_t token = 0;
  bool decays = false;
  /// The row of k, v and beta, or -1.
  int64_t update = -1;
  /// The head of q that reads and the head of o that it writes, or -1.
  int64_t q_head = -1, out_head = -1;
};

/// A token is one step, but for GDP's further updates and for the further heads of q that share a state.
class Steps {
 public:
  Steps() = default;
  Steps(const DeltaRule& op, const Sizes& sizes)
      : updates_(static_cast<int>(op.num_householder)),
        readers_(static_cast<int>(sizes.out_heads() / sizes.v_heads)),
        q_group_(static_cast<int>(sizes.out_heads() / sizes.q_heads)),
        k_group_(static_cast<int>(sizes.v_heads / sizes.k_heads)) {}

  constexpr int64_t per_token() const { return updates_ + readers_ - 1; }
  /// How many value heads use each head of k, and of q.
  constexpr int k_group() const { return k_group_; }
  constexpr int q_group() const { return q_group_; }

  /// Step `index` of a value head, counted from token 0.
  constexpr Step at(int64_t index, int head) const {
    const int64_t token = per_token() == 1 ? index : index / per_token();
    const auto part = static_cast<int>(index - token * per_token());
    Step step{.token = token, .decays = part == 0};
    if (part < updates_) step.update = token * updates_ + part;
    if (const int reader = part - (updates_ - 1); reader >= 0) {
      const int out_head = head * readers_ + reader;
      step.out_head = out_head;
      step.q_head = out_head / q_group_;
    }
    return step;
  }

 private:
  int updates_ = 1, readers_ = 1, q_group_ = 1, k_group_ = 1;
};

}  // namespace verglas::delta
