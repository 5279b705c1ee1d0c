// Reads the rows of a tensor in an order that another tensor gives.
#pragma once

#include "device/mma.cuh"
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

/// Starts a copy of 16 aligned bytes to a shared address, or of zeros if they are not `present`.
__device__ inline void copy_async_or_zero(uint32_t shared, const std::byte* global, bool present) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(shared),
               "l"(global), "r"(uint32_t{present})
               : "memory");
}

/// Whether lines of `bytes` that are `stride` apart are whole such copies, with a stride that takes one multiplication.
inline bool are_whole_copies(int64_t bytes, int64_t stride) {
  return bytes % 16 == 0 && 0 <= stride && stride <= UINT32_MAX;
}

}  // namespace verglas::gpu
