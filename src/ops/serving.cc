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

}  // namespace verglas
