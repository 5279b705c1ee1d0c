// Reads and writes single elements of tensors in host memory, whatever their dtype and strides.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "verglas/error.h"
#include "verglas/tensor.h"

namespace verglas::host {

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

/// Rounds to nearest even.
inline uint16_t to_bfloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  if (std::isnan(x)) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

/// The element `offset` elements from the first. One-byte floats read as their codes.
double load(const TensorView& x, int64_t offset);
void store(const TensorView& x, int64_t offset, double value);

template <class... Index>
int64_t offset_of(const TensorSpec& x, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += static_cast<int64_t>(index) * x.strides[axis++]), ...);
  return offset;
}

/// x[index...]. Indices that are left out are 0.
template <class... Index>
double at(const TensorView& x, Index... index) {
  return load(x, offset_of(x, index...));
}

/// x[index...] = value, rounded to x's dtype.
template <class... Index>
void put(const TensorView& x, double value, Index... index) {
  store(x, offset_of(x, index...), value);
}

/// x[index...] of an int32 or int64 tensor.
template <class... Index>
int64_t index_at(const TensorView& x, Index... index) {
  const int64_t offset = offset_of(x, index...);
  return x.dtype == DType::int32 ? x.as<int32_t>()[offset] : x.as<int64_t>()[offset];
}

/// The offset of the element that comes `flat`-th in row-major order.
int64_t offset_of_flat(const TensorSpec& x, int64_t flat);

void fill(const TensorView& x, double value);

/// Where one sequence lies in a [B,T,...] tensor.
struct Sequence {
  int64_t batch, begin, end;
};

/// Sequence n: row n of the batch, or the tokens between two of `cu_seqlens` if that is present.
inline Sequence sequence_at(const TensorView& cu_seqlens, int64_t n, int64_t tokens) {
  if (!cu_seqlens) return {n, 0, tokens};
  const int64_t begin = std::clamp<int64_t>(index_at(cu_seqlens, n), 0, tokens);
  return {0, begin, std::clamp(index_at(cu_seqlens, n + 1), begin, tokens)};
}

}  // namespace verglas::host
