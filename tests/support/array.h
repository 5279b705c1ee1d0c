// Host tensors for tests.
#pragma once

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "host/elements.h"

namespace verglas::test {

/// Host memory that starts as 0xFF bytes, which is NaN in every float type, with a guard band at each end.
/// VERGLAS_TEST_EXACT=1 drops the bands, so that a sanitizer sees the first byte out of bounds.
class Storage {
 public:
  explicit Storage(int64_t bytes);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// The whole allocation, bands included.
  std::span<std::byte> all() const { return all_; }
  std::byte* data() const;
  /// So large that its pages are mapped only when touched. It starts as zeros, and stray writes go unnoticed.
  bool sparse() const;

 private:
  std::span<std::byte> all_;
};

/// A view that shares ownership of its storage. A default-constructed one is an absent operand.
struct Array : TensorView {
  std::shared_ptr<Storage> storage;

  static Array empty(DType dtype, const Dims& shape);
  /// Element 0 lies `offset` elements past a fully aligned address. Gaps between elements hold NaN.
  static Array empty(DType dtype, const Dims& shape, const Dims& strides, int64_t offset = 0);
  /// `value(i)` is the i-th element in row-major order.
  static Array generate(DType dtype, const Dims& shape, const std::function<double(int64_t)>& value);
  static Array full(DType dtype, const Dims& shape, double value);
  static Array of(DType dtype, const std::vector<double>& values);

  template <class... Index>
  double at(Index... index) const {
    return host::at(*this, index...);
  }
  template <class... Index>
  void put(double value, Index... index) const {
    host::put(*this, value, index...);
  }
  /// In row-major order.
  std::vector<double> values() const;
  void assign(const Array& source) const;

  // Views of the same storage.
  Array slice(int axis, int64_t begin, int64_t end) const;
  Array transposed(int axis, int other) const;
  Array viewed(const Dims& shape, const Dims& strides, int64_t offset = 0) const;

  // Copies. Those of an absent array are absent.
  Array to(DType dtype) const;
  Array map(const std::function<double(double)>& function) const;
  Array with_strides(const Dims& strides, int64_t offset = 0) const;
};

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  Array normal(DType dtype, const Dims& shape, double deviation = 1);
  Array uniform(DType dtype, const Dims& shape, double low, double high);
  /// From `least` to `most`, both included.
  int64_t integer(int64_t least, int64_t most);
  /// A copy of x with its axes stored in a random order, with random gaps, directions and offset.
  Array scattered(const Array& x);

 private:
  std::mt19937_64 engine_;
};

/// RMS(actual - expected) / RMS(expected). Infinite if a value is not finite, if the shapes differ, or if only
/// `expected` is all zero.
double relative_error(const Array& actual, const Array& expected);

/// Whether the dtypes, the shapes and every element's bits are equal. The strides may differ.
bool same_bits(const Array& a, const Array& b);

/// Calls `visit` with the byte offset from element 0 of each element, in row-major order.
void for_each_offset(const TensorSpec& x, const std::function<void(int64_t)>& visit);

}  // namespace verglas::test
