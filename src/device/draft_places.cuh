// Where a recurrence keeps the state after each of a sequence's drafts: in its row of `draft_states`, or in its slots
// of the pool. ops/places.h says the same for the host.
#pragma once

#include "device/slots.cuh"
#include "ops/draft_tree.h"

namespace verglas::gpu {

class DraftPlaces {
 public:
  DraftPlaces() = default;
  /// `accepted` is sequence n's count of accepted tokens, or negative if it has none.
  __device__ DraftPlaces(const DraftTree& tree, int n, int accepted)
      : row_(tree ? static_cast<int>(max(tree.row(n), int64_t{-1})) : -1), accepted_(accepted) {}
  __device__ DraftPlaces(const DraftTree& tree, int n, const Slots& slots)
      : DraftPlaces(tree, n, slots.has_drafts(n) ? static_cast<int>(slots.accepted(n, slots.columns())) : -1) {}

  __device__ bool has_drafts() const { return row_ >= 0 || accepted_ >= 0; }
  /// Whether they go to `draft_states`, and how far their row is from row 0.
  __device__ bool has_row() const { return row_ >= 0; }
  __device__ int64_t row_bytes(const DraftTree& tree) const { return max(row_, 0) * tree.row_bytes; }

  /// The column of `state_indices` that the sequence starts from.
  __device__ int first_column(int columns) const { return min(max(accepted_, 1), columns) - 1; }
  /// The token whose state token t starts from, or -1 for the pool's.
  __device__ int parent(const DraftTree& tree, int n, int t) const {
    return has_row() ? static_cast<int>(tree.parent(n, t)) : t - 1;
  }

  /// The slot, in the row or in the pool, for the state after draft t of at most `count`. Negative for nowhere.
  template <class SlotInColumn>
  __device__ auto slot_after(int t, int count, const SlotInColumn& slot_in_column) const {
    return t >= count ? -1 : has_row() ? t : slot_in_column(t);
  }

 private:
  /// Negative where they do not apply.
  int row_, accepted_;
};

}  // namespace verglas::gpu
