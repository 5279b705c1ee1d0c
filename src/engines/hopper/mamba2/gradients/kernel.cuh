// The gradients of B and C, and the terms of those of the steps. They sum over a group's heads, so a block walks the
// heads of one span and keeps the sums in registers. For side C, with `rows` = dY, `columns` = X, `own` = C and `other`
// = B:
//
//   R = e * (rows S)        dW = (rows columns') * L * d'        dC = sum(R) + sum(dW) other
//
// Side B is the transpose, so both need only sums along rows. A span's token pairs are three blocks of 64 x 64, and
// each has a warpgroup. Those of the two diagonal blocks also have their chunk's R and result. The fourth warpgroup has
// the loading warp, and three warps for sum(S * E).
//
// For one slice and N = 128, the two sides together read 64 KB from memory and 112 KB from L2, and their MMAs take 1800
// cycles. A side takes about 3000: a diagonal block's warpgroup has no registers to start one MMA during another.
// The roles' loops nearly fill the 32 KB of the instruction cache. Beyond that, the kernel takes twice the time.
#pragma once

#include "device/unroll.cuh"
#include "device/vector.cuh"
#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/gradients/shared.cuh"
#include "engines/hopper/mamba2/pairs.cuh"

namespace verglas::hopper::mamba2 {
namespace gradients {

/// Eight values of W = C B', as they are kept between their uses. They may be beyond the range of float16.
using Scores = gpu::Vector<gpu::bf16>;

constexpr int kThreads = 4 * kWarpgroupThreads, kOverlapWarps = 3;
/// The named barrier at which the warpgroup of the off-diagonal block hands over its dW.
constexpr int kHandOver = 3;

/// The chunk that has the rows of the off-diagonal block.
__device__ inline int across_chunk() { return block_side() == kSideC ? 1 : 0; }

/// Takes a role through the block's tasks. Each of its three functions gets a full stage, which is released after it.
template <class Role>
__device__ void consume(const GradientParams& a, Shared& shared, Role& role) {
  const Extents& sizes = a.prepared.sizes;
  PipelineState<kStages> at;
  const auto release = [&] {
    shared.pipeline.empty[at].arrive_as_warp();
    at.advance();
  };
  for (;;) {
    shared.pipeline.consumer_wait(at);
    const Task& task = shared.tasks[at.index];
    if (uniform(task.span) < 0) return;
    StepTerms* terms = a.terms.at(sizes, task.span, task.group * sizes.slices_per_group(), task.part) + block_side();
    role.start(shared.stages[at.index], task);
    release();
#pragma unroll 1
    for (int i = 0; i < sizes.slices_per_group(); ++i, terms += 2 * a.terms.column_parts) {
      shared.pipeline.consumer_wait(at);
      role.add_slice(shared.stages[at.index], shared.gates[at.index], *terms);
      release();
    }
    shared.pipeline.consumer_wait(at);
    role.finish(shared.stages[at.index], shared.tasks[at.index]);
    release();
  }
}

/// What the three warpgroups with MMAs share: one block of W, and of dW summed over the slices.
template <class T, int Tiles, bool HasRuns>
class PairBlock {
 protected:
  __device__ PairBlock(Shared& shared, int index)
      : scores_(&shared.scores[index][0][threadIdx.x % kWarpgroupThreads]), across_scales_(shared.across_scales) {}

  __device__ void start_scores(const SmemTile* own, const SmemTile* other) {
    Accumulators w;
    multiply_tiles<Tiles>(w, own, other);
    gpu::unrolled<kFragments>(
        [&](int j) { Scores::of([&](int e) { return w[8 * j + e]; }).store(scores_ + j * kWarpgroupThreads); });
    gpu::unrolled<8 * kFragments>([&](int i) { d_scores_[i] = 0; });
  }

  /// With `HasRuns`, the block's rows are the tokens `rows` of the span.
  __device__ void place_rows(Run rows) {
    const int token = rows.begin + kFragmentSize * warp_ + row_of(0) + lane_index() % 2 * 8;
    if constexpr (HasRuns) token_ = token < rows.end ? token % kChunk : -1;
  }

  /// Adds up each of the lane's two rows over its quad, and stores the sums by token of their chunk.
  __device__ void store_row_sums(float* by_token, int warp, LaneRows sums) const {
    // Odd lanes end up with the second row.
    const bool is_odd = lane_index() % 2 != 0;
    const float upper = sums[0], lower = sums[2];
    float sum = (is_odd ? lower : upper) + __shfl_xor_sync(gpu::kAllLanes, is_odd ? upper : lower, 1);
    sum += __shfl_xor_sync(gpu::kAllLanes, sum, 2);
    if (lane_index() % 4 < 2 && token_ >= 0)
      by_token[HasRuns ? token_ : kFragmentSize * warp + row_of(0) + (is_odd ? 8 : 0)] = sum;
  }

  __device__ Scores scores(int j) const { return Scores::load(scores_ + j * kWarpgroupThreads); }

  /// Rounds dW, and gives the scales that its rows took.
  __device__ LaneRows round_d_scores(FragmentRow& rounded) const {
    const LaneRows scales = row_scales<T, 8 * kFragments>([&](int i) { return d_scores_[i]; });
    gpu::unrolled<kFragments>(
        [&](int j) { round_fragment<T>(rounded[j], [&](int e) { return d_scores_[8 * j + e] * scales[e]; }); });
    return scales;
  }

  /// acc = a b'.
  template <int Count>
  __device__ static void multiply_tiles(Accumulators& acc, const SmemTile* a, const SmemTile* b) {
    wgmma_fence();
    gpu::unrolled<Count * kFragments>([&](int k) { wgmma<T>(acc, along_rows(a, k), along_rows(b, k), k > 0); });
    wgmma_commit();
    wgmma_wait<0>(acc);
  }

  uint4* scores_;
  float* across_scales_;
  int warp_ = warp_index() % 4;
  /// With `HasRuns`, the token whose sums this lane stores, or -1.
  int token_ = 0;
  Accumulators d_scores_;
};

/// The pairs with a token in each chunk. Their decay is a product of one factor for each token, neither above 1.
template <class T, int Tiles, bool HasRuns>
class Across : PairBlock<T, Tiles, HasRuns> {
  using Base = PairBlock<T, Tiles, HasRuns>;
  using Base::d_scores_, Base::warp_;

 public:
  __device__ explicit Across(Shared& shared) : Base(shared, 2) {}

  __device__ void start(const Stage& stage, const Task& task) {
    this->place_rows(task.run.in_chunk(across_chunk()));
    this->start_scores(stage.keys.own[across_chunk()], stage.keys.other[1 - across_chunk()]);
  }

  __device__ void add_slice(const Stage& stage, const Gates (&gates)[2], StepTerms& terms) {
    const int chunk = across_chunk();
    Accumulators raw;
    Base::template multiply_tiles<1>(raw, &stage.slice.rows[chunk], &stage.slice.columns[1 - chunk]);
    // A token of the first chunk decays to its end, and one of the second from its start.
    const float total = gates[0].total(), sign = chunk == 0 ? 1.0F : -1.0F;
    const LaneRows logs = rows_of(gates[chunk].log2_decays, warp_);
    const LaneRows decays = for_rows([&](int e) { return gpu::fast_exp2(chunk == 0 ? total - logs[e] : logs[e]); });
    const LaneRows row_steps = chunk == 0 ? rows_of(gates[0].steps, warp_) : LaneRows{1, 1};
    const LaneRows weights = for_rows([&](int e) { return decays[e] * row_steps[e]; });
    // Each lane computes the factors of two columns, and the fragments collect them.
    const float2 pair = reinterpret_cast<const float2*>(gates[1 - chunk].log2_decays)[lane_index()];
    const float2 steps = chunk == 0 ? float2{1, 1} : reinterpret_cast<const float2*>(gates[0].steps)[lane_index()];
    const float offset = chunk == 0 ? 0 : total;
    const float2 factors{gpu::fast_exp2(fmaf(sign, pair.x, offset)) * steps.x,
                         gpu::fast_exp2(fmaf(sign, pair.y, offset)) * steps.y};
    LaneRows sums{};
    gpu::unrolled<kFragments>([&](int j) {
      const LaneColumns columns = pair_as_columns(factors, j);
      const Scores w = this->scores(j);
      gpu::unrolled<8>([&](int e) {
        const float term = raw[8 * j + e] * columns[e];
        d_scores_[8 * j + e] += term * weights[e];
        sums.values[e / 2 % 2] += term * w[e];
      });
    });
    this->store_row_sums(terms.across, warp_, for_rows([&](int e) { return sums[e] * decays[e]; }));
  }

  __device__ void finish(Stage& stage, const Task& /*task*/) {
    FragmentRow rounded;
    const LaneRows scales = this->round_d_scores(rounded);
    if (kNeedsScales<T> && lane_index() % 4 == 0) {
      for (const int e : {0, 2}) this->across_scales_[kFragmentSize * warp_ + row_of(e)] = scales[e];
    }
    store_fragment_row(stage.keys.own[across_chunk()], warp_, rounded);
    fence_proxy_async();
    named_barrier_sync(kHandOver, 2 * kWarpgroupThreads);
  }
};

/// One chunk's rows of the result, and the pairs within that chunk.
template <class T, int Tiles, bool HasRuns>
class Within : PairBlock<T, Tiles, HasRuns> {
  using Base = PairBlock<T, Tiles, HasRuns>;
  using Base::d_scores_, Base::warp_;

 public:
  __device__ Within(const GradientParams& params, Shared& shared, int chunk)
      : Base(shared, chunk), target_(params.sides[block_side()].result), chunk_(chunk) {}

  __device__ void start(const Stage& stage, const Task& task) {
    this->place_rows(task.run.in_chunk(chunk_));
    if constexpr (HasRuns) is_first_run_ = uniform(task.run.begin) == 0;
    this->start_scores(stage.keys.own[chunk_], stage.keys.other[chunk_]);
    load_fragment_row(own_, stage.keys.own[chunk_], warp_);
    gpu::unrolled<32 * Tiles>([&](int i) { result_[i] = 0; });
    // Nothing has waited for those loads yet, and TMA overwrites the stage as soon as it is released.
    fence_proxy_async();
  }

  __device__ void add_slice(const Stage& stage, const Gates (&gates)[2], StepTerms& terms) {
    const bool is_side_b = block_side() == kSideB;
    const Gates& own = gates[chunk_];
    // e or f, over the whole span.
    const float beyond = chunk_ == across_chunk() ? gates[1 - chunk_].total() : 0;
    const LaneRows logs = rows_of(own.log2_decays, warp_);
    const LaneRows decays =
        for_rows([&](int e) { return gpu::fast_exp2((is_side_b ? own.total() - logs[e] : logs[e]) + beyond); });
    const LaneRows steps = is_side_b ? rows_of(own.steps, warp_) : LaneRows{1, 1};
    const LaneRows sums = add_state(stage, for_rows([&](int e) { return decays[e] * steps[e]; }));
    const LaneRows through_state = for_rows([&](int e) { return sums[e] * decays[e]; });
    Accumulators raw;
    Base::template multiply_tiles<1>(raw, &stage.slice.rows[chunk_], &stage.slice.columns[chunk_]);
    with_triangle(is_side_b, warp_, [&]<class Pairs>(std::type_identity<Pairs>) VERGLAS_INLINED {
      add_pairs(Pairs(own), raw, through_state, terms);
    });
  }

  __device__ void finish(Stage& stage, const Task& task) {
    SmemTile* tiles = stage.keys.own[chunk_];
    FragmentRow rounded;
    const LaneRows scales = this->round_d_scores(rounded);
    add_scores(rounded, scales, stage.keys.other[chunk_]);
    if (chunk_ == across_chunk()) {
      named_barrier_sync(kHandOver, 2 * kWarpgroupThreads);
      load_fragment_row(rounded, tiles, warp_);
      add_scores(rounded, kNeedsScales<T> ? rows_of(this->across_scales_, warp_) : LaneRows{1, 1},
                 stage.keys.other[1 - chunk_]);
    }
    gpu::unrolled<kFragments * Tiles>([&](int j) {
      round_fragment<T>(rounded[0], [&](int e) { return result_[8 * j + e]; });
      store_fragment(tiles, warp_, j, rounded[0]);
    });
    fence_proxy_async();
    named_barrier_sync(1 + chunk_, kWarpgroupThreads);
    if (threadIdx.x % kWarpgroupThreads != 0) return;
    gpu::unrolled<Tiles>(
        [&](int i) { target_.store(task.chunks[chunk_], task.group, (task.part * Tiles + i) * kTile, tiles + i); });
    tma_commit();
    tma_wait_read<0>();
  }

 private:
  /// result += weights * (rows S). Gives the lane's share of rowsum(own * (rows S)).
  __device__ LaneRows add_state(const Stage& stage, LaneRows weights) {
    const SmemTile* rows = &stage.slice.rows[chunk_];
    float sums[4] = {};
    gpu::unrolled<Tiles>([&](int tile) {
      Accumulators acc;
      const StateTile* state = &stage.slice.states[tile];
      if constexpr (std::is_same_v<T, gpu::bf16>) {
        wgmma_fence();
        gpu::unrolled<kFragments>([&](int k) { wgmma<T>(acc, along_rows(rows, k), across_rows(state, k), k > 0); });
        wgmma_commit();
        wgmma_wait<0>(acc);
      } else {
        // The states are bfloat16, and the other operand must be too.
        FragmentRow converted;
        gpu::unrolled<kFragments>([&](int k) {
          Values values;
          load_values<T>(values, rows, warp_, k);
          round_fragment<gpu::bf16>(converted[k], [&](int e) { return values[e]; });
        });
        wgmma_fence(converted);
        multiply<gpu::bf16>(acc, converted, state, false);
        wgmma_commit();
        wgmma_wait<0>(acc, converted);
      }
      gpu::unrolled<kFragments>([&](int j) {
        Fragment& own = own_[tile * kFragments + j];
        // Opaque, or the unpacked values would be kept for the whole loop over slices.
        gpu::make_opaque(own[0], own[1], own[2], own[3]);
        gpu::unrolled<8>([&](int e) {
          result_[32 * tile + 8 * j + e] += weights[e] * acc[8 * j + e];
          sums[e % 4] += element<T>(own, e) * acc[8 * j + e];
        });
      });
    });
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }

  /// Also stores the terms. `raw` is rows columns'.
  template <class Pairs>
  __device__ __forceinline__ void add_pairs(const Pairs& triangle, const Accumulators& raw, LaneRows through_state,
                                            StepTerms& terms) {
    constexpr bool kIsSideB = Pairs::kIsUpper;
    LaneRows pairs = kIsSideB ? LaneRows{} : through_state, off_diagonal{}, diagonal{};
    float skip = 0;
#pragma unroll
    for (int j = Pairs::kFirst; j < Pairs::kFirst + Pairs::kCount; ++j) {
      const Scores w = this->scores(j);
      Values decays;
      triangle.decays(decays, j);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float term = decays[e] * raw[8 * j + e];
        const bool is_off = j != Pairs::kWarp;
        if (Pairs::depth(j, e) >= 0)
          d_scores_[8 * j + e] += term * (triangle.row_factors[e] * (is_off ? triangle.row_decays[e] : 1));
        // The diagonal stays out of F, where its two sums would cancel.
        if (Pairs::depth(j, e) > 0) (is_off ? off_diagonal : pairs).values[e / 2 % 2] += term * w[e];
        if (Pairs::depth(j, e) == 0) diagonal.values[e / 2 % 2] = w[e] * raw[8 * j + e], skip += raw[8 * j + e];
      }
    }
    if constexpr (Pairs::kCount > 1)
      pairs = for_rows([&](int e) { return fmaf(off_diagonal[e], triangle.row_decays[e], pairs[e]); });
    // Side C has more work in each pair, so this sum falls to side B.
    if constexpr (kIsSideB) skip = gpu::lane_sum(skip);
    this->store_row_sums(terms.pairs + chunk_ * kChunk, Pairs::kWarp, pairs);
    this->store_row_sums(terms.singles + chunk_ * kChunk, Pairs::kWarp, kIsSideB ? through_state : diagonal);
    if (kIsSideB && lane_index() == 0) terms.add_skip(chunk_ * kFragments + Pairs::kWarp, is_first_run_, skip);
  }

  __device__ void add_scores(FragmentRow& rounded, LaneRows scales, const SmemTile* other) {
    scale_result(scales);
    wgmma_fence(result_, rounded);
    multiply<T>(result_, rounded, other, true);
    wgmma_commit();
    wgmma_wait<0>(result_, rounded);
    scale_result(inverse_of_scales(scales));
  }

  __device__ void scale_result(LaneRows scales) {
    if constexpr (kNeedsScales<T>) gpu::unrolled<32 * Tiles>([&](int i) { result_[i] *= scales[i]; });
  }

  const ChunkMap& target_;
  int chunk_;
  bool is_first_run_ = true;
  Fragment own_[Tiles * kFragments];
  float result_[32 * Tiles];
};

/// sum(S * E), over this side's half of the tiles.
template <int Tiles>
struct Overlap {
  __device__ void start(const Stage& /*stage*/, const Task& /*task*/) {}
  __device__ void finish(const Stage& /*stage*/, const Task& /*task*/) {}

  __device__ void add_slice(const Stage& stage, const Gates (& /*gates*/)[2], StepTerms& terms) {
    constexpr int kVectors = Tiles * sizeof(StateTile) / 2 / sizeof(uint4);
    const auto* own = reinterpret_cast<const uint4*>(stage.slice.states) + block_side() * kVectors;
    const auto* other = reinterpret_cast<const uint4*>(&stage.slice.other_states);
    float sums[2] = {};
#pragma unroll 1
    for (int i = threadIdx.x - 32; i < kVectors; i += 32 * kOverlapWarps) {
      const auto a = gpu::Vector<gpu::bf16>::load(own + i), b = gpu::Vector<gpu::bf16>::load(other + i);
      gpu::unrolled<8>([&](int e) { sums[e % 2] += a[e] * b[e]; });
    }
    const float sum = gpu::lane_sum(sums[0] + sums[1]);
    if (lane_index() == 0) terms.overlap[threadIdx.x / 32 - 1] = sum;
  }
};

template <class T, int Tiles, bool HasRuns>
__global__ void __launch_bounds__(kThreads, 1) mamba2_gradients(const __grid_constant__ GradientParams a) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = reinterpret_cast<Shared&>(memory);
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, 12 + kOverlapWarps);
    shared.met.init(2);
    fence_barrier_init();
  }
  sync_cluster();
  gpu::await_previous_kernel();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    setmaxnreg_dec<40>();
    if (warp_index() > 0) {
      Overlap<Tiles> role;
      consume(a, shared, role);
    } else if (HasRuns || elect_one()) {
      Loader<Tiles, HasRuns>(a, shared).run();
    }
  } else if (warpgroup == 1) {
    setmaxnreg_dec<104>();
    Across<T, Tiles, HasRuns> role(shared);
    consume(a, shared, role);
  } else {
    setmaxnreg_inc<184>();
    Within<T, Tiles, HasRuns> role(a, shared, warpgroup - 2);
    consume(a, shared, role);
  }
}

}  // namespace gradients

template <class T>
void launch_gradients(const Call& call, const GradientParams& params, int processors) {
  const gpu::Grid grid{.blocks = dim3(2 * std::min(params.tasks(), std::max(processors / 2, 1))),
                       .threads = gradients::kThreads,
                       .shared_bytes = sizeof(gradients::Shared),
                       .cluster = 2,
                       .starts_early = true};
  const bool is_wide = gradient_tiles(params.prepared.sizes) == 2;
  // Being ready for runs costs a tenth of the time, so calls without `seq_idx` have instances of their own.
  const auto kernel = [&]<bool HasRuns>() {
    return is_wide ? gradients::mamba2_gradients<T, 2, HasRuns> : gradients::mamba2_gradients<T, 1, HasRuns>;
  };
  const bool has_runs = params.prepared.resets != nullptr;
  gpu::launch(has_runs ? kernel.template operator()<true>() : kernel.template operator()<false>(), grid, call, params);
}

}  // namespace verglas::hopper::mamba2
