// Power-of-two scaling that brings the rows of an accumulator into fp16's range.
//
// A row of the scan's accumulators is one value channel, and the channels do not interact, so each may have its own
// scale. Ordinary activations need none, and then only pay for the test.
#pragma once

#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// The scale of a row of zeros. An fp16 call also divides the state and the outputs by a scale, and they must stay
/// within float32's range.
template <class T>
constexpr float kLeastScale = std::is_same_v<T, gpu::fp16> ? 0x1p-30F : 0x1p-120F;

/// The scales of a lane's two rows: a true value is its row's scale times the scaled value.
template <class T>
class RowScale {
 public:
  /// Chooses scales for x. Each scaled row's absolute values sum to under 2^13. The entries of T and the factors that
  /// follow it are at most 2, so their products with the row fit fp16 too.
  template <int Count>
  __device__ explicit RowScale(const float (&x)[Count]) {
    float parts[4] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) parts[i % 4] += fabsf(x[i]);
    const LaneRows own = for_rows([&](int e) { return parts[e] + parts[e + 1]; });
    // Four lanes share a row. If each one's part fits, no shuffle is needed.
    is_one_ = __all_sync(gpu::kAllLanes, fits(own[0], kMostSum / 4) && fits(own[2], kMostSum / 4));
    if (__builtin_expect(is_one_, 1)) return;
    scales_ = for_rows([&](int e) {
      const float sum = gpu::lane_sum<4>(own[e]);
      return fits(sum, kMostSum) ? 1 : fmaxf(gpu::power_of_two_below(sum) / kScaledSum, kLeastScale<T>);
    });
  }

  /// True only if all of the warp's scales are 1.
  __device__ bool is_one() const { return is_one_; }

  /// From true values to scaled ones.
  template <int Count>
  __device__ void apply(float (&x)[Count]) const {
    if (__builtin_expect(!is_one_, 0))
      multiply_rows(x, for_rows([&](int e) { return gpu::inverse_power_of_two(scales_[e]); }));
  }
  template <int Count>
  __device__ void undo(float (&x)[Count]) const {
    if (__builtin_expect(!is_one_, 0)) multiply_rows(x, scales_);
  }

  /// `exponents` has an element for each of the warp's 16 rows.
  __device__ void store_exponents(uint8_t* exponents) const {
    if (lane_index() % 4 != 0) return;
    exponents[row_of(0)] = __float_as_uint(scales_[0]) >> 23;
    exponents[row_of(2)] = __float_as_uint(scales_[2]) >> 23;
  }

 private:
  static constexpr float kLeastSum = 0x1p-5F, kScaledSum = 0x1p10F, kMostSum = 0x1p13F;

  __device__ static bool fits(float sum, float most) { return sum >= kLeastSum && sum < most; }

  template <int Count>
  __device__ static void multiply_rows(float (&x)[Count], LaneRows factors) {
#pragma unroll
    for (int i = 0; i < Count; ++i) x[i] *= factors[i % 8];
  }

  LaneRows scales_{1, 1};
  bool is_one_;
};

/// Stands in for a `RowScale` where values are rounded to bfloat16, which has float32's range.
struct NoScale {
  template <int Count>
  __device__ void apply(float (& /*x*/)[Count]) const {}
  template <int Count>
  __device__ void undo(float (& /*x*/)[Count]) const {}
};

/// Scales x in place so that it can be rounded to T.
template <class T, int Count>
__device__ auto fit_to_range(float (&x)[Count]) {
  if constexpr (std::is_same_v<T, gpu::fp16>) {
    const RowScale<T> scale(x);
    scale.apply(x);
    return scale;
  } else {
    return NoScale{};
  }
}

}  // namespace verglas::hopper::delta_rule
