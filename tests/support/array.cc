#include "support/array.h"

#include <sys/mman.h>

#include <cstring>
#include <limits>
#include <numeric>

#include "core/extent.h"

namespace verglas::test {
namespace {

constexpr int64_t kSparseBytes = int64_t{1} << 30;

int64_t guard_bytes() {
  static const int64_t bytes = std::getenv("VERGLAS_TEST_EXACT") != nullptr ? 0 : 1024;
  return bytes;
}

std::vector<std::byte> bytes_of(const Array& x) {
  std::vector<std::byte> bytes;
  const int64_t size = size_of(x.dtype);
  for_each_offset(
      x, [&](int64_t at) { bytes.insert(bytes.end(), x.as<std::byte>() + at, x.as<std::byte>() + at + size); });
  return bytes;
}

void fill_with(const Array& x, const std::function<double(int64_t)>& value) {
  const int64_t size = size_of(x.dtype);
  int64_t i = 0;
  for_each_offset(x, [&](int64_t at) { host::store(x, at / size, value(i++)); });
}

}  // namespace

Storage::Storage(int64_t bytes) {
  const auto size = static_cast<size_t>(bytes + 2 * guard_bytes());
  if (size >= kSparseBytes) {
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    all_ = {static_cast<std::byte*>(pages), size};
  } else {
    all_ = {new std::byte[size], size};
    std::ranges::fill(all_, std::byte{0xFF});
  }
}

Storage::~Storage() {
  if (sparse()) {
    munmap(all_.data(), all_.size());
  } else {
    delete[] all_.data();
  }
}

std::byte* Storage::data() const { return all_.data() + guard_bytes(); }

bool Storage::sparse() const { return all_.size() >= kSparseBytes; }

void for_each_offset(const TensorSpec& x, const std::function<void(int64_t)>& visit) {
  const int64_t size = size_of(x.dtype);
  const int64_t count = x.elements();
  const int64_t width = x.rank() > 0 ? x.shape[-1] : 1;
  const int64_t stride = x.rank() > 0 ? x.strides[-1] : 0;
  for (int64_t flat = 0; flat < count; flat += width) {
    const int64_t row = host::offset_of_flat(x, flat);
    for (int64_t i = 0; i < width; ++i) visit((row + i * stride) * size);
  }
}

Array Array::empty(DType dtype, const Dims& shape) {
  return empty(dtype, shape, TensorSpec::contiguous(dtype, shape).strides);
}

Array Array::empty(DType dtype, const Dims& shape, const Dims& strides, int64_t offset) {
  const TensorSpec spec{.dtype = dtype, .shape = shape, .strides = strides};
  const Extent extent = extent_of(spec);
  const int64_t start =
      (-extent.begin + kFullAlignment - 1) / kFullAlignment * kFullAlignment + offset * size_of(dtype);
  auto storage = std::make_shared<Storage>(start + extent.end);
  return {TensorView(storage->data() + start, spec), storage};
}

Array Array::generate(DType dtype, const Dims& shape, const std::function<double(int64_t)>& value) {
  Array x = empty(dtype, shape);
  fill_with(x, value);
  return x;
}

Array Array::full(DType dtype, const Dims& shape, double value) {
  return generate(dtype, shape, [&](int64_t) { return value; });
}

Array Array::of(DType dtype, const std::vector<double>& values) {
  return generate(dtype, {std::ssize(values)}, [&](int64_t i) { return values[i]; });
}

std::vector<double> Array::values() const {
  std::vector<double> all;
  all.reserve(elements());
  const int64_t size = size_of(dtype);
  for_each_offset(*this, [&](int64_t at) { all.push_back(host::load(*this, at / size)); });
  return all;
}

void Array::assign(const Array& source) const {
  require(source.elements() == elements(), "assigning shape ", source.shape, " to ", shape);
  fill_with(*this, [all = source.values()](int64_t i) { return all[i]; });
}

Array Array::viewed(const Dims& new_shape, const Dims& new_strides, int64_t offset) const {
  const TensorSpec spec{.dtype = dtype, .shape = new_shape, .strides = new_strides};
  return {TensorView(as<std::byte>() + offset * size_of(dtype), spec), storage};
}

Array Array::slice(int axis, int64_t begin, int64_t end) const {
  Dims part = shape;
  part[axis] = end - begin;
  return viewed(part, strides, begin * strides[axis]);
}

Array Array::transposed(int axis, int other) const {
  Array x = *this;
  std::swap(x.shape[axis], x.shape[other]);
  std::swap(x.strides[axis], x.strides[other]);
  return x;
}

Array Array::to(DType new_dtype) const {
  if (!*this) return {};
  return generate(new_dtype, shape, [all = values()](int64_t i) { return all[i]; });
}

Array Array::map(const std::function<double(double)>& function) const {
  if (!*this) return {};
  return generate(dtype, shape, [&, all = values()](int64_t i) { return function(all[i]); });
}

Array Array::with_strides(const Dims& new_strides, int64_t offset) const {
  if (!*this) return {};
  Array x = empty(dtype, shape, new_strides, offset);
  x.assign(*this);
  return x;
}

Array Random::normal(DType dtype, const Dims& shape, double deviation) {
  std::normal_distribution<double> distribution(0, deviation);
  return Array::generate(dtype, shape, [&](int64_t) { return distribution(engine_); });
}

Array Random::uniform(DType dtype, const Dims& shape, double low, double high) {
  std::uniform_real_distribution<double> distribution(low, high);
  return Array::generate(dtype, shape, [&](int64_t) { return distribution(engine_); });
}

int64_t Random::integer(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(engine_); }

Array Random::scattered(const Array& x) {
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::shuffle(axes, engine_);
  Dims strides = x.shape;
  int64_t stride = integer(1, 2);
  for (const int axis : axes) {
    strides[axis] = integer(0, 3) == 0 ? -stride : stride;
    stride = stride * std::max<int64_t>(x.shape[axis], 1) + integer(0, 2);
  }
  return x.with_strides(strides, integer(0, 3));
}

double relative_error(const Array& actual, const Array& expected) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (!actual || !expected || actual.shape != expected.shape) return kWrong;
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    difference += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    size += wanted[i] * wanted[i];
  }
  if (difference == 0) return 0;
  return std::isfinite(difference) ? std::sqrt(difference / size) : kWrong;
}

bool same_bits(const Array& a, const Array& b) {
  return a.dtype == b.dtype && a.shape == b.shape && (!a || bytes_of(a) == bytes_of(b));
}

}  // namespace verglas::test
