#include <cudaTypedefs.h>

#include "device/launch.cuh"
#include "engines/hopper/ptx/tensor_map.cuh"

namespace verglas::hopper {
namespace {

constexpr int kMaxAxes = 5;
constexpr int64_t kGranule = 16;

PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const function = [] {
    void* found = nullptr;
    gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
               "finding cuTensorMapEncodeTiled");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, int64_t element_bytes, std::initializer_list<MapAxis> axes,
                            CUtensorMapSwizzle swizzle) {
  cuuint64_t sizes[kMaxAxes], strides[kMaxAxes];
  cuuint32_t box[kMaxAxes], steps[kMaxAxes];
  int rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size;
    // The stride of an axis of size 1 may be anything, and the driver checks it all the same.
    strides[rank] = axis.size == 1 ? kGranule : axis.stride * element_bytes;
    box[rank] = axis.box;
    steps[rank++] = 1;
  }
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  CUtensorMap map;
  const CUresult status = encoder()(&map, type, rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "the driver refused a tensor map, with error ",
                       static_cast<int>(status));
  return map;
}

std::string why_unmappable(const Operand& x, int inner) {
  if (inner < 0) inner += x.rank();
  if (x.alignment < kGranule) return concat(x.name, " is aligned to ", x.alignment, " bytes, and TMA needs 16");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] >= INT32_MAX) return concat(x.name, " has shape ", x.shape, ", and TMA needs sizes under 2^31");
    if (x.shape[axis] <= 1) continue;
    const int64_t bytes = x.strides[axis] * size_of(x.dtype);
    if (axis == inner ? x.strides[axis] != 1 : bytes < 0 || bytes % kGranule != 0 || bytes >= int64_t{1} << 40) {
      return concat(x.name, " has strides ", x.strides, ", and TMA needs 1 for axis ", inner,
                    " and multiples of 16 bytes, from 0 to 2^40, for the others");
    }
  }
  return {};
}

}  // namespace verglas::hopper
