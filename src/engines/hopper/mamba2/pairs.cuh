// The decays between the tokens of one chunk, in the layout of a warpgroup's 64 x 64 accumulator.
#pragma once

#include "device/mamba2/prepared.cuh"
#include "device/unroll.cuh"
#include "engines/hopper/mamba2/splits.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::mamba2 {

/// The lane's rows, or its columns of a fragment, of 64 values in shared memory.
__device__ inline LaneRows rows_of(const float* values, int warp) {
  return for_rows([&](int e) { return values[kFragmentSize * warp + row_of(e)]; });
}
__device__ inline LaneColumns columns_of(const float* values, int fragment) {
  const auto* pairs = reinterpret_cast<const float2*>(values + kFragmentSize * fragment + column_of(0));
  const float2 low = pairs[0], high = pairs[4];
  return {low.x, low.y, high.x, high.y};
}

/// A warp's rows of L * d', or with `Upper` of its transpose. An element is `row_factors` times `decays`, and in a
/// fragment off the diagonal also times `row_decays`. There a decay is split at the edge of the warp's rows into two
/// factors, neither above 1, which spares half the exponentials.
///
/// The warp's number is a template argument, so that there are no branches between its fragments. Each fragment waits
/// for shared memory and then for exp2, and only the other fragments can hide that latency.
template <bool Upper, int Warp>
class Triangle {
 public:
  static constexpr bool kIsUpper = Upper;
  static constexpr int kWarp = Warp;
  /// The fragments that are not all zero.
  static constexpr int kFirst = Upper ? Warp : 0, kCount = Upper ? kFragments - Warp : Warp + 1;

  __device__ explicit Triangle(const Gates& gates)
      : row_factors(Upper ? rows_of(gates.steps, Warp) : LaneRows{1, 1}),
        gates_(gates),
        logs_(rows_of(gates.log2_decays, Warp)),
        edge_(gates.log2_decays[kFragmentSize * Warp + (Upper ? kFragmentSize - 1 : 0)]) {
    row_decays = for_rows([&](int e) { return kCount > 1 ? decay(logs_[e], edge_) : 1; });
  }

  /// Positive inside the triangle, 0 on the diagonal, and negative outside. It is a constant wherever it can be.
  __device__ static int depth(int fragment, int e) {
    const int blocks = 2 * (Warp - fragment) + e / 2 % 2 - e / 4;
    const int below = blocks != 0 ? blocks : row_of(e % 2) - column_of(e % 2);
    return Upper ? -below : below;
  }

  /// Without the rows' factors. Outside the triangle the values may be infinite.
  __device__ void decays(Values& x, int fragment) const {
    const LaneColumns logs = columns_of(gates_.log2_decays, fragment);
    const LaneColumns steps = Upper ? LaneColumns{1, 1, 1, 1} : columns_of(gates_.steps, fragment);
    assign(x, [&](int e) { return decay(fragment == Warp ? logs_[e] : edge_, logs[e]) * steps[e]; });
  }

  LaneRows row_factors, row_decays{};

 private:
  __device__ static float decay(float row, float column) { return gpu::fast_exp2(Upper ? column - row : row - column); }

  const Gates& gates_;
  LaneRows logs_;
  float edge_;
};

/// Calls `use(std::type_identity<Triangle<upper, warp>>)`.
template <class Use>
__device__ __forceinline__ void with_triangle(bool upper, int warp, const Use& use) {
  gpu::with_constant<0, 2 * kFragments - 1, 1>(kFragments * upper + warp, [&](auto code) VERGLAS_INLINED {
    use(std::type_identity<Triangle<(code() >= kFragments), code() % kFragments>>{});
  });
}

}  // namespace verglas::hopper::mamba2
