// The rules on the values of index operands, as plain data that the host and GPU kernels both evaluate.
//
// An op states its rules once, in `check_indices`. On the host that enforces them. For a GPU, `rules_of` runs the same
// function with a reader that only records them.
#pragma once

#include "verglas/op.h"

namespace verglas::rules {

/// An int32 or int64 operand of one or two axes. One that is absent has no rows.
struct Values {
  const void* data = nullptr;
  int64_t rows = 0, columns = 1;
  int64_t strides[2] = {};
  bool is_int64 = false;
  std::string_view name{};

  Values() = default;
  Values(std::string_view operand, const TensorView& view);

  constexpr int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * strides[0] + column * strides[1];
    return is_int64 ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }
};

enum class Broken : uint8_t { nothing, range, order, distinct_slots, alignment };

/// A value that breaks a rule.
struct Fault {
  Broken rule = Broken::nothing;
  std::string_view operand{};
  int64_t position = 0, value = 0;
  /// By rule: the largest value, the offset before, the sequence that has the slot already, or the alignment.
  int64_t bound = 0;

  constexpr explicit operator bool() const { return rule != Broken::nothing; }
};

std::string describe(const Fault& fault);

/// Offsets lie in [0, `end`] and never fall.
struct Offsets {
  Values values{};
  int64_t end = 0;

  constexpr int64_t count() const { return values.rows; }
  constexpr Broken judge(int64_t previous, int64_t offset) const {
    return offset < 0 || offset > end ? Broken::range : offset < previous ? Broken::order : Broken::nothing;
  }
  constexpr Fault check(int64_t i) const {
    const int64_t previous = i > 0 ? values.at(i - 1) : 0, offset = values.at(i);
    const Broken rule = judge(previous, offset);
    return {rule, values.name, i, offset, rule == Broken::range ? end : previous};
  }
};

/// No two sequences share a slot, and each one that is not padding has accepted from 0 to `most_accepted` tokens.
struct Slots {
  /// Without indices, sequence n has slot n.
  Values indices{}, accepted{};
  int64_t sequences = 0, pool_slots = 0, null_slot = -1, most_accepted = 0;

  constexpr int64_t slot(int64_t n, int64_t column = 0) const { return indices.rows > 0 ? indices.at(n, column) : n; }
  constexpr bool is_live(int64_t slot) const { return 0 <= slot && slot < pool_slots && slot != null_slot; }
  constexpr bool may_accept(int64_t tokens, int64_t first_slot) const {
    return (0 <= tokens && tokens <= most_accepted) || !is_live(first_slot);
  }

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

  constexpr Fault check_accepted(int64_t n) const {
    const int64_t tokens = accepted.at(n);
    return {may_accept(tokens, slot(n)) ? Broken::nothing : Broken::range, accepted.name, n, tokens, most_accepted};
  }
};

/// A table of addresses has no null one, and each is a multiple of `alignment`, a power of two.
struct Addresses {
  Values values{};
  int64_t alignment = 1;

  constexpr int64_t count() const { return values.rows; }
  constexpr Fault check(int64_t i) const {
    const int64_t address = values.at(i);
    const bool is_good = address != 0 && (address & (alignment - 1)) == 0;
    return {is_good ? Broken::nothing : Broken::alignment, values.name, i, address, alignment};
  }
};

/// All the rules of one op. Their checks are numbered in the order in which the host makes them.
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
    if (i < slots.accepted.rows) return slots.check_accepted(i);
    i -= slots.accepted.rows;
    return i < data.count() ? data.check(i) : scales.check(i - data.count());
  }
};

/// `input(i)` gives input number i, whose contents are not read.
Rules rules_of(const Op& op, const std::function<TensorView(int)>& input);

/// For `check_indices`: `pointers`, if they are at hand, are addresses of tensors that are aligned as `like` is.
void require_addresses(std::string_view name, const TensorView& pointers, const TensorView& like,
                       const HostReader& read);

}  // namespace verglas::rules
