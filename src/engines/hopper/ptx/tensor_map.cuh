// Describes a tensor to the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "verglas/op.h"

namespace verglas::hopper {

struct MapAxis {
  int64_t size;
  /// In elements. The first axis has stride 1.
  int64_t stride;
  /// How much of the axis one copy moves.
  int box = 1;
};

/// `axes` go from the contiguous one outwards, and none is empty. Needs the device to be current.
CUtensorMap make_tensor_map(const void* data, int64_t element_bytes, std::initializer_list<MapAxis> axes,
                            CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B);

/// Why no map can describe x with `inner` as its contiguous axis, or an empty string.
std::string why_unmappable(const Operand& x, int inner = -1);

}  // namespace verglas::hopper
