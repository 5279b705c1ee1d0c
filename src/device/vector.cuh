// Sixteen bytes of floats, the widest access that a thread can make, and the choice of their type.
#pragma once

#include "device/math.cuh"
#include "verglas/tensor.h"

namespace verglas::gpu {

constexpr int kVectorBytes = 16;

/// Calls `use(T{})` with the type of a bfloat16, float16 or float32 element. In a kernel, one choice around many loads
/// lets them all be in flight at once, which a choice for each does not.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ auto with_float_type(DType dtype, const Use& use) {
  if (dtype == DType::bfloat16) return use(bf16{});
  if (dtype == DType::float16) return use(fp16{});
  return use(float{});
}

/// Whether x has unit stride along `axis`, and every line along it starts on a vector's boundary.
inline bool starts_on_vectors(const TensorSpec& x, int axis) {
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis && x.shape[other] > 1 && x.strides[other] * size_of(x.dtype) % kVectorBytes != 0) return false;
  }
  return x.strides[axis] == 1 && x.alignment >= kVectorBytes;
}

/// Whether the lines along x's last axis consist of whole, aligned vectors. True for an absent operand.
inline bool is_in_vectors(const TensorSpec& x) {
  return !x || (starts_on_vectors(x, x.rank() - 1) && x.shape[-1] * size_of(x.dtype) % kVectorBytes == 0);
}

template <class T>
struct Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  uint32_t words[4];

  __device__ static Vector load(const void* source) {
    const uint4 bits = *static_cast<const uint4*>(source);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  /// The values `value(i)`, rounded to T.
  template <class Value>
  __device__ static Vector of(const Value& value) {
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSize == 4) {
        result.words[i] = __float_as_uint(value(i));
      } else {
        result.words[i] = pack<T>(value(2 * i), value(2 * i + 1));
      }
    }
    return result;
  }

  __device__ void store(void* target) const { *static_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]}; }

  /// `i` must be known at compile time, or the vector leaves its registers.
  __device__ float operator[](int i) const {
    if constexpr (kSize == 4) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack<T>(words[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    }
  }
};

}  // namespace verglas::gpu
