// Reads and writes a caller's tensor, of any float dtype and strides, four channels at a time.
#pragma once

#include "device/math.cuh"
#include "device/unroll.cuh"
#include "verglas/tensor.h"

namespace verglas::gpu::delta_rule {

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }

struct Quad {
  float x[4];

  __device__ float& operator[](int i) { return x[i]; }
  __device__ float operator[](int i) const { return x[i]; }
};

__device__ inline float4 as_float4(const Quad& x) { return {x[0], x[1], x[2], x[3]}; }
__device__ inline Quad as_quad(float4 x) { return {x.x, x.y, x.z, x.w}; }

template <class T>
__device__ uint2 pack_quad(const Quad& x) {
  return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])};
}

template <class T>
__device__ Quad unpack_quad(uint2 pairs) {
  const float2 low = unpack<T>(pairs.x), high = unpack<T>(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// The same, where only the call knows which 16-bit type it is.
__device__ inline uint2 pack_quad(const Quad& x, bool is_float16) {
  return is_float16 ? pack_quad<fp16>(x) : pack_quad<bf16>(x);
}
__device__ inline Quad unpack_quad(uint2 pairs, bool is_float16) {
  return is_float16 ? unpack_quad<fp16>(pairs) : unpack_quad<bf16>(pairs);
}

/// The last axis of a tensor of four axes. One of three axes has one value for all the channels of a row.
///
/// A read has two halves, `fetch` and `convert`, so that many loads can be in flight before the first is waited for.
class Rows {
 public:
  Rows() = default;
  /// Rows may also be read at any multiple of `shift` bytes further on.
  explicit Rows(const TensorView& x, int64_t shift = 0) : data_(x.as<char>()), dtype_(x.dtype) {
    if (!x) return;
    const int64_t size = size_of(x.dtype);
    for (int axis = 0; axis < x.rank(); ++axis) strides_[axis] = x.shape[axis] > 1 ? x.strides[axis] * size : 0;
    width_ = x.rank() == 4 ? static_cast<int>(x.shape[3]) : INT_MAX;
    const int64_t starts = reinterpret_cast<intptr_t>(data_) | strides_[0] | strides_[1] | strides_[2] | shift;
    const bool in_quads = strides_[3] == size && width_ % 4 == 0 && starts % (4 * size) == 0;
    access_ = x.rank() == 3 ? Access::scalar : in_quads ? Access::quad : Access::each;
  }

  __host__ __device__ explicit operator bool() const { return data_ != nullptr; }
  __host__ __device__ bool is_scalar() const { return access_ == Access::scalar; }

  /// Null if the tensor is absent.
  __device__ char* row(int64_t a, int64_t b, int64_t c) const {
    return data_ != nullptr ? data_ + a * strides_[0] + b * strides_[1] + c * strides_[2] : nullptr;
  }

  __host__ __device__ bool is_in_quads() const { return access_ == Access::quad; }
  __device__ bool is_float32() const { return dtype_ == DType::float32; }
  __device__ bool is_float16() const { return dtype_ == DType::float16; }
  __device__ int width() const { return width_; }
  /// In bytes.
  __device__ int64_t stride(int axis) const { return strides_[axis]; }

  /// One quad of each of several rows. Zeros for a null row, and past the last channel.
  template <int Count>
  __device__ void fetch(uint4 (&bits)[Count], const char* const (&rows)[Count], int channel) const {
    const auto load_all = [&](auto word, int offset, const auto& widen) {
      unrolled<Count>([&](int n) {
        const bool inside = rows[n] != nullptr && channel < width_;
        bits[n] = widen(inside ? __ldca(reinterpret_cast<const decltype(word)*>(rows[n] + offset)) : decltype(word){});
      });
    };
    const auto widen_one = [](uint32_t x) { return uint4{x, 0, 0, 0}; };
    if (access_ == Access::quad && is_float32()) {
      load_all(uint4{}, 4 * channel, [](uint4 x) { return x; });
    } else if (access_ == Access::quad) {
      load_all(uint2{}, 2 * channel, [](uint2 x) { return uint4{x.x, x.y, 0, 0}; });
    } else if (access_ == Access::scalar) {
      is_float32() ? load_all(uint32_t{}, 0, widen_one) : load_all(uint16_t{}, 0, widen_one);
    } else {
      unrolled<Count>([&](int n) { bits[n] = {}; });
#pragma unroll 1
      for (int c = channel; c < channel + 4; ++c) {
        unrolled<Count>([&](int n) {
          const uint32_t next = rows[n] != nullptr && c < width_ ? fetch_one(rows[n] + c * strides_[3]) : 0;
          bits[n] = {bits[n].y, bits[n].z, bits[n].w, next};
        });
      }
      if (!is_float32())
        unrolled<Count>([&](int n) { bits[n] = {bits[n].x | bits[n].y << 16, bits[n].z | bits[n].w << 16, 0, 0}; });
    }
  }

  template <int Count>
  __device__ void convert(Quad (&x)[Count], const uint4 (&bits)[Count]) const {
    if (is_float32()) {
      unrolled<Count>([&](int n) {
        x[n] = {__uint_as_float(bits[n].x), __uint_as_float(bits[n].y), __uint_as_float(bits[n].z),
                __uint_as_float(bits[n].w)};
      });
    } else if (dtype_ == DType::bfloat16) {
      unrolled<Count>([&](int n) { x[n] = unpack_quad<bf16>({bits[n].x, bits[n].y}); });
    } else {
      unrolled<Count>([&](int n) { x[n] = unpack_quad<fp16>({bits[n].x, bits[n].y}); });
    }
    if (access_ == Access::scalar) unrolled<Count>([&](int n) { x[n] = {x[n][0], x[n][0], x[n][0], x[n][0]}; });
  }

  /// Does nothing for a null row, and past the last channel. Not for a scalar.
  template <int Count>
  __device__ void store(char* const (&rows)[Count], int channel, const Quad (&x)[Count]) const {
    const auto store_all = [&](int offset, const auto& narrow) {
      unrolled<Count>([&](int n) {
        const auto word = narrow(x[n]);
        if (rows[n] != nullptr) *reinterpret_cast<std::remove_const_t<decltype(word)>*>(rows[n] + offset) = word;
      });
    };
    if (channel >= width_) return;
    if (access_ == Access::each) {
#pragma unroll 1
      for (int i = 0; i < min(4, width_ - channel); ++i) {
        unrolled<Count>([&](int n) {
          const float value = i == 0 ? x[n][0] : i == 1 ? x[n][1] : i == 2 ? x[n][2] : x[n][3];
          if (rows[n] != nullptr) store_one(rows[n] + (channel + i) * strides_[3], value);
        });
      }
    } else if (is_float32()) {
      store_all(4 * channel, [](const Quad& quad) { return as_float4(quad); });
    } else if (dtype_ == DType::bfloat16) {
      store_all(2 * channel, [](const Quad& quad) { return pack_quad<bf16>(quad); });
    } else {
      store_all(2 * channel, [](const Quad& quad) { return pack_quad<fp16>(quad); });
    }
  }

  // The same for one row.
  __device__ uint4 fetch(const char* row, int channel) const {
    uint4 bits[1];
    fetch<1>(bits, {row}, channel);
    return bits[0];
  }
  __device__ Quad convert(uint4 bits) const {
    Quad x[1];
    convert<1>(x, {bits});
    return x[0];
  }
  __device__ void store(char* row, int channel, const Quad& x) const { store<1>({row}, channel, {x}); }

  __device__ void store_one(char* address, float value) const {
    const uint32_t pair = dtype_ == DType::bfloat16 ? pack<bf16>(value, 0) : pack<fp16>(value, 0);
    if (is_float32()) {
      *reinterpret_cast<float*>(address) = value;
    } else {
      *reinterpret_cast<uint16_t*>(address) = static_cast<uint16_t>(pair);
    }
  }

  /// The bytes of a row that are worth prefetching.
  __device__ int dense_bytes() const { return access_ == Access::quad ? width_ * static_cast<int>(strides_[3]) : 1; }

 private:
  enum class Access : uint8_t { quad, scalar, each };

  __device__ uint32_t fetch_one(const char* address) const {
    return dtype_ == DType::float32 ? *reinterpret_cast<const uint32_t*>(address)
                                    : *reinterpret_cast<const uint16_t*>(address);
  }

  char* data_ = nullptr;
  /// In bytes.
  int64_t strides_[4] = {};
  int width_ = 0;
  DType dtype_ = DType::none;
  Access access_ = Access::quad;
};

}  // namespace verglas::gpu::delta_rule
