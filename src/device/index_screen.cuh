// A first look at offsets and slots, in 32 bits and with all its loads in flight together. A short call has time for
// one trip to memory and a few dozen instructions, and the rules as they are written take several of both.
#pragma once

#include <cuda_runtime.h>

#include "ops/index_rules.h"

namespace verglas::gpu {

/// A kernel argument. As the first, it lies in a line of constant memory that every kernel reads anyway.
class Screen {
 public:
  /// What one sequence, or one expert, has in the operands. Absent ones read as 0 for offsets and as padding for slots.
  struct Entry {
    int begin, end, slot;
  };

  /// Looks at nothing.
  Screen() = default;
  /// Needs `covers(rules)`.
  explicit Screen(const rules::Rules& rules)
      : offsets_(first_of(rules.offsets.values)),
        slots_(first_of(rules.slots.indices)),
        offset_stride_(stride_of(rules.offsets.values)),
        slot_stride_(stride_of(rules.slots.indices)),
        count_(static_cast<int>(std::max({rules.offsets.count() - 1, rules.slots.sequences, int64_t{1}}))),
        end_(static_cast<uint32_t>(rules.offsets.end)),
        pool_slots_(static_cast<uint32_t>(rules.slots.pool_slots)),
        null_slot_(static_cast<int>(std::clamp<int64_t>(rules.slots.null_slot, -1, INT32_MAX))),
        has_int64_offsets_(rules.offsets.values.is_int64),
        has_int64_slots_(rules.slots.indices.is_int64),
        has_drafts_(rules.slots.accepted.rows > 0) {}

  /// Whether the sizes fit 32 bits, and there are no rules on addresses.
  static bool covers(const rules::Rules& rules) {
    constexpr int64_t kMost = INT32_MAX / 2;
    const auto fits = [](const IndexValues& x) { return x.rows <= 1 || std::abs(x.strides[0]) < kMost / x.rows; };
    return std::max({rules.offsets.end, rules.slots.pool_slots, rules.count()}) < kMost && fits(rules.offsets.values) &&
           fits(rules.slots.indices) && rules.data.count() == 0;
  }

  __device__ int count() const { return count_; }
  __device__ bool has_offsets() const { return offsets_ != nullptr; }
  /// If so the caller must see to the accepted tokens, and to the slots' other columns.
  __device__ bool has_drafts() const { return has_drafts_; }

  /// Entry i, and in `other_slot` the slot of entry `other`.
  __device__ Entry read(int i, int other, int& other_slot) const {
    const int2 begin = fetch(offsets_, i * offset_stride_, has_int64_offsets_, 0);
    const int2 end = fetch(offsets_, (i + 1) * offset_stride_, has_int64_offsets_, 0);
    const int2 slot = fetch(slots_, i * slot_stride_, has_int64_slots_, -1);
    other_slot = value(fetch(slots_, other * slot_stride_, has_int64_slots_, -1));
    return {value(begin), value(end), value(slot)};
  }
  __device__ Entry read(int i) const {
    int unused = 0;
    return read(i, i, unused);
  }

  // Without a sign, a negative value is beyond any bound.
  __device__ bool has_bad_offsets(const Entry& x) const {
    return static_cast<uint32_t>(x.end) > end_ || static_cast<uint32_t>(x.begin) > static_cast<uint32_t>(x.end);
  }
  __device__ bool is_live(int slot) const { return static_cast<uint32_t>(slot) < pool_slots_ && slot != null_slot_; }

 private:
  static const int32_t* first_of(const IndexValues& x) {
    return x.rows > 0 ? static_cast<const int32_t*>(x.data) : nullptr;
  }
  static int32_t stride_of(const IndexValues& x) {
    return x.rows > 1 ? static_cast<int32_t>(x.strides[0] * (x.is_int64 ? 2 : 1)) : 0;
  }

  // The halves of an index. Nothing waits for them before `value`.
  __device__ static int2 fetch(const int32_t* data, int offset, bool is_int64, int otherwise) {
    return {data != nullptr ? data[offset] : otherwise, data != nullptr && is_int64 ? data[offset + 1] : 0};
  }
  // Negative unless the index is from 0 to INT32_MAX.
  __device__ static int value(int2 halves) { return halves.y != 0 ? -1 : halves.x; }

  const int32_t *offsets_ = nullptr, *slots_ = nullptr;
  /// In halves of an int64.
  int32_t offset_stride_ = 0, slot_stride_ = 0;
  int count_ = 0;
  uint32_t end_ = 0, pool_slots_ = 0;
  int null_slot_ = -1;
  bool has_int64_offsets_ = false, has_int64_slots_ = false, has_drafts_ = false;
};

}  // namespace verglas::gpu
