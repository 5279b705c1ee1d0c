#include "host/elements.h"

#include "host/half.h"

namespace verglas::host {
namespace {

// Calls `use` with a pointer of the C++ type that stores x's elements. bfloat16 is held as its bits.
template <class Use>
auto with_elements(const TensorView& x, Use use) {
  switch (x.dtype) {
    case DType::int8:
      return use(x.as<int8_t>());
    case DType::int16:
      return use(x.as<int16_t>());
    case DType::int32:
      return use(x.as<int32_t>());
    case DType::int64:
      return use(x.as<int64_t>());
    case DType::float16:
      return use(x.as<Half>());
    case DType::float32:
      return use(x.as<float>());
    case DType::float64:
      return use(x.as<double>());
    default:
      return use(x.as<uint8_t>());
  }
}

}  // namespace

double load(const TensorView& x, int64_t offset) {
  if (x.dtype == DType::bfloat16) return from_bfloat16(x.as<uint16_t>()[offset]);
  return with_elements(x, [&](const auto* elements) { return static_cast<double>(elements[offset]); });
}

void store(const TensorView& x, int64_t offset, double value) {
  if (x.dtype == DType::bfloat16) {
    x.as<uint16_t>()[offset] = to_bfloat16(static_cast<float>(value));
    return;
  }
  with_elements(x, [&]<class T>(T* elements) { elements[offset] = static_cast<T>(value); });
}

int64_t offset_of_flat(const TensorSpec& x, int64_t flat) {
  int64_t offset = 0;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    offset += flat % x.shape[axis] * x.strides[axis];
    flat /= x.shape[axis];
  }
  return offset;
}

void fill(const TensorView& x, double value) {
  const int64_t count = x.elements();
  for (int64_t i = 0; i < count; ++i) store(x, offset_of_flat(x, i), value);
}

}  // namespace verglas::host
