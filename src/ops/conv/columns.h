// Which column of a state holds which input. Host and GPU code both use this.
#pragma once

#include <algorithm>

#include "ops/conv/sizes.h"

namespace verglas::conv {

/// Positions count from a sequence's first token in this call, so its history is at -1, -2 and so on.
///
/// A state may be updated in place by storing positions `first()` to the last token in rising order: no column is
/// overwritten before it is read.
class Columns {
 public:
  /// The last L inputs, the newest last.
  static constexpr Columns shifting(const Sizes& s, int64_t tokens) {
    return {s.state_length, tokens - s.state_length, 0};
  }

  /// A slot that has room for drafts. A sequence without any has its last W-1 inputs in the first columns.
  static constexpr Columns speculative(const Sizes& s, int64_t tokens, int64_t accepted, bool has_drafts) {
    if (!has_drafts) return {s.width - 1, tokens - (s.width - 1), 0};
    return {accepted - 1 + s.width - 1, tokens == 0 ? 0 : std::max(2 - s.width, tokens - s.state_length), 0};
  }

  /// A ring's history stays where it is, unless the sequence starts afresh and it must be cleared.
  static constexpr Columns ring(const Sizes& s, int64_t tokens, int64_t seen, bool resumes) {
    const int64_t oldest = tokens - s.state_length;
    return {seen % s.state_length + 2 * s.state_length, resumes ? std::max<int64_t>(oldest, 0) : oldest,
            s.state_length};
  }

  /// Where a position of the history lies before the call.
  constexpr int64_t source(int64_t position) const {
    return period_ != 0 ? (origin_ + position) % period_ : origin_ + position;
  }
  /// The oldest position that the call stores.
  constexpr int64_t first() const { return first_; }
  /// Where a position is stored.
  constexpr int64_t target(int64_t position) const { return period_ != 0 ? source(position) : position - first_; }

 private:
  constexpr Columns(int64_t origin, int64_t first, int64_t period) : origin_(origin), first_(first), period_(period) {}

  int64_t origin_, first_, period_;
};

}  // namespace verglas::conv
