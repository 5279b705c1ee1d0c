// The producer warpgroup. For each slice it turns the gates into the factors of the tokens, and W into the scores,
// W * L * d' + D I. A reverse scan needs their transpose, so only the stores know the direction.
//
// It computes a step in registers before the step's stage is free, and holds that stage only for the stores.
#pragma once

#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/scan/shared.cuh"
#include "engines/hopper/mamba2/scan/values.cuh"

namespace verglas::hopper::mamba2::scan {

template <class T, class Shared>
class Producer {
 public:
  __device__ Producer(const ScanParams& params, Shared& shared)
      : a_(params),
        shared_(shared),
        warp_(warp_index() % 4),
        group_(Slice::of_consumer(params.prepared.sizes, 0).group) {
    gpu::unrolled<kSlicesPerBlock>([&](int i) {
      const int head = Slice::of_consumer(a_.prepared.sizes, i).head;
      skips_[i] = a_.skip && !a_.has_skip_for_each_channel() ? a_.skip.at(head) : 0;
    });
    gpu::unrolled<3>([&](int i) {
      const auto [row, column] = RawScores::block(warp_, min(4 * i + lane_index() / 8, RawScores::kShare - 1));
      offsets_[i] = swizzled(8 * (a_.reverse ? column : row) + lane_index() % 8, a_.reverse ? row : column);
    });
  }

  __device__ void run() {
    typename Shared::ListState listed;
    typename Shared::State at;
    shared_.list.consumer_wait(listed);
    // A step is stored while the next one's loads are in flight.
    for (bool ends = start_loads(shared_.listed_steps[0]); !ends; at.advance()) {
      compute(shared_.gates[listed.index]);
      Barrier& released = shared_.list.empty[listed];
      listed.advance();
      shared_.list.consumer_wait(listed);
      ends = start_loads(shared_.listed_steps[listed.index]);
      store(at);
      released.arrive_as_warp();
    }
    shared_.pipeline.producer_acquire(at);
    shared_.pipeline.full[at].arrive_as_warp();
  }

 private:
  static constexpr int kBarrier = 1;
  /// A lane's part of its warp's share of a triangle.
  using Share = float2[RawScores::kShare];

  /// Returns whether the step is the last.
  __device__ bool start_loads(const Step& step) {
    int load_count = step.load_count, size = step.chunk.size, chunk_index = step.chunk_index, offset = step.offset;
    // One trip to shared memory, and not one for each branch.
    gpu::make_opaque(load_count, size, chunk_index, offset);
    if constexpr (Shared::kResults) {
      RawScores& raw_scores = a_.raw_scores_of(chunk_index, group_);
      if (size > 0) offset < 0 ? load_raw_scores(raw_scores) : load_raw_scores_of_run(raw_scores, offset, size);
    }
    return load_count == Step::kEnd;
  }

  __device__ void load_raw_scores(const RawScores& raw_scores) {
    const float2* first = &raw_scores.shares[warp_][0][lane_index()];
    gpu::unrolled<RawScores::kShare>([&](int i) { w_[i] = __ldcg(first + 32 * i); });
    if constexpr (kNeedsScales<T>) largest_raw_score_ = __ldcg(&raw_scores.largest);
  }

  /// A run has a square on the diagonal of its chunk's W.
  __device__ void load_raw_scores_of_run(RawScores& raw_scores, int offset, int size) {
    const int lane = gpu::opaque_thread_index() % 32;
    float largest = 0;
    gpu::unrolled<RawScores::kShare>([&](int i) {
      const RawScores::Block at = RawScores::block(warp_, i);
      const int row = 8 * at.row + lane / 4, first = 8 * at.column + lane % 4 * 2;
      const auto element = [&](int column) {
        return column <= row && row < size ? raw_scores.element(offset + row, offset + column) : 0;
      };
      w_[i] = {element(first), element(first + 1)};
      largest = fmaxf(largest, finite_magnitude(w_[i]));
    });
    if constexpr (kNeedsScales<T>) largest_raw_score_ = largest_in_warpgroup(largest, shared_.largest, kBarrier);
  }

  /// A step without tokens computes garbage, which nothing reads.
  __device__ void compute(const Gates (&gates)[kSlicesPerBlock]) {
    float scales[kSlicesPerBlock];
    gpu::unrolled<kSlicesPerBlock>([&](int i) { scales[i] = scale_of_scores(gates[i], skips_[i]); });
    compute_factors(gates[own_slice()], own_slice() == 0 ? scales[0] : scales[1]);
    if constexpr (Shared::kResults) {
      gpu::unrolled<kSlicesPerBlock>([&](int i) { compute_scores(scores_[i], gates[i], skips_[i], scales[i]); });
    }
  }

  /// In float16, from a bound that leaves out the decays.
  __device__ float scale_of_scores(const Gates& gates, float skip) const {
    if constexpr (!kNeedsScales<T> || !Shared::kResults) return 1;
    return scale_for<15>(
        fmaf(largest_raw_score_, largest_in_warp(finite_magnitude(gates.lane_pair().steps)), fabsf(skip)));
  }

  // Two warps have the factors of a slice: one has `in`, and the other `out`.
  __device__ int own_slice() const { return warp_ / 2; }
  __device__ bool has_in() const { return warp_ % 2 == 0; }

  __device__ void compute_factors(const Gates& gates, float scale_of_scores) {
    const GatePair pair = gates.lane_pair();
    const float2 factors = has_in() == a_.reverse ? pair.from_start() : pair.to_end(gates.total());
    // In float16 `in` stays below 1, so that in * X fits as well as X does.
    scale_ = !kNeedsScales<T> ? 1
             : has_in()       ? scale_for<0>(largest_in_warp(finite_magnitude(factors)))
                              : scale_of_scores;
    const float2 scaled{factors.x * scale_, factors.y * scale_};
    factors_ = has_in() ? as_scaling<T>(scaled) : scaled;
    decay_ = gpu::fast_exp2(gates.total());
  }

  /// All four warps run this code. With an instance for each, the kernel's loops would overflow the instruction cache.
  __device__ __forceinline__ void compute_scores(uint32_t (&rounded)[RawScores::kShare], const Gates& gates, float skip,
                                                 float scale) const {
    const auto masked = [&](float score, int e) {
      const int depth = row_of(e) - column_of(e);
      return depth > 0 ? score : depth == 0 ? score + skip * scale : 0;
    };
    const auto column = [&](int i) {
      const auto [logs, steps] = gates.pair(4 * RawScores::block(warp_, i).column + lane_index() % 4);
      return GatePair{logs, {steps.x * scale, steps.y * scale}};
    };
    const GatePair first = column(0), second = column(RawScores::kShare - 1);
    gpu::unrolled<RawScores::kShare>([&](int i) {
      const float log = gates.log2_decays[8 * RawScores::block(warp_, i).row + row_of(0)];
      const auto [logs, steps] = RawScores::is_in_first_column(warp_, i) ? GatePair(first) : GatePair(second);
      float2 scores{gpu::fast_exp2(log - logs.x) * steps.x * w_[i].x, gpu::fast_exp2(log - logs.y) * steps.y * w_[i].y};
      if (RawScores::is_on_diagonal(i)) scores = {masked(scores.x, 0), masked(scores.y, 1)};
      rounded[i] = gpu::pack<T>(scores.x, scores.y);
    });
  }

  __device__ void store(typename Shared::State at) const {
    shared_.pipeline.producer_acquire(at);
    Factors& factors = shared_.factors[at.index][own_slice()];
    (has_in() ? factors.in : factors.out).lane_pair() = factors_;
    if (lane_index() == 0 && has_in()) factors.decay = decay_ * scale_;
    if (kNeedsScales<T> && lane_index() == 0) (has_in() ? factors.update_scale : factors.score_scale) = scale_;
    if constexpr (Shared::kResults) {
      a_.reverse ? store_scores<true>(at.index) : store_scores<false>(at.index);
      fence_proxy_async();
    }
    shared_.pipeline.full[at].arrive_as_warp();
  }

  template <bool Transposed>
  __device__ __forceinline__ void store_scores(int stage) const {
    gpu::unrolled<kSlicesPerBlock>([&](int slice) {
      const uint32_t tile = shared_address(&shared_.stages[stage].scores[slice]), *x = scores_[slice];
      stmatrix<Transposed>(tile + offsets_[0], {x[0], x[1], x[2], x[3]});
      stmatrix<Transposed>(tile + offsets_[1], {x[4], x[5], x[6], x[7]});
      store_one_matrix<Transposed>(tile + offsets_[2], x[8]);
    });
  }

  template <bool Transposed>
  __device__ static void store_one_matrix(uint32_t row_address, uint32_t x) {
    if constexpr (Transposed) {
      asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row_address), "r"(x) : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(row_address), "r"(x) : "memory");
    }
  }

  const ScanParams& a_;
  Shared& shared_;
  int warp_, group_;
  /// D, unless the consumers apply it.
  float skips_[kSlicesPerBlock];
  /// The rows of a tile that this lane names in each of its three stores.
  uint32_t offsets_[3];

  // A step's inputs.
  Share w_ = {};
  float largest_raw_score_ = 0;
  // Its results.
  uint32_t scores_[kSlicesPerBlock][RawScores::kShare] = {};
  float2 factors_{};
  float decay_ = 0, scale_ = 1;
};

}  // namespace verglas::hopper::mamba2::scan
