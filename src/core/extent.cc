#include "core/extent.h"

#include <bit>
#include <cmath>

#include "verglas/error.h"

namespace verglas {
namespace {

// Far above any memory, and low enough that sums of sizes cannot overflow.
constexpr double kMaxBytes = 0x1p56;

// The extent once the axes whose byte stride is a multiple of `period` are dropped. A period of 0 drops none.
Extent extent_modulo(const TensorSpec& spec, int64_t period) {
  const int64_t element = size_of(spec.dtype);
  Extent extent{0, element};
  for (int axis = 0; axis < spec.rank(); ++axis) {
    if (spec.shape[axis] == 1) continue;
    const int64_t stride = spec.strides[axis] * element;
    if (period != 0 && stride % period == 0) continue;
    (stride < 0 ? extent.begin : extent.end) += (spec.shape[axis] - 1) * stride;
  }
  return extent;
}

// Whether the two tensors occupy different arcs of a circle of `period` bytes.
bool apart_modulo(const TensorSpec& a, const TensorSpec& b, int64_t distance, int64_t period) {
  const Extent arc_a = extent_modulo(a, period);
  const Extent arc_b = extent_modulo(b, period);
  const int64_t start = ((distance + arc_b.begin - arc_a.begin) % period + period) % period;
  return start >= arc_a.bytes() && start + arc_b.bytes() <= period;
}

}  // namespace

Extent extent_of(const TensorSpec& spec) { return spec.elements() == 0 ? Extent{} : extent_modulo(spec, 0); }

void check_shape(std::string_view name, DType dtype, const Dims& shape) {
  auto bytes = static_cast<double>(size_of(dtype));
  for (const int64_t size : shape) {
    require(size >= 0, name, " has shape ", shape, ", but sizes must not be negative");
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  require(bytes <= kMaxBytes, name, " has shape ", shape, ", which is past the limit of 2^56 bytes");
}

void check_spec(std::string_view name, const TensorSpec& spec) {
  require<InvalidDType>(spec.dtype != DType::none, name, " has no dtype");
  require(spec.strides.size() == spec.rank(), name, " has shape ", spec.shape, " but strides ", spec.strides);
  check_shape(name, spec.dtype, spec.shape);
  double reach = 0;
  for (int axis = 0; axis < spec.rank(); ++axis) {
    reach += std::abs(static_cast<double>(spec.strides[axis]) * static_cast<double>(spec.shape[axis] - 1));
  }
  require(reach * static_cast<double>(size_of(spec.dtype)) <= kMaxBytes, name, " has strides ", spec.strides,
          ", which reach past the limit of 2^56 bytes");
  require(std::has_single_bit(static_cast<unsigned>(spec.alignment)) && spec.alignment >= size_of(spec.dtype), name,
          " has alignment ", spec.alignment, ", but it must be a power of two and at least the element size, ",
          size_of(spec.dtype));
}

bool same_layout(const TensorSpec& a, const TensorSpec& b) {
  if (a.shape != b.shape || a.strides.size() != b.strides.size()) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return a.elements() == 0;
  }
  return true;
}

bool may_overlap_itself(const TensorSpec& spec) {
  if (spec.elements() == 0) return false;
  // Each stride must step over everything that the strides no larger than it can reach.
  for (int axis = 0; axis < spec.rank(); ++axis) {
    if (spec.shape[axis] == 1) continue;
    const int64_t stride = std::abs(spec.strides[axis]);
    int64_t reach = 0;
    for (int inner = 0; inner < spec.rank(); ++inner) {
      const int64_t step = std::abs(spec.strides[inner]);
      if (inner != axis && step <= stride) reach += step * (spec.shape[inner] - 1);
    }
    if (stride <= reach) return true;
  }
  return false;
}

bool may_overlap(const TensorSpec& a, const TensorSpec& b, int64_t distance) {
  const Extent of_a = extent_of(a);
  const Extent of_b = extent_of(b);
  if (of_a.bytes() == 0 || of_b.bytes() == 0) return false;
  if (distance + of_b.begin >= of_a.end || distance + of_b.end <= of_a.begin) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] == 1 || a.strides[axis] == 0) continue;
    if (apart_modulo(a, b, distance, std::abs(a.strides[axis]) * size_of(a.dtype))) return false;
  }
  return true;
}

}  // namespace verglas
