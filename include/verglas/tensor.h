// Tensors as Verglas sees them: a description, and a borrowed pointer.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

namespace verglas {

/// Element types, under PyTorch's names. One element of `float4_e2m1fn_x2` is a byte that holds two values.
enum class DType : uint8_t {
  none,
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3fn,
  float8_e5m2,
  float8_e8m0fnu,
  float4_e2m1fn_x2,
};

int64_t size_of(DType dtype);
std::string_view name_of(DType dtype);
/// The dtype called `name`, or `DType::none`.
DType dtype_named(std::string_view name);

enum class DeviceType : uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceType::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// A shape or its strides, held inline.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int size() const { return size_; }
  /// A negative axis counts from the end.
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  void push_back(int64_t value);
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Everything about a tensor but its address. A default-constructed spec stands for an absent operand.
struct TensorSpec {
  /// No kernel asks for more alignment than this, in bytes.
  static constexpr int kFullAlignment = 16;

  DType dtype = DType::none;
  Dims shape{};
  /// In elements. Zero and negative strides are allowed.
  Dims strides{};
  Device device{};
  /// The address of element 0 is a multiple of this many bytes.
  int alignment = kFullAlignment;

  /// A dense row-major tensor.
  static TensorSpec contiguous(DType dtype, const Dims& shape, Device device = {});

  explicit operator bool() const { return dtype != DType::none; }
  int rank() const { return shape.size(); }
  int64_t elements() const;
  bool is_contiguous() const;
};

/// A tensor in memory that the caller owns.
struct TensorView : TensorSpec {
  void* data = nullptr;

  TensorView() = default;
  /// Takes the alignment from `address`. Only outputs and in-place operands are written through it.
  TensorView(const void* address, const TensorSpec& spec);

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, const Dims& dims);
std::ostream& operator<<(std::ostream& out, const TensorSpec& spec);

}  // namespace verglas
