// Also defines the other functions that ops call in `check_indices`: `require_offsets` and `check_slots`.
#include "ops/index_rules.h"

#include <unordered_set>

#include "ops/check.h"
#include "ops/serving.h"

namespace verglas {
namespace rules {
namespace {

// A `HostReader` that has no contents at hand, and tells the checks where to leave their rules.
struct Recorder {
  Rules* rules;

  TensorView operator()(const TensorView& /*view*/) const { return {}; }
};

// Null unless `read` is a recorder.
Rules* recorded_by(const HostReader& read) {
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

void enforce(const Slots& slots) {
  std::unordered_set<int64_t> taken;
  const int64_t columns = slots.indices.columns;
  for (int64_t entry = 0; entry < slots.entries(); ++entry) {
    const int64_t n = entry / columns, column = entry % columns, slot = slots.slot(n, column);
    const bool is_new_to_row = slots.is_live(slot) && !slots.has(n, column, slot);
    if (is_new_to_row && !taken.insert(slot).second) raise_if(slots.check_entry(entry));
  }
  for (int64_t n = 0; n < slots.accepted.rows; ++n) raise_if(slots.check_accepted(n));
}

}  // namespace

Values::Values(std::string_view operand, const TensorView& view)
    : data(view.data), is_int64(view.dtype == DType::int64), name(operand) {
  if (view) rows = view.shape[0], strides[0] = view.strides[0];
  if (view.rank() == 2) columns = view.shape[1], strides[1] = view.strides[1];
}

std::string describe(const Fault& fault) {
  const auto& [rule, operand, position, value, bound] = fault;
  if (rule == Broken::distinct_slots) {
    return concat(operand, " gives slot ", value, " to sequences ", bound, " and ", position,
                  ", but only padding (a negative slot, or null_slot) may repeat");
  }
  const std::string found = concat(operand, "[", position, "] is ", value, ", but ");
  if (rule == Broken::range) return concat(found, "it must be from 0 to ", bound);
  if (rule == Broken::order) return concat(found, "offsets must not fall, and the one before is ", bound);
  return concat(found, "it must be an address that is aligned to ", bound, " bytes");
}

Rules rules_of(const Op& op, const std::function<TensorView(int)>& input) {
  Rules rules;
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

void check_slots(const Serving<TensorView>& serving, int64_t sequences, int64_t most_accepted, const HostReader& read) {
  if (!serving.state_pool) return;
  const auto rule_on = [&](const TensorView& indices, const TensorView& accepted) {
    return rules::Slots{.indices = {"state_indices", indices},
                        .accepted = {"num_accepted_tokens", accepted},
                        .sequences = sequences,
                        .pool_slots = serving.state_pool.shape[0],
                        .null_slot = serving.null_slot.value_or(-1),
                        .most_accepted = most_accepted};
  };
  if (rules::Rules* recorded = rules::recorded_by(read)) {
    recorded->slots = rule_on(serving.state_indices, serving.num_accepted_tokens);
  } else if (const TensorView indices = read(serving.state_indices); indices || !serving.state_indices) {
    rules::enforce(rule_on(indices, read(serving.num_accepted_tokens)));
  }
}

}  // namespace verglas
