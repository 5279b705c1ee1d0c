// The quicker route for a block of 16 tokens whose gates are mild: exp(G[i] - G[j]) is split as exp(G[i]) exp(-G[j]),
// so one MMA serves all levels.
#pragma once

#include "engines/hopper/delta_rule/vector/decays.cuh"

namespace verglas::hopper::delta_rule {

class AnchoredDecays {
 public:
  /// Sums log2 of the decays down the tokens, on the tensor cores.
  __device__ explicit AnchoredDecays(const Values& logs) {
    Fragment by_token, lower, ones;
    round_fragment<gpu::fp16>(by_token, [&](int e) { return logs[e]; });
    round_fragment<gpu::fp16>(lower, [](int e) { return column_of(e) <= row_of(e) ? 1.0F : 0.0F; });
    round_fragment<gpu::fp16>(ones, [](int) { return 1.0F; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t early = gpu::transpose_8x8(by_token[2 * half]), late = gpu::transpose_8x8(by_token[2 * half + 1]);
      gpu::mma_16x8x16<gpu::fp16>(prefix_.halves[half], lower, early, late);
      gpu::mma_16x8x16<gpu::fp16>(total_.halves[half], ones, early, late);
    }
  }

  /// Whether both factors fit fp16, in all of the warp's channels. A NaN does not.
  __device__ bool is_mild() const {
    const auto fits = [&](int e) { return total_[e] >= -2 * kMiddle; };
    return __all_sync(gpu::kAllLanes, fits(0) && fits(1) && fits(4) && fits(5));
  }

  /// The factors of the later and the earlier token of a pair, and the decays over the whole block.
  __device__ void split(Fragment& later, Fragment& earlier, Decays<false>& decays) const {
    Values inverse;
    assign(decays.whole, [&](int e) { return gpu::fast_exp2(total_[e & 5]); });
    assign(decays.through, [&](int e) { return gpu::fast_exp2(prefix_[e]); });
    assign(inverse, [&](int e) { return gpu::fast_exp2(-prefix_[e]); });
    assign(decays.after, [&](int e) { return decays.whole[e] * inverse[e]; });
    round_fragment<gpu::fp16>(later, [&](int e) { return decays.through[e] * (1 << kMiddle); });
    round_fragment<gpu::fp16>(earlier, [&](int e) { return inverse[e] / (1 << kMiddle); });
  }

 private:
  // Both factors lie within 2 to the power of plus or minus this.
  static constexpr int kMiddle = 7;

  FragmentAccumulators prefix_, total_;
};

}  // namespace verglas::hopper::delta_rule
