#include "ops/serving.h"

#include "ops/check.h"

namespace verglas {

namespace {

void check_slot_checkpoints(const Serving<Operand>& serving, int64_t sequences) {
  if (!serving.checkpoint_offsets) return require_absent(serving.checkpoint_indices, "without checkpoint_offsets");
  for (const Operand* x : {&serving.checkpoint_offsets, &serving.checkpoint_indices}) {
    require_shape(*x, "[N]", {sequences});
    require_index(*x);
  }
  if (!serving.cu_seqlens && serving.has_drafts())
    require_absent(serving.checkpoint_offsets, "with drafts, unless the sequences are packed with cu_seqlens");
}

void check_draft_states(const Operand& draft_states, const Operand& pool) {
  Dims shape{draft_states.shape[0], std::max<int64_t>(draft_states.shape[1], 1)};
  for (int axis = 1; axis < pool.rank(); ++axis) shape.push_back(pool.shape[axis]);
  require(draft_states.shape == shape, draft_states.name, " has shape ", draft_states.shape,
          ", but it must be [R,D,...], with D at least 1 and states like those of ", pool.name, ", ", pool.shape);
  require_same_dtype(draft_states, pool);
}

void check_draft_tree(const Serving<Operand>& serving, SequenceSizes sizes) {
  const Operand &states = serving.draft_states, &indices = serving.draft_indices, &parents = serving.draft_parents;
  for (const Operand* x : {&indices, &parents}) states ? require_index(*x) : require_absent(*x, "without draft_states");
  if (!states) return;
  require_absent(serving.num_accepted_tokens, "with draft_states");
  check_draft_states(states, serving.state_pool);
  if (parents) require_shape(parents, "[N,D]", {sizes.sequences, states.shape[1]});
  if (indices) return require_shape(indices, "[N]", {sizes.sequences});
  require(states.shape[0] >= sizes.sequences, "draft_states has ", states.shape[0],
          " rows, but without draft_indices it needs one for each of the ", sizes.sequences, " sequences");
  require(serving.cu_seqlens || sizes.tokens <= states.shape[1], "each sequence has ", sizes.tokens,
          " drafts, but draft_states has room for ", states.shape[1]);
}

}  // namespace

void check_serving(const Serving<Operand>& serving, SequenceSizes sizes, Drafts drafts, const Operand& initial_state,
                   bool output_final_state) {
  const Operand &pool = serving.state_pool, &indices = serving.state_indices, &accepted = serving.num_accepted_tokens,
                &has_initial_state = serving.has_initial_state;
  const int64_t sequences = sizes.sequences;
  if (!pool) {
    for (const Operand* x :
         {&indices, &has_initial_state, &accepted, &serving.checkpoint_offsets, &serving.checkpoint_indices,
          &serving.draft_states, &serving.draft_indices, &serving.draft_parents})
      require_absent(*x, "without state_pool");
    require(!serving.null_slot, "null_slot must not be given without state_pool");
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
  check_draft_tree(serving, sizes);
  check_slot_checkpoints(serving, sequences);
}

void check_checkpoints(std::optional<int64_t> every, const Operand& checkpoints, const Serving<Operand>& serving,
                       const Operand& x) {
  if (!every) return require_absent(checkpoints, "without checkpoint_every_n_tokens");
  require(*every > 0 && *every % kCheckpointMultiple == 0 && *every <= INT32_MAX, "checkpoint_every_n_tokens is ",
          *every, ", but it must be a positive multiple of 64 below 2^31");
  require_present(checkpoints);
  for (const Operand* other : {&serving.num_accepted_tokens, &serving.draft_states, &serving.checkpoint_offsets})
    require_absent(*other, "with checkpoints");
  const int64_t needed = x.shape[0] * (x.shape[1] / *every);
  require(checkpoints.shape[0] >= needed, "checkpoints has ", checkpoints.shape[0], " states, but it needs ", needed);
}

}  // namespace verglas
