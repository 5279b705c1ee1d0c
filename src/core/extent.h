// Which bytes a tensor touches.
#pragma once

#include "verglas/tensor.h"

namespace verglas {

/// Offsets from element 0 of the lowest byte, and of the byte after the highest.
struct Extent {
  int64_t begin = 0, end = 0;
  int64_t bytes() const { return end - begin; }
};

Extent extent_of(const TensorSpec& spec);

/// The largest power of two, up to the full alignment, that divides `address`.
inline int alignment_of(int64_t address) {
  const int64_t bits = address | TensorSpec::kFullAlignment;
  return static_cast<int>(bits & -bits);
}

/// Throws unless no size is negative and the byte count is representable.
void check_shape(std::string_view name, DType dtype, const Dims& shape);
/// Throws unless the spec is whole, and every byte offset in it is representable.
void check_spec(std::string_view name, const TensorSpec& spec);

/// Whether the shapes match and each element has the same offset in both.
bool same_layout(const TensorSpec& a, const TensorSpec& b);

/// False only if no two elements share an address.
bool may_overlap_itself(const TensorSpec& spec);
/// False only if the two share no byte, with b's element 0 `distance` bytes after a's. Interleaved slices of one tensor
/// are told apart.
bool may_overlap(const TensorSpec& a, const TensorSpec& b, int64_t distance);

inline bool may_overlap(const TensorView& a, const TensorView& b) {
  return may_overlap(a, b, reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data));
}

}  // namespace verglas
