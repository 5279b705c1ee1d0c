// What the reference kernels of this family share.
#pragma once

#include "engines/reference/engine.h"
#include "host/indices.h"
#include "ops/matmul/matrix.h"
#include "verglas/ops/glu.h"
#include "verglas/ops/hadamard.h"
#include "verglas/ops/matmul.h"

namespace verglas::reference {

/// One element, dequantised.
double value_at(const matmul::Matrix& m, int64_t batch, int64_t row, int64_t column);

/// The expert of each of `rows` rows, or -1 past the last offset. Without offsets it is 0.
std::vector<int64_t> experts_of_rows(const TensorView& offsets, int64_t rows);

/// For each of the `count` rows of a result, the row of x that it holds, or -1 for zeros. Each expert is padded to a
/// multiple of `block`. Writes `padded_offsets` if that is present.
std::vector<int64_t> source_rows(const TensorView& offsets, int64_t rows, int64_t block, int64_t count,
                                 const TensorView& padded_offsets);

/// x[index...], or 1 if x is absent.
template <class... Index>
double factor_at(const TensorView& x, Index... index) {
  return x ? host::at(x, index...) : 1;
}

void add_factors(std::vector<Kernel>& kernels);
void add_formats(std::vector<Kernel>& kernels);
void add_glu(std::vector<Kernel>& kernels);

}  // namespace verglas::reference
