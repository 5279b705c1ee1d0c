// Finds a sequence's state in a pool: a kernel argument with the interface and the answers of host/slots.h.
#pragma once

#include "device/tensor.cuh"

namespace verglas::gpu {

class Slots {
 public:
  static constexpr int64_t kPadding = -1;

  Slots() = default;
  template <class Serving>
  explicit Slots(const Serving& serving)
      : indices_(serving.state_indices),
        has_initial_state_(serving.has_initial_state),
        accepted_(serving.num_accepted_tokens),
        columns_(serving.state_indices.rank() == 2 ? serving.state_indices.shape[1] : 1),
        count_(serving.state_pool ? serving.state_pool.shape[0] : INT64_MAX),
        null_slot_(serving.null_slot.value_or(kPadding)) {}

  __host__ __device__ int64_t columns() const { return columns_; }

  __device__ int64_t slot(int64_t n, int64_t column = 0) const {
    if (column >= columns_) return kPadding;
    const int64_t slot = indices_ ? indices_.index_at(n, column) : n;
    return slot < 0 || slot >= count_ || slot == null_slot_ ? kPadding : slot;
  }

  __device__ bool resumes(int64_t n) const {
    return !has_initial_state_ || has_initial_state_.as<uint8_t>()[has_initial_state_.offset(n)] != 0;
  }

  __host__ __device__ bool speculative() const { return static_cast<bool>(accepted_); }
  __device__ bool has_drafts(int64_t n) const { return accepted_ && accepted_.index_at(n) >= 0; }
  __device__ int64_t accepted(int64_t n, int64_t most) const {
    return accepted_ ? clamp(accepted_.index_at(n), 1, most) : 1;
  }

 private:
  Tensor<2> indices_;
  Tensor<1> has_initial_state_, accepted_;
  int64_t columns_ = 1, count_ = INT64_MAX, null_slot_ = kPadding;
};

}  // namespace verglas::gpu
