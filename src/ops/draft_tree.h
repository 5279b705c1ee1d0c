// Drafts whose states go to `draft_states`: which row each sequence has, and which token each token follows. The host
// and GPU kernels both use this.
#pragma once

#include "ops/index_values.h"
#include "ops/serving.h"

namespace verglas {

struct DraftTree {
  IndexValues indices{}, parents{};
  /// R and D, which are 0 without `draft_states`.
  int64_t rows = 0, length = 0;
  int64_t row_bytes = 0;

  DraftTree() = default;
  explicit DraftTree(const Serving<TensorView>& serving)
      : indices("draft_indices", serving.draft_indices), parents("draft_parents", serving.draft_parents) {
    if (const TensorView& x = serving.draft_states)
      rows = x.shape[0], length = x.shape[1], row_bytes = x.strides[0] * size_of(x.dtype);
  }

  constexpr explicit operator bool() const { return length > 0; }

  /// Negative for a sequence that has no drafts.
  constexpr int64_t row(int64_t n) const {
    const int64_t given = indices.rows > 0 ? indices.at(n) : n;
    return given < rows ? given : -1;
  }

  /// From -1, which stands for the state in the pool, to t - 1.
  constexpr int64_t parent(int64_t n, int64_t t) const {
    return parents.rows > 0 && t < length ? std::clamp<int64_t>(parents.at(n, t), -1, t - 1) : t - 1;
  }

  /// The position before `position` on its path. The inputs before the call are at -1, -2 and so on.
  constexpr int64_t before(int64_t n, int64_t position) const {
    return position >= 0 ? parent(n, position) : position - 1;
  }
};

/// One row of `draft_states`, which is like a pool with a slot for each token. Absent if `draft_states` is.
inline TensorView draft_row(const TensorView& draft_states, int64_t row = 0) {
  if (!draft_states) return {};
  const auto without_first = [](const Dims& x) { return Dims(std::span(x.begin() + 1, x.end())); };
  TensorView view = draft_states;
  view.data = draft_states.as<std::byte>() + row * draft_states.strides[0] * size_of(view.dtype);
  view.shape = without_first(view.shape), view.strides = without_first(view.strides);
  return view;
}

}  // namespace verglas
