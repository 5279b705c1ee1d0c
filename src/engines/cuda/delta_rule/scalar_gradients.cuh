// The gradients of q, k, e and a scalar gate.
//
// A step's decay scales what flows across it: from the state or an earlier step, to the step itself, a later one or the
// next state. dg sums those terms alone, and takes the pairs' from scores that were never rounded to one plane.
#pragma once

#include "engines/cuda/delta_rule/gradients.cuh"

namespace verglas::cuda_engine::delta_rule {

template <int Planes>
class ScalarGradients {
 public:
  struct Shared {
    Square pairs;
    StepSums arriving, leaving, kept;
  };

  __device__ ScalarGradients(const Differentiation& chunk, Shared& shared) : chunk_(chunk), shared_(shared) {
    const ScoreGradients<Planes> scores(chunk.kept);
    unrolled<3>([&](int block) {
      const Factor<2> decays = pairs(kPairDecays, block);
      const auto decayed = [&](const Triangle& d, int least_apart) {
        return F(Block::of([&](int half, int i) {
          const bool inside = late_step(block, half) - early_step(block, i) >= least_apart;
          return inside ? d.blocks[block](half, i) * decays(half, i) : 0;
        }));
      };
      dp_[block] = decayed(scores.dp, 0);
      da_[block] = decayed(scores.da, 1);
    });
    if (warp() == kGateWarp) crossing_pairs_ = sum_crossing_pairs(scores);
  }

  __device__ KeyGradients tile(int j, Tile& k) {
    const Keys<false> x(chunk_.params, chunk_.reader, j);
    const StateGradients<Planes> from(chunk_.kept, j);
    KeyGradients d;
    unrolled<2>([&](int a) {
      d.dq.blocks[a] = from.d_qg.blocks[a].times_rows(steps(kBefore) + 16 * a);
      d.de.blocks[a] = from.d_eg.blocks[a].times_rows(steps(kBefore) + 16 * a);
      d.dk.blocks[a] = from.d_kr.blocks[a].times_rows(steps(kAfter) + 16 * a);
    });
    for_each_element([&](int r, int i) {
      arriving_[r] += x.q(r, i) * d.dq(r, i) + x.e(r, i) * d.de(r, i);
      leaving_[r] += x.k(r, i) * d.dk(r, i);
    });
    unrolled<4>([&](int i) { kept_[i] += from.overlap[i]; });

    const auto by_channel = [](const Tile& x, int a) { return F(x.blocks[a]).transposed(); };
    for_each_lower([&](int a, int b) {
      multiply_add(d.dq.blocks[a], dp_[a + b], by_channel(x.k, b));
      multiply_add(d.de.blocks[a], da_[a + b], by_channel(x.k, b));
      multiply_add(d.dk.blocks[b], dp_[a + b].transposed(), by_channel(x.q, a));
      multiply_add(d.dk.blocks[b], da_[a + b].transposed(), by_channel(x.e, a));
    });
    k = x.k;
    return d;
  }

  __device__ void offer() const {
    shared_.arriving.offer(arriving_);
    shared_.leaving.offer(leaving_);
    shared_.kept.offer(kept_);
  }

  __device__ void finish() const {
    if (warp() != kGateWarp) return;
    const Params& params = chunk_.params;
    const Reader& reader = chunk_.reader;
    const float arriving = shared_.arriving.total(lane()), leaving = shared_.leaving.total(lane());
    float dg = crossing_pairs_ + steps(kBefore)[kChunk - 1] * gpu::lane_sum(shared_.kept.total(lane()));
#pragma unroll 8
    for (int step = 0; step < kChunk; ++step) {
      const float later = __shfl_sync(gpu::kAllLanes, arriving, step);
      const float earlier = __shfl_sync(gpu::kAllLanes, leaving, step);
      dg += step >= lane() ? later : earlier;
    }
    char* row = chunk_.directory.rows[kDg][lane()];
    if (params.raw_gate) {
      const float input = reader.scalar_gate_input(), g = params.log_decay(input, reader.rate());
      const float2 d = row != nullptr ? undo_gate_activation(params, reader.rate(), input, g, dg) : float2{};
      const float d_rate = gpu::lane_sum(d.y), d_bias = gpu::lane_sum(d.x);
      if (lane() < 2) chunk_.parameters[lane() * params.sizes.v_heads] = lane() == 0 ? d_rate : d_bias;
      dg = d.x;
    }
    if (row != nullptr) params.rows[kDg].store_one(row, dg);
  }

 private:
  using F = Factor<Planes>;
  static constexpr int kGateWarp = 1;

  __device__ Factor<2> pairs(Pairs kind, int block) const {
    return Factor<2>::load(chunk_.kept.pairs + kind * kPairBytes, block);
  }
  __device__ const float* steps(PerStep which) const { return chunk_.kept.steps + which * kChunk; }

  // For step t = `lane()`, the sum of dP * P + dA * A over the pairs j < t <= i.
  __device__ float sum_crossing_pairs(const ScoreGradients<Planes>& scores) const {
    Triangle flows;
    unrolled<3>([&](int block) {
      const Factor<2> p = pairs(kPairReads, block), a = pairs(kPairErases, block);
      flows.blocks[block] = Block::of([&](int half, int i) {
        return scores.dp.blocks[block](half, i) * p(half, i) + scores.da.blocks[block](half, i) * a(half, i);
      });
    });
    Square& square = shared_.pairs;
    flows.store(square);
    __syncwarp();
    float down_column = 0, along_row = 0;
#pragma unroll 8
    for (int i = kChunk - 1; i >= 0; --i) {
      down_column += i > lane() ? square[i][lane()] : 0;
      square[i][lane()] = i > lane() ? down_column : 0;
    }
    __syncwarp();
    // Each lane starts at a column of its own, and so in a bank of its own.
#pragma unroll 8
    for (int j = 0; j < kChunk; ++j) along_row += square[lane()][(j + lane()) % kChunk];
    return along_row;
  }

  const Differentiation& chunk_;
  Shared& shared_;
  // Times the pairs' decays.
  F dp_[3], da_[3];
  float crossing_pairs_ = 0;
  Quad arriving_{}, leaving_{}, kept_{};
};

}  // namespace verglas::cuda_engine::delta_rule
