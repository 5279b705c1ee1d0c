// The rules on the values of index operands, as plain data that the host and GPU kernels both evaluate.
//
// An op states its rules once, in `check_indices`. On the host that enforces them. For a GPU, `rules_of` runs the same
// function with a reader that only records them.
#pragma once

#include "ops/index_values.h"
#include "verglas/op.h"

namespace verglas::rules {

enum class Broken : uint8_t {
  nothing,
  range,
  most,
  order,
  multiple,
  distinct_slots,
  taken,
  alignment,
  draft_count,
  draft_checkpoint,
  parent,
};

/// A value that breaks a rule.
struct Fault {
  Broken rule = Broken::nothing;
  std::string_view operand{};
  int64_t position = 0, value = 0;
  /// By rule: the largest value, the offset before, the multiple, the sequence that has the slot already, the
  /// alignment, or the token whose parent it is.
  int64_t bound = 0;

  constexpr explicit operator bool() const { return rule != Broken::nothing; }
};

std::string describe(const Fault& fault);

/// Offsets lie in [0, `end`] and never fall.
struct Offsets {
  IndexValues values{};
  int64_t end = 0;

  constexpr int64_t count() const { return values.rows; }
  /// Of sequence n. Without offsets, each sequence has `end` tokens.
  constexpr int64_t length(int64_t n) const { return count() > 0 ? values.at(n + 1) - values.at(n) : end; }
  constexpr Broken judge(int64_t previous, int64_t offset) const {
    return offset < 0 || offset > end ? Broken::range : offset < previous ? Broken::order : Broken::nothing;
  }
  constexpr Fault check(int64_t i) const {
    const int64_t previous = i > 0 ? values.at(i - 1) : 0, offset = values.at(i);
    const Broken rule = judge(previous, offset);
    return {rule, values.name, i, offset, rule == Broken::range ? end : previous};
  }
};

/// No two sequences share a slot, and each one that is not padding has accepted at most `most_accepted` tokens, and has
/// at most `most_drafts` unless its count is negative.
struct Slots {
  /// Without indices, sequence n has slot n.
  IndexValues indices{}, accepted{};
  int64_t sequences = 0, pool_slots = 0, null_slot = -1, most_accepted = 0, most_drafts = 0;

  constexpr int64_t slot(int64_t n, int64_t column = 0) const { return indices.rows > 0 ? indices.at(n, column) : n; }
  constexpr bool is_live(int64_t slot) const { return 0 <= slot && slot < pool_slots && slot != null_slot; }

  /// Whether one of the first `columns` of sequence n is `slot`.
  constexpr bool has(int64_t n, int64_t columns, int64_t slot) const {
    for (int64_t column = 0; column < columns; ++column) {
      if (indices.at(n, column) == slot) return true;
    }
    return false;
  }

  /// Entries count the indices in row-major order. This searches all earlier rows, so callers first rule out repeats
  /// in a faster way.
  constexpr int64_t entries() const { return indices.rows * indices.columns; }
  constexpr Fault check_entry(int64_t entry) const {
    const int64_t n = entry / indices.columns, own = indices.at(n, entry % indices.columns);
    for (int64_t owner = 0; owner < n && is_live(own); ++owner) {
      if (has(owner, indices.columns, own)) return {Broken::distinct_slots, indices.name, n, own, owner};
    }
    return {};
  }

  constexpr Fault check_accepted(int64_t n, const Offsets& offsets) const {
    const int64_t tokens = accepted.at(n);
    if (tokens < 0 || !is_live(slot(n))) return {};
    if (tokens > most_accepted) return {Broken::most, accepted.name, n, tokens, most_accepted};
    const int64_t length = offsets.length(n);
    return {length > most_drafts ? Broken::draft_count : Broken::nothing, indices.name, n, length, most_drafts};
  }
};

/// A table of addresses has no null one, and each is a multiple of `alignment`, a power of two.
struct Addresses {
  IndexValues values{};
  int64_t alignment = 1;

  constexpr int64_t count() const { return values.rows; }
  constexpr Fault check(int64_t i) const {
    const int64_t address = values.at(i);
    const bool is_good = address != 0 && (address & (alignment - 1)) == 0;
    return {is_good ? Broken::nothing : Broken::alignment, values.name, i, address, alignment};
  }
};

/// The rules of one op, but for those of serving_rules.h. Their checks are numbered in the order in which the host
/// makes them.
struct Rules {
  Offsets offsets{};
  Slots slots{};
  Addresses data{}, scales{};

  constexpr int64_t count() const {
    return offsets.count() + slots.entries() + slots.accepted.rows + data.count() + scales.count();
  }
  constexpr Fault check(int64_t i) const {
    if (i < offsets.count()) return offsets.check(i);
    i -= offsets.count();
    if (i < slots.entries()) return slots.check_entry(i);
    i -= slots.entries();
    if (i < slots.accepted.rows) return slots.check_accepted(i, offsets);
    i -= slots.accepted.rows;
    return i < data.count() ? data.check(i) : scales.check(i - data.count());
  }
};

/// For `check_indices`: `pointers`, if they are at hand, are addresses of tensors that are aligned as `like` is.
void require_addresses(std::string_view name, const TensorView& pointers, const TensorView& like,
                       const HostReader& read);

}  // namespace verglas::rules
