#include "ops/serving.h"

#include "ops/check.h"

namespace verglas {

void check_serving(const Serving<Operand>& serving, int64_t sequences, Drafts drafts, const Operand& initial_state,
                   bool output_final_state) {
  const auto& [pool, indices, has_initial_state, accepted, null_slot] = serving;
  if (!pool) {
    for (const Operand* x : {&indices, &has_initial_state, &accepted}) require_absent(*x, "without state_pool");
    require(!null_slot, "null_slot must not be given without state_pool");
    return;
  }
  require_absent(initial_state, "with state_pool, which holds the initial states");
  require(!output_final_state, "output_final_state must be false with state_pool, which receives the final states");

  if (accepted && drafts == Drafts::slot_each) {
    require_axes(indices, "[N,D]");
    require_shape(indices, "[N,D]", {sequences, std::max<int64_t>(indices.shape[1], 1)});
  } else if (indices) {
    require_shape(indices, "[N]", {sequences});
  } else {
    require(pool.shape[0] >= sequences, "state_pool has ", pool.shape[0],
            " slots, but without state_indices it needs one for each of the ", sequences, " sequences");
  }
  if (has_initial_state) require_shape(has_initial_state, "[N]", {sequences});
  if (accepted) require_shape(accepted, "[N]", {sequences});
  require_index(indices);
  require_dtype(has_initial_state, {DType::boolean});
  require_index(accepted);
}

void check_checkpoints(std::optional<int64_t> every, const Operand& checkpoints, const Operand& num_accepted_tokens,
                       const Operand& x) {
  if (!every) return require_absent(checkpoints, "without checkpoint_every_n_tokens");
  require(*every > 0 && *every % 64 == 0 && *every <= INT32_MAX, "checkpoint_every_n_tokens is ", *every,
          ", but it must be a positive multiple of 64 below 2^31");
  require_present(checkpoints);
  require_absent(num_accepted_tokens, "with checkpoints");
  const int64_t needed = x.shape[0] * (x.shape[1] / *every);
  require(checkpoints.shape[0] >= needed, "checkpoints has ", checkpoints.shape[0], " states, but it needs ", needed);
}

}  // namespace verglas
