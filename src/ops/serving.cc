#include "ops/serving.h"

#include <unordered_map>

#include "host/slots.h"
#include "ops/check.h"

namespace verglas {
namespace {

void require_distinct(const host::Slots& slots, int64_t sequences) {
  std::unordered_map<int64_t, int64_t> owners;
  for (int64_t n = 0; n < sequences; ++n) {
    for (int64_t column = 0; column < slots.columns(); ++column) {
      const int64_t slot = slots.slot(n, column);
      if (slot == host::Slots::kPadding) continue;
      const int64_t owner = owners.try_emplace(slot, n).first->second;
      require(owner == n, "state_indices gives slot ", slot, " to sequences ", owner, " and ", n,
              ", but only padding (a negative slot, or null_slot) may repeat");
    }
  }
}

}  // namespace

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

void check_slots(const Serving<TensorView>& serving, int64_t sequences, int64_t most_accepted, const HostReader& read) {
  if (!serving.state_pool) return;
  const TensorView indices = read(serving.state_indices);
  if (serving.state_indices && !indices) return;
  const TensorView accepted = read(serving.num_accepted_tokens);
  const TensorView absent;
  const host::Slots slots(Serving<TensorView>{serving.state_pool, indices, absent, absent, serving.null_slot});
  if (indices) require_distinct(slots, sequences);
  for (int64_t n = 0; accepted && n < sequences; ++n) {
    const int64_t count = host::index_at(accepted, n);
    require((1 <= count && count <= most_accepted) || slots.slot(n) == host::Slots::kPadding, "num_accepted_tokens[", n,
            "] is ", count, ", but it must be from 1 to ", most_accepted);
  }
}

}  // namespace verglas
