// Where packed sequences lie, for kernels that also run on the prompts of a mixed batch.
#pragma once

#include "device/tensor.cuh"

namespace verglas::gpu {

/// Whether `cu_seqlens` is a list of prompts, which no caller can give. That is [N+1,2]: the first token of each prompt
/// and the token after its last, in rising order, and then the same of all the batch's sequences together. Entries past
/// the last prompt are empty. Another kernel takes the tokens between the prompts.
inline bool lists_prompts(const TensorSpec& cu_seqlens) { return cu_seqlens.rank() == 2; }

/// A kernel argument: `cu_seqlens`, a list of prompts, or nothing.
class Offsets {
 public:
  Offsets() = default;
  explicit Offsets(const TensorView& cu_seqlens) : bounds_(cu_seqlens), is_list_(lists_prompts(cu_seqlens)) {
    if (!is_list_) bounds_.strides[1] = bounds_.strides[0];
  }

  __host__ __device__ explicit operator bool() const { return static_cast<bool>(bounds_); }

  /// As `sequence_at`.
  __device__ Sequence sequence(int64_t n, int64_t tokens) const {
    if (!bounds_) return {n, 0, tokens};
    const int64_t begin = clamp(bounds_.index_at(n, 0), 0, tokens);
    return {0, begin, clamp(bounds_.index_at(n, 1), begin, tokens)};
  }
  __device__ bool is_unused(const Sequence& entry) const { return is_list_ && entry.begin == entry.end; }

  /// The tokens from the first packed sequence to the last. The others must get zeros.
  __device__ Sequence all(int64_t sequences, int64_t tokens) const {
    const int64_t begin = clamp(bounds_.index_at(is_list_ ? sequences : 0), 0, tokens);
    return {0, begin, clamp(bounds_.index_at(sequences, is_list_ ? 1 : 0), begin, tokens)};
  }

 private:
  Tensor<2> bounds_;
  bool is_list_ = false;
};

}  // namespace verglas::gpu
