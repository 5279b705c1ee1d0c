// The rules on checkpoints in slots and on `draft_states`. They are apart from `Rules`, which short decode kernels take
// as an argument and evaluate themselves.
#pragma once

#include "ops/draft_tree.h"
#include "ops/index_rules.h"
#include "ops/slot_checkpoints.h"

namespace verglas::rules {

struct AllRules : Rules {
  SlotCheckpoints checkpoints{};
  int64_t checkpoint_multiple = 1;
  DraftTree tree{};

  /// After the checks of `Rules` comes one for each sequence.
  constexpr int64_t sequence_checks() const { return checkpoints || tree ? slots.sequences : 0; }
  constexpr int64_t count() const { return Rules::count() + sequence_checks(); }
  constexpr Fault check(int64_t i) const {
    return i < Rules::count() ? Rules::check(i) : check_sequence(i - Rules::count());
  }

  constexpr Fault check_sequence(int64_t n) const {
    if (is_padding(n)) return {};
    const Fault fault = tree ? check_drafts(n) : Fault{};
    return fault || checkpoints.offset(n) == 0 ? fault : check_checkpoint(n);
  }

  constexpr bool is_padding(int64_t n) const {
    const int64_t accepted = slots.accepted.rows > 0 ? slots.accepted.at(n) : 1;
    return !slots.is_live(slots.slot(n, std::clamp<int64_t>(accepted, 1, slots.indices.columns) - 1));
  }

 private:
  constexpr Fault check_drafts(int64_t n) const {
    const int64_t row = tree.indices.rows > 0 ? tree.indices.at(n) : n;
    if (row < 0) return {};
    if (row >= tree.rows) return {Broken::most, tree.indices.name, n, row, tree.rows - 1};
    for (int64_t other = 0; other < n && tree.indices.rows > 0; ++other) {
      if (tree.indices.at(other) == row && !is_padding(other)) return {Broken::taken, tree.indices.name, n, row, other};
    }
    if (offsets.length(n) > tree.length) return {Broken::draft_count, {}, n, offsets.length(n), tree.length};
    for (int64_t t = 0; t < offsets.length(n) && tree.parents.rows > 0; ++t) {
      const int64_t parent = tree.parents.at(n, t);
      if (parent != tree.parent(n, t)) return {Broken::parent, tree.parents.name, n, parent, t};
    }
    return {};
  }

  constexpr Fault check_checkpoint(int64_t n) const {
    const int64_t offset = checkpoints.offset(n), slot = checkpoints.slot(n);
    const bool has_drafts = tree.row(n) >= 0 || (slots.accepted.rows > 0 && slots.accepted.at(n) >= 0);
    const auto bad_offset = [&](Broken rule, int64_t bound) {
      return Fault{rule, checkpoints.offsets.name, n, offset, bound};
    };
    if (has_drafts) return bad_offset(Broken::draft_checkpoint, 0);
    if (offset < 0 || offset > offsets.length(n)) return bad_offset(Broken::range, offsets.length(n));
    if (offset % checkpoint_multiple != 0) return bad_offset(Broken::multiple, checkpoint_multiple);
    for (int64_t other = 0; other < slots.sequences; ++other) {
      const bool is_own = slots.indices.rows > 0 ? slots.has(other, slots.indices.columns, slot) : other == slot;
      const bool is_checkpoint = other < n && checkpoints.slot(other) == slot && checkpoints.offset(other) != 0;
      if (is_own || (is_checkpoint && !is_padding(other)))
        return {Broken::taken, checkpoints.indices.name, n, slot, other};
    }
    return {};
  }
};

/// `input(i)` gives input number i, whose contents are not read.
AllRules rules_of(const Op& op, const std::function<TensorView(int)>& input);

}  // namespace verglas::rules
