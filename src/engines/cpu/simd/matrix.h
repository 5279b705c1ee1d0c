// Small float32 matrices in a thread's scratch memory, and their products.
#pragma once

#include "engines/cpu/simd/vector.h"
#include "host/elements.h"
#include "host/workspace_allocator.h"

namespace verglas::cpu::VERGLAS_ISA::dense {

/// Row-major, with rows of whole vectors.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  Matrix() = default;
  Matrix(float* data, int64_t stride) : data(data), stride(stride) {}
  /// An odd number of cache lines to a row spreads a column over all the sets of the cache.
  Matrix(WorkspaceAllocator& allocator, int64_t rows, int64_t columns) : stride(((columns + 15) / 16 | 1) * 16) {
    data = allocator.allocate<float>(rows * stride);
  }

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

/// The left factor of a product. Its elements are read one by one, so it may be a transpose.
struct Left {
  const float* data;
  int64_t row_stride, column_stride;
};

inline Left plain(Matrix x) { return {x.data, x.stride, 1}; }
inline Left transposed(Matrix x) { return {x.data, 1, x.stride}; }

struct Gemm {
  int64_t rows, depth, columns;
};

/// c = a b, or with `keep`, c = diag(keep) c + a b.
void multiply(Matrix c, Left a, Matrix b, Gemm size, const float* keep = nullptr);

/// to = from', where `from` has the given size.
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns);

/// row += sum over j < count of weights[j weight_stride] x[j].
void add_rows(float* row, const float* weights, int64_t weight_stride, Matrix x, int64_t count, int64_t columns);

float dot(const float* a, const float* b, int64_t count);

/// row[i] = function(i) for each vector of a row of `count` floats.
template <class Function>
void set_row(float* row, int64_t count, Function function) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, function(i));
}

inline void fill_row(float* row, int64_t count, float value) {
  set_row(row, count, [value](int64_t) { return splat(value); });
}

/// Reads x[a,b,c,:], and zeros the rest of the last vector.
void read_row(float* row, const TensorView& x, int64_t a, int64_t b, int64_t c);
/// Starts x[a,b,c] on its way to the cache, if there is such a row. The rows of a head are too far apart for the
/// processor to foresee.
void prefetch_row(const TensorView& x, int64_t a, int64_t b, int64_t c);
void write_row(const float* row, const TensorView& x, int64_t a, int64_t b, int64_t c);

/// state = x[n,head], or zero if x is absent.
void read_state(Matrix state, const TensorView& x, int64_t n, int64_t head, int64_t rows, int64_t columns);
/// Does nothing if x is absent.
void write_state(Matrix state, const TensorView& x, int64_t n, int64_t head);

}  // namespace verglas::cpu::VERGLAS_ISA::dense
