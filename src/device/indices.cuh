// Reads the rows of a tensor in an order that another tensor gives.
#pragma once

#include "device/tensor.cuh"

namespace verglas::gpu {

/// Optional indices into an axis of `end` elements, which is under 2^31.
template <int Rank>
struct Indices {
  static constexpr int kNone = -1;
  Tensor<Rank> values;
  int64_t end = 0;

  Indices() = default;
  Indices(const TensorView& view, int64_t size) : values(view), end(size) {}

  __host__ __device__ explicit operator bool() const { return static_cast<bool>(values); }

  /// `kNone` for one that is out of range.
  template <class... Position>
  __device__ int at(Position... position) const {
    const int64_t index = values.index_at(position...);
    return 0 <= index && index < end ? static_cast<int>(index) : kNone;
  }

  /// Replaces each of `indices` but `kNone`, a distance from position `first`, with the index there. The loads are in
  /// flight together, and nothing waits for them until the caller asks `is_valid`.
  template <int N>
  __device__ __forceinline__ void fetch(int (&indices)[N], int64_t first) const {
    const auto fetch_as = [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const T index = indices[i] == kNone ? kNone : values.template as<T>()[values.offset(first + indices[i])];
        indices[i] = index == static_cast<int>(index) ? static_cast<int>(index) : kNone;
      }
    };
    values.dtype == DType::int32 ? fetch_as(int32_t{}) : fetch_as(int64_t{});
  }

  __device__ bool is_valid(int index) const { return static_cast<uint32_t>(index) < static_cast<uint32_t>(end); }
};

}  // namespace verglas::gpu
