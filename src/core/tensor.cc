#include "verglas/tensor.h"

#include <ostream>

#include "core/extent.h"
#include "verglas/error.h"

namespace verglas {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<DTypeFacts, 15> kDTypes{{
    {"none", 0},
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
}};

}  // namespace

int64_t size_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return DType::none;
}

Dims::Dims(std::span<const int64_t> values) {
  require(values.size() <= kMaxRank, "a tensor has ", values.size(), " axes, but the limit is ", kMaxRank);
  for (const int64_t value : values) values_[size_++] = value;
}

void Dims::push_back(int64_t value) {
  require(size_ < kMaxRank, "a tensor has more than ", kMaxRank, " axes");
  values_[size_++] = value;
}

TensorSpec TensorSpec::contiguous(DType dtype, const Dims& shape, Device device) {
  check_shape("a tensor", dtype, shape);
  TensorSpec spec{.dtype = dtype, .shape = shape, .strides = shape, .device = device};
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    spec.strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return spec;
}

int64_t TensorSpec::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

bool TensorSpec::is_contiguous() const {
  if (strides.size() != rank()) return false;
  int64_t stride = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != stride) return elements() == 0;
    stride *= shape[axis];
  }
  return true;
}

TensorView::TensorView(const void* address, const TensorSpec& spec)
    : TensorSpec(spec), data(const_cast<void*>(address)) {
  alignment = alignment_of(reinterpret_cast<intptr_t>(address));
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == DeviceType::cpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.size(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const TensorSpec& spec) {
  return out << spec.dtype << spec.shape << " with strides " << spec.strides << " on " << spec.device;
}

}  // namespace verglas
