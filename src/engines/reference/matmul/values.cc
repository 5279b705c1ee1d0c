#include "engines/reference/matmul/values.h"

namespace verglas::reference {

double value_at(const matmul::Matrix& m, int64_t batch, int64_t row, int64_t column) {
  if (!m.is_scaled()) return host::load({m.address(batch, row, column), {.dtype = m.dtype}}, 0);
  const double element = m.element(batch, row, column);
  return element * m.scale(batch, row, column) / m.norm(batch, row);
}

std::vector<int64_t> experts_of_rows(const TensorView& offsets, int64_t rows) {
  std::vector<int64_t> experts(rows, offsets ? -1 : 0);
  int64_t row = 0;
  for (int64_t e = 0; offsets && e < offsets.shape[0]; ++e) {
    for (; row < std::min(host::index_at(offsets, e), rows); ++row) experts[row] = e;
  }
  return experts;
}

std::vector<int64_t> source_rows(const TensorView& offsets, int64_t rows, int64_t block, int64_t count,
                                 const TensorView& padded_offsets) {
  const std::vector<int64_t> experts = experts_of_rows(offsets, rows);
  std::vector<int64_t> sources;
  int64_t row = 0;
  for (int64_t e = 0; e < (offsets ? offsets.shape[0] : 1); ++e) {
    for (; row < rows && experts[row] == e; ++row) sources.push_back(row);
    while (std::ssize(sources) % block != 0) sources.push_back(-1);
    if (padded_offsets) host::put(padded_offsets, static_cast<double>(sources.size()), e);
  }
  sources.resize(count, -1);
  return sources;
}

}  // namespace verglas::reference
