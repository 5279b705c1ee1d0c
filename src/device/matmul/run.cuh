// A run: the adjacent values of one row that one lane holds. Neighbouring lanes hold neighbouring runs.
//
// `Dense` promises that rows are contiguous and aligned, and that a run is never cut short by the end of one.
#pragma once

#include "device/math.cuh"
#include "device/predicated.cuh"
#include "device/tensor.cuh"
#include "device/unroll.cuh"
#include "ops/matmul/matrix.h"

namespace verglas::matmul {

using gpu::repeat, gpu::unrolled, gpu::with_constant;

template <int W>
struct Run {
  float v[W] = {};

  __device__ float& operator[](int i) { return v[i]; }
  __device__ float operator[](int i) const { return v[i]; }
};

/// Calls `use` with a value of the 16-bit type.
template <class Use>
__device__ __forceinline__ void with_half_type(DType dtype, Use use) {
  if (dtype == DType::bfloat16) {
    use(gpu::bf16{});
  } else {
    use(gpu::fp16{});
  }
}

/// `vec(i)` gives the run's i-th 16 bytes.
template <int W, class Load>
__device__ __forceinline__ Run<W> unpack_run(DType dtype, Load vec) {
  Run<W> x;
  const auto unpack = [&]<int Vectors>(auto take) {
    unrolled<Vectors>([&](int i) {
      const uint4 bits = vec(i);
      const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
      unrolled<4>([&](int j) { take(4 * i + j, words[j]); });
    });
  };
  if (dtype == DType::float32) {
    unpack.template operator()<W / 4>([&](int i, uint32_t word) { x[i] = __uint_as_float(word); });
    return x;
  }
  with_half_type(dtype, [&]<class T>(T) {
    unpack.template operator()<W / 8>([&](int i, uint32_t word) {
      const float2 pair = gpu::unpack<T>(word);
      x[2 * i] = pair.x;
      x[2 * i + 1] = pair.y;
    });
  });
  return x;
}

/// Calls `put(i, bits)` with the run's i-th 16 bytes.
template <int W, class Put>
__device__ __forceinline__ void pack_run(DType dtype, const Run<W>& x, Put put) {
  const auto pack = [&]<int Vectors>(auto word) {
    unrolled<Vectors>(
        [&](int i) { put(i, make_uint4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3))); });
  };
  if (dtype == DType::float32) {
    pack.template operator()<W / 4>([&](int i) { return __float_as_uint(x[i]); });
    return;
  }
  with_half_type(dtype, [&]<class T>(T) {
    pack.template operator()<W / 8>([&](int i) { return gpu::pack<T>(x[2 * i], x[2 * i + 1]); });
  });
}

template <int W>
__device__ __forceinline__ void round_run(DType dtype, Run<W>& x) {
  if (dtype == DType::float32) return;
  with_half_type(dtype, [&]<class T>(T) {
    unrolled<W / 2>([&](int i) {
      const float2 pair = gpu::unpack<T>(gpu::pack<T>(x[2 * i], x[2 * i + 1]));
      x[2 * i] = pair.x;
      x[2 * i + 1] = pair.y;
    });
  });
}

/// Where a run starts in a matrix, and the column before which it ends.
struct Span {
  int64_t batch, row, column, end;
};

template <int W, bool Dense>
__device__ __forceinline__ bool is_vector(const Matrix& m, const Span& at) {
  return Dense || (m.dense_rows && at.column % W == 0 && at.column + W <= at.end);
}

/// Only the weights of a GEMM can be separately allocated, and those are never read as `Dense`.
template <bool Dense>
__device__ __forceinline__ std::byte* address_of(const Matrix& m, const Span& at) {
  if (!Dense) return m.address(at.batch, at.row, at.column);
  return m.data + at.batch * m.batch_stride + at.row * m.row_stride +
         (at.column >> m.encoding.packing()) * m.column_stride;
}

__device__ inline gpu::Tensor<1> element_of(const Matrix& m, std::byte* address) {
  gpu::Tensor<1> element;
  element.data = address;
  element.dtype = m.dtype;
  return element;
}

/// Of a float matrix. Values past the end are zero.
template <int W, bool Dense>
__device__ __forceinline__ Run<W> load_run(const Matrix& m, const Span& at) {
  std::byte* first = address_of<Dense>(m, at);
  if (is_vector<W, Dense>(m, at)) {
    return unpack_run<W>(m.dtype, [&](int i) { return reinterpret_cast<const uint4*>(first)[i]; });
  }
  Run<W> x;
  unrolled<W>([&](int i) {
    if (at.column + i < at.end) x[i] = element_of(m, first + i * m.column_stride).load(0);
  });
  return x;
}

template <int W, bool Dense>
__device__ __forceinline__ void store_run(const Matrix& m, const Span& at, const Run<W>& x, bool when = true) {
  std::byte* first = address_of<Dense>(m, at);
  if (is_vector<W, Dense>(m, at)) {
    pack_run(m.dtype, x, [&](int i, uint4 bits) { gpu::store_if(when, first + 16 * i, bits); });
    return;
  }
  if (!when) return;
  unrolled<W>([&](int i) {
    if (at.column + i < at.end) element_of(m, first + i * m.column_stride).store(0, x[i]);
  });
}

}  // namespace verglas::matmul
