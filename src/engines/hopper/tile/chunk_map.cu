#include <numeric>

#include "engines/hopper/tile/chunk_map.cuh"

namespace verglas::hopper {
namespace {

// One axis serves both the batch and the token, in units of the greatest common divisor of their strides.
struct Slide {
  int64_t token_stride, unit, batch_step, token_step, size;

  explicit Slide(const TensorSpec& x) : token_stride(x.shape[1] > 1 ? x.strides[1] : 0) {
    const int64_t batch_stride = x.shape[0] > 1 ? x.strides[0] : 0;
    unit = std::gcd(batch_stride, token_stride);
    batch_step = unit > 0 ? batch_stride / unit : 0;
    token_step = unit > 0 ? token_stride / unit : 0;
    size = (x.shape[0] - 1) * batch_step + x.shape[1] * token_step + 1;
  }
};

}  // namespace

ChunkMap::ChunkMap(const TensorView& x, int rows) : map_(), batch_step_(0), token_step_(0) {
  if (!x) return;
  const Slide slide(x);
  const int64_t element = size_of(x.dtype);
  const int64_t wrap = (int64_t{1} << 34) / element;
  batch_step_ = static_cast<int>(slide.batch_step);
  token_step_ = static_cast<int>(slide.token_step);
  map_ = make_tensor_map(x.data, element,
                         {{x.shape[3], 1, static_cast<int>(128 / element)},
                          {kWindow, slide.token_stride, rows},
                          {x.shape[2], x.strides[2]},
                          {slide.size, slide.unit},
                          {kWindow + 1, wrap - slide.token_stride % wrap}});
}

std::string ChunkMap::why_not(const Operand& x) {
  if (!x) return {};
  if (std::string reason = why_unmappable(x); !reason.empty()) return reason;
  if (Slide(x).size < INT32_MAX) return {};
  return concat(x.name, " has strides ", x.strides, ", whose first two share too small a factor for TMA");
}

}  // namespace verglas::hopper
