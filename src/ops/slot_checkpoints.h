// The checkpoint that each sequence may leave in another slot of its pool. The host and GPU kernels both use this.
#pragma once

#include "ops/index_values.h"
#include "ops/serving.h"

namespace verglas {

struct SlotCheckpoints {
  IndexValues offsets{}, indices{};
  int64_t pool_slots = 0, null_slot = -1;

  SlotCheckpoints() = default;
  explicit SlotCheckpoints(const Serving<TensorView>& serving)
      : offsets("checkpoint_offsets", serving.checkpoint_offsets),
        indices("checkpoint_indices", serving.checkpoint_indices),
        pool_slots(serving.state_pool ? serving.state_pool.shape[0] : 0),
        null_slot(serving.null_slot.value_or(-1)) {}

  constexpr explicit operator bool() const { return offsets.rows > 0; }

  /// The tokens after which sequence n stores its state in `slot(n)`, or 0 if it stores none.
  constexpr int64_t offset(int64_t n) const {
    if (offsets.rows == 0) return 0;
    return 0 <= slot(n) && slot(n) < pool_slots && slot(n) != null_slot ? offsets.at(n) : 0;
  }
  /// The same, but also 0 for an offset that a sequence of `length` tokens does not reach.
  constexpr int64_t offset_within(int64_t n, int64_t length) const {
    const int64_t tokens = offset(n);
    return 0 < tokens && tokens <= length ? tokens : 0;
  }
  constexpr int64_t slot(int64_t n) const { return indices.at(n); }
};

}  // namespace verglas
