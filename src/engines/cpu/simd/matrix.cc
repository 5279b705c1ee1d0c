#include "engines/cpu/simd/matrix.h"

#include "engines/cpu/simd/rows.h"

namespace verglas::cpu::VERGLAS_ISA::dense {
namespace {

// A tile's accumulators, a row of b and one element of a fill the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(Matrix c, Left a, Matrix b, int64_t depth, const float* keep) {
  Vec acc[Rows][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int row = i / Vectors, vector = i % Vectors;
    acc[row][vector] = keep != nullptr ? keep[row] * load(c[row] + vector * kLanes) : Vec{};
  }
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = i / Vectors, vector = i % Vectors;
      acc[row][vector] += a.data[row * a.row_stride + k * a.column_stride] * load(b[k] + vector * kLanes);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) store(c[i / Vectors] + i % Vectors * kLanes, acc[i / Vectors][i % Vectors]);
}

// Covers the rows with the tallest tiles that fit. The panel of b stays in the first-level cache meanwhile.
template <int Vectors, int Rows = kTileRows>
void multiply_panel(Matrix c, Left a, Matrix b, int64_t rows, int64_t depth, const float* keep) {
  // Two tiles of 4 rows keep the multipliers busier than one of 6 and one of 2.
  for (; rows >= Rows && (Rows != 6 || rows != 8); rows -= Rows) {
    multiply_tile<Rows, Vectors>(c, a, b, depth, keep);
    c = c.from(Rows);
    a.data += Rows * a.row_stride;
    if (keep != nullptr) keep += Rows;
  }
  if constexpr (Rows > 1) multiply_panel<Vectors, Rows == 6 ? 4 : Rows / 2>(c, a, b, rows, depth, keep);
}

template <int Vectors>
void multiply_columns(Matrix c, Left a, Matrix b, Gemm size, const float* keep, int64_t column) {
  for (; column + Vectors * kLanes <= padded(size.columns); column += Vectors * kLanes) {
    multiply_panel<Vectors>(c.from(0, column), a, b.from(0, column), size.rows, size.depth, keep);
  }
  if constexpr (Vectors > 1) multiply_columns<Vectors / 2>(c, a, b, size, keep, column);
}

template <int Vectors>
void add_columns(float* row, const float* weights, int64_t weight_stride, Matrix x, int64_t count, int64_t columns,
                 int64_t column) {
  for (; column + Vectors * kLanes <= padded(columns); column += Vectors * kLanes) {
    Vec acc[Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) acc[i] = load(row + column + i * kLanes);
    for (int64_t j = 0; j < count; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < Vectors; ++i) acc[i] += weights[j * weight_stride] * load(x[j] + column + i * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) store(row + column + i * kLanes, acc[i]);
  }
  if constexpr (Vectors > 1) add_columns<Vectors / 2>(row, weights, weight_stride, x, count, columns, column);
}

// A square of kLanes. Interleaving the rows of its halves, log2 kLanes times over, transposes it.
template <size_t... Lane>
void transpose_square(Matrix to, Matrix from, std::index_sequence<Lane...> /*lanes*/) {
  constexpr int kHalf = kLanes / 2;
  Vec rows[kLanes] = {load(from[Lane])...};
#pragma GCC unroll 4
  for (int size = 1; size < kLanes; size *= 2) {
    const Vec before[kLanes] = {rows[Lane]...};
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      const Vec upper = before[i], lower = before[i + kHalf];
      rows[2 * i] = __builtin_shufflevector(upper, lower, (Lane / 2 + Lane % 2 * kLanes)...);
      rows[2 * i + 1] = __builtin_shufflevector(upper, lower, (kHalf + Lane / 2 + Lane % 2 * kLanes)...);
    }
  }
  (store(to[Lane], rows[Lane]), ...);
}

}  // namespace

void multiply(Matrix c, Left a, Matrix b, Gemm size, const float* keep) {
  multiply_columns<kTileVectors>(c, a, b, size, keep, 0);
}

void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  const int64_t whole_rows = rows / kLanes * kLanes, whole_columns = columns / kLanes * kLanes;
  for (int64_t i = 0; i < whole_rows; i += kLanes) {
    for (int64_t j = 0; j < whole_columns; j += kLanes)
      transpose_square(to.from(j, i), from.from(i, j), std::make_index_sequence<kLanes>{});
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to[j][i] = from[i][j];
  }
}

void add_rows(float* row, const float* weights, int64_t weight_stride, Matrix x, int64_t count, int64_t columns) {
  add_columns<8>(row, weights, weight_stride, x, count, columns, 0);
}

float dot(const float* a, const float* b, int64_t count) {
  Vec even{}, odd{};
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    even += load(a + i) * load(b + i);
    if (i + kLanes < count) odd += load(a + i + kLanes) * load(b + i + kLanes);
  }
  return sum(even + odd);
}

void read_row(float* row, const TensorView& x, int64_t a, int64_t b, int64_t c) {
  store(row + padded(x.shape[3]) - kLanes, Vec{});
  load_row(row, x, host::offset_of(x, a, b, c), x.strides[3], x.shape[3]);
}

void prefetch_row(const TensorView& x, int64_t a, int64_t b, int64_t c) {
  if (!x || b >= x.shape[1]) return;
  const int64_t size = x.dtype == DType::float32 ? 4 : 2,
                bytes = x.rank() == 4 && x.strides[3] == 1 ? x.shape[3] * size : 1;
  const std::byte* row = x.as<std::byte>() + host::offset_of(x, a, b, c) * size;
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(row + i, 0, 2);
}

void write_row(const float* row, const TensorView& x, int64_t a, int64_t b, int64_t c) {
  store_row(row, x, host::offset_of(x, a, b, c), x.strides[3], x.shape[3]);
}

void read_state(Matrix state, const TensorView& x, int64_t n, int64_t head, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) x ? read_row(state[i], x, n, head, i) : fill_row(state[i], columns, 0);
}

void write_state(Matrix state, const TensorView& x, int64_t n, int64_t head) {
  for (int64_t i = 0; x && i < x.shape[2]; ++i) write_row(state[i], x, n, head, i);
}

}  // namespace verglas::cpu::VERGLAS_ISA::dense
