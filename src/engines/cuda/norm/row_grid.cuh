// How the norm's fast kernels address rows: as an [outer, inner] grid, which covers the slices of a projection.
#pragma once

#include "engines/cuda/norm/formulas.cuh"

namespace verglas::cuda_engine::norms {

struct Place {
  unsigned outer, inner;
};

/// One tensor. Strides are in bytes.
struct Rows {
  std::byte* data;
  int64_t outer, inner;

  template <class T>
  __device__ T* at(const Place& row) const {
    return reinterpret_cast<T*>(data + row.outer * outer + row.inner * inner);
  }
};

struct RowGrid {
  /// The axes before `split` are the outer ones.
  int split;
  Place size;

  __host__ __device__ unsigned count() const { return size.outer * size.inner; }
  __host__ __device__ Place place_of(unsigned row) const { return {row / size.inner, row % size.inner}; }
  /// With a null address if x is absent.
  Rows rows_of(const TensorView& x) const;
};

/// Refuses rows that are not whole, aligned vectors. The first input is x. Inputs and outputs may be absent.
std::variant<RowGrid, Refusal> find_row_grid(std::initializer_list<TensorSpec> inputs,
                                             std::initializer_list<TensorSpec> outputs);

}  // namespace verglas::cuda_engine::norms
