// Fills a tensor, or a part of one, with NaN. It runs only after a fault, on one block, so it favours brevity.
#pragma once

#include <cuda_runtime.h>

#include "verglas/tensor.h"

namespace verglas::gpu {

/// Whether an element with all its bits set is NaN. Scales in UE5M3 are held as uint8.
constexpr bool can_be_poisoned(DType dtype) {
  return dtype == DType::uint8 || (DType::float16 <= dtype && dtype <= DType::float8_e8m0fnu);
}

/// A tensor whose elements do not overlap. Axes that it lacks have size 1.
struct Region {
  static constexpr int kRank = 4;

  std::byte* data = nullptr;
  /// The strides are in bytes.
  int64_t sizes[kRank] = {}, strides[kRank] = {};
  int element_bytes = 0;

  Region() = default;
  explicit Region(const TensorSpec& x) : element_bytes(static_cast<int>(size_of(x.dtype))) {
    for (int axis = 0; axis < kRank; ++axis) {
      sizes[axis] = axis < x.rank() ? x.shape[axis] : 1;
      strides[axis] = axis < x.rank() ? x.strides[axis] * element_bytes : 0;
    }
  }
};

/// The part of an axis from `begin` to `end`, or to the end of the axis if that comes first.
struct Range {
  int64_t begin = 0, end = INT64_MAX;
};

__device__ inline void poison_bytes(std::byte* first, int64_t bytes) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(first) | bytes) % sizeof(int4) == 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < (is_aligned ? bytes / int{sizeof(int4)} : bytes); i += blockDim.x) {
    if (is_aligned) {
      reinterpret_cast<int4*>(first)[i] = {-1, -1, -1, -1};
    } else {
      first[i] = std::byte{0xFF};
    }
  }
}

/// Poisons x[first, second]. The whole block calls this.
__device__ __noinline__ inline void poison(const Region& x, Range first = {}, Range second = {}) {
  const auto length = [&](int axis, Range range) {
    return max(min(range.end, x.sizes[axis]) - range.begin, int64_t{0});
  };
  const int64_t sizes[Region::kRank] = {length(0, first), length(1, second), x.sizes[2], x.sizes[3]};
  std::byte* data = x.data + first.begin * x.strides[0] + second.begin * x.strides[1];
  int64_t count = 1, lowest = 0, highest = 0;
#pragma unroll
  for (int axis = 0; axis < Region::kRank; ++axis) {
    const int64_t reach = (sizes[axis] - 1) * x.strides[axis];
    count *= sizes[axis], lowest += min(reach, int64_t{0}), highest += max(reach, int64_t{0});
  }
  if (highest - lowest == (count - 1) * x.element_bytes) return poison_bytes(data + lowest, count * x.element_bytes);
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
    std::byte* element = data;
    int64_t rest = i;
#pragma unroll
    for (int axis = Region::kRank - 1; axis >= 0; rest /= sizes[axis--])
      element += rest % sizes[axis] * x.strides[axis];
#pragma unroll 1
    for (int byte = 0; byte < x.element_bytes; ++byte) element[byte] = std::byte{0xFF};
  }
}

}  // namespace verglas::gpu
