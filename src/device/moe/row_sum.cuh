// The sum of one token's rows, for dense rows of a 16-bit type.
#pragma once

#include "device/matmul/run.cuh"
#include "device/vector.cuh"

namespace verglas::moe {

/// The columns of one run for each lane of a warp.
constexpr int kWarpColumns = 32 * 8;

/// Writes `Runs` runs of y from `at` on, `kWarpColumns` apart. Each is the sum over j of row `row_of(j)` of x, in
/// float32 and in the order of j. A negative row adds nothing. Eight loads are in flight at once. `load` gives 16 bytes
/// of x.
template <class T, int Runs, class RowOf, class Load>
__device__ __forceinline__ void sum_rows(const matmul::Matrix& x, const matmul::Matrix& y, const matmul::Span& at,
                                         int count, RowOf row_of, Load load) {
  using gpu::unrolled;
  constexpr int kAtOnce = 8 / Runs, kRunBytes = kWarpColumns * sizeof(T);
  const std::byte* first = x.data + at.column * sizeof(T);
  const auto exists = [&](int run) { return at.column + run * kWarpColumns < at.end; };
  float sums[Runs][8] = {};
#pragma unroll 1
  for (int begin = 0; begin < count; begin += kAtOnce) {
    int rows[kAtOnce];
    unrolled<kAtOnce>([&](int j) { rows[j] = begin + j < count ? row_of(begin + j) : -1; });
    uint4 terms[8] = {};
    unrolled<8>([&](int n) {
      const int row = rows[n / Runs], run = n % Runs;
      if (row >= 0 && exists(run))
        terms[n] = load(reinterpret_cast<const uint4*>(first + row * x.row_stride + run * kRunBytes));
    });
    unrolled<8>([&](int n) {
      const auto term = gpu::Vector<T>::load(&terms[n]);
      unrolled<8>([&](int i) { sums[n % Runs][i] += term[i]; });
    });
  }
  unrolled<Runs>([&](int run) {
    if (exists(run))
      gpu::Vector<T>::of([&](int i) { return sums[run][i]; }).store(matmul::address_of<true>(y, at) + run * kRunBytes);
  });
}

}  // namespace verglas::moe
