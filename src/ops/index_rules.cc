// Also defines the other functions that ops call in `check_indices`: `require_offsets` and `check_serving_indices`.
#include "ops/index_rules.h"

#include <unordered_set>

#include "ops/check.h"
#include "ops/serving_rules.h"

namespace verglas {
namespace rules {
namespace {

// A `HostReader` that has no contents at hand, and tells the checks where to leave their rules.
struct Recorder {
  AllRules* rules;

  TensorView operator()(const TensorView& /*view*/) const { return {}; }
};

// Null unless `read` is a recorder.
AllRules* recorded_by(const HostReader& read) {
  const auto* recorder = read.target<Recorder>();
  return recorder != nullptr ? recorder->rules : nullptr;
}

void raise_if(const Fault& fault) {
  if (fault) throw InvalidArgument(describe(fault));
}

template <class Rule>
void enforce(const Rule& rule) {
  for (int64_t i = 0; i < rule.count(); ++i) raise_if(rule.check(i));
}

void enforce(const Slots& slots, const Offsets& offsets) {
  std::unordered_set<int64_t> taken;
  const int64_t columns = slots.indices.columns;
  for (int64_t entry = 0; entry < slots.entries(); ++entry) {
    const int64_t n = entry / columns, column = entry % columns, slot = slots.slot(n, column);
    const bool is_new_to_row = slots.is_live(slot) && !slots.has(n, column, slot);
    if (is_new_to_row && !taken.insert(slot).second) raise_if(slots.check_entry(entry));
  }
  for (int64_t n = 0; n < slots.accepted.rows; ++n) raise_if(slots.check_accepted(n, offsets));
}

}  // namespace

std::string describe(const Fault& fault) {
  const auto& [rule, operand, position, value, bound] = fault;
  if (rule == Broken::distinct_slots) {
    return concat(operand, " gives slot ", value, " to sequences ", bound, " and ", position,
                  ", but only padding (a negative slot, or null_slot) may repeat");
  }
  if (rule == Broken::draft_count)
    return concat("sequence ", position, " has ", value, " drafts, but there is room for the states of ", bound);
  if (rule == Broken::parent)
    return concat(operand, "[", position, ", ", bound, "] is ", value, ", but it must be -1 or an earlier token");
  const std::string found = concat(operand, "[", position, "] is ", value, ", but ");
  if (rule == Broken::range) return concat(found, "it must be from 0 to ", bound);
  if (rule == Broken::most) return concat(found, "it must be at most ", bound);
  if (rule == Broken::order) return concat(found, "offsets must not fall, and the one before is ", bound);
  if (rule == Broken::multiple) return concat(found, "it must be a multiple of ", bound);
  if (rule == Broken::taken) return concat(found, "sequence ", bound, " uses that already");
  if (rule == Broken::draft_checkpoint) return concat(found, "a sequence of drafts has no checkpoint");
  return concat(found, "it must be an address that is aligned to ", bound, " bytes");
}

AllRules rules_of(const Op& op, const std::function<TensorView(int)>& input) {
  AllRules rules;
  op.check_indices(input, Recorder{&rules});
  return rules;
}

void require_addresses(std::string_view name, const TensorView& pointers, const TensorView& like,
                       const HostReader& read) {
  if (!pointers || like.elements() == 0) return;
  if (Rules* rules = recorded_by(read)) {
    (rules->data.count() == 0 ? rules->data : rules->scales) = {{name, pointers}, like.alignment};
  } else {
    enforce(Addresses{{name, read(pointers)}, like.alignment});
  }
}

}  // namespace rules

void require_offsets(std::string_view name, const TensorView& offsets, int64_t end, const HostReader& read) {
  if (rules::Rules* recorded = rules::recorded_by(read)) {
    recorded->offsets = {{name, offsets}, end};
  } else {
    rules::enforce(rules::Offsets{{name, read(offsets)}, end});
  }
}

void check_serving_indices(const Serving<TensorView>& serving, SequenceSizes sizes, IndexLimits limits,
                           const HostReader& read) {
  rules::AllRules own, *recorded = rules::recorded_by(read), &all = recorded != nullptr ? *recorded : own;
  bool are_all_at_hand = true;
  const auto values = [&](std::string_view name, const TensorView& given) {
    const TensorView contents = recorded != nullptr ? given : read(given);
    are_all_at_hand &= contents || !given;
    return IndexValues(name, contents);
  };
  all.offsets = {values("cu_seqlens", serving.cu_seqlens), sizes.tokens};
  if (serving.state_pool) {
    all.slots = {.indices = values("state_indices", serving.state_indices),
                 .accepted = values("num_accepted_tokens", serving.num_accepted_tokens),
                 .sequences = sizes.sequences,
                 .pool_slots = serving.state_pool.shape[0],
                 .null_slot = serving.null_slot.value_or(-1),
                 .most_accepted = limits.most_accepted,
                 .most_drafts = limits.most_drafts};
    all.checkpoints = SlotCheckpoints(serving), all.tree = DraftTree(serving);
    all.checkpoint_multiple = limits.checkpoint_multiple;
    all.checkpoints.offsets = values(all.checkpoints.offsets.name, serving.checkpoint_offsets);
    all.checkpoints.indices = values(all.checkpoints.indices.name, serving.checkpoint_indices);
    all.tree.indices = values(all.tree.indices.name, serving.draft_indices);
    all.tree.parents = values(all.tree.parents.name, serving.draft_parents);
  }
  if (recorded != nullptr) return;
  rules::enforce(all.offsets);
  // Lengths that are not at hand pass for 0.
  if (all.offsets.count() == 0 && serving.cu_seqlens) all.offsets.end = 0;
  if (all.slots.indices.rows > 0 || !serving.state_indices) rules::enforce(all.slots, all.offsets);
  for (int64_t n = 0; are_all_at_hand && n < all.sequence_checks(); ++n) rules::raise_if(all.check_sequence(n));
}

}  // namespace verglas
