// Tensors as kernel arguments, for operands whose dtype is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "verglas/tensor.h"

namespace verglas::gpu {

template <class T>
__host__ __device__ constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

__device__ inline int64_t clamp(int64_t x, int64_t least, int64_t most) { return min(max(x, least), most); }

/// The address, dtype and strides of a tensor of up to `Rank` axes. Axes that it lacks have stride 0.
template <int Rank>
struct Tensor {
  void* data = nullptr;
  int64_t strides[Rank] = {};
  DType dtype = DType::none;

  Tensor() = default;
  explicit Tensor(const TensorView& view) : data(view.data), dtype(view.dtype) {
    for (int axis = 0; axis < view.rank(); ++axis) strides[axis] = view.strides[axis];
  }

  __host__ __device__ explicit operator bool() const { return dtype != DType::none; }

  /// In elements. Indices that are left out are 0.
  template <class... Index>
  __host__ __device__ int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    int axis = 0;
    int64_t sum = 0;
    ((sum += static_cast<int64_t>(index) * strides[axis++]), ...);
    return sum;
  }

  template <class T>
  __host__ __device__ T* as() const {
    return static_cast<T*>(data);
  }

  /// An element of a bfloat16, float16 or float32 tensor.
  __device__ float load(int64_t offset) const {
    if (dtype == DType::float32) return as<float>()[offset];
    return dtype == DType::bfloat16 ? __bfloat162float(as<__nv_bfloat16>()[offset])
                                    : __half2float(as<__half>()[offset]);
  }

  __device__ void store(int64_t offset, float value) const {
    if (dtype == DType::float32) {
      as<float>()[offset] = value;
    } else if (dtype == DType::bfloat16) {
      as<__nv_bfloat16>()[offset] = __float2bfloat16(value);
    } else {
      as<__half>()[offset] = __float2half(value);
    }
  }

  template <class... Index>
  __device__ float at(Index... index) const {
    return load(offset(index...));
  }

  /// An element of an int32 or int64 tensor.
  template <class... Index>
  __device__ int64_t index_at(Index... index) const {
    return dtype == DType::int32 ? as<int32_t>()[offset(index...)] : as<int64_t>()[offset(index...)];
  }
};

/// Where one sequence lies in a [B,T,...] tensor.
struct Sequence {
  int64_t batch, begin, end;
};

/// Sequence n: row n of the batch, or the tokens between two of `cu_seqlens`, clamped into the tensor.
__device__ inline Sequence sequence_at(const Tensor<1>& cu_seqlens, int64_t n, int64_t tokens) {
  if (!cu_seqlens) return {n, 0, tokens};
  const int64_t begin = clamp(cu_seqlens.index_at(n), 0, tokens);
  return {0, begin, clamp(cu_seqlens.index_at(n + 1), begin, tokens)};
}

}  // namespace verglas::gpu
