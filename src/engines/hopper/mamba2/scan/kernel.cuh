// The warp-specialised scan of Mamba-2, forward or in reverse. `Scan` in device/mamba2/passes.cuh has the equations,
// and docs/mamba2.md the notation. Forward, the queries are C, the keys B and the values X. In reverse, the queries are
// B, the keys C and the values dY. A prime transposes.
//
// A block takes two slices through one split of the tokens (see splits.cuh), a chunk of 64 tokens in each step. A slice
// is 64 channels of one head. Both are in one group, so they share the queries and keys. There are four warpgroups:
//
//   loader      one warp lists the steps and issues their TMA loads; a warp for each consumer stores its results
//   producer    computes W = queries keys' once, and from it each slice's scores, W * L * d'
//   consumers   two, each with the state of one slice in its accumulators
//
// A consumer computes everything transposed, with channels as rows. Its rounded state is then the register A operand of
// S queries'. X' is the A operand of the other two MMAs, and has the layout of Y', so D X' is added in registers.
//
// The budget of one step with N = 128: it reads 48 KB from L2, 16 of them from memory, and writes 16 KB. Sharing B and
// C between two slices keeps L2 from being the bound. The MMAs take 1536 cycles, and with TMA they move 224 KB through
// shared memory, which takes 1750. A step takes about 3000 cycles, bound by latency: the consumers and the producer's
// busiest warp each run one dependent chain, whose loads from shared memory queue behind the MMAs.
#pragma once

#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/pairs.cuh"
#include "engines/hopper/mamba2/scan/loader.cuh"
#include "engines/hopper/mamba2/scan/state.cuh"

namespace verglas::hopper::mamba2 {
namespace scan {

constexpr int kThreads = 4 * kWarpgroupThreads;

/// Chooses and stores the scales of this warp's rows of the scores. They come from a bound that leaves out the decays.
template <class Pairs>
__device__ __forceinline__ LaneRows scale_scores(PerToken& stored, const Accumulators& w, const Pairs& triangle) {
  const LaneRows steps = triangle.largest_steps();
  const LaneRows largest =
      largest_in_rows<8 * kFragments>([&](int i) { return Pairs::depth(i / 8, i % 8) >= 0 ? w[i] : 0; });
  const LaneRows scales = for_rows([&](int e) { return scale_for<12>(largest[e] * steps[e]); });
  if (lane_index() % 4 == 0) {
    for (const int e : {0, 2}) stored[kFragmentSize * Pairs::kWarp + row_of(e)] = scales[e];
  }
  return scales;
}

/// Stores this warp's 16 rows of the scores. `Pairs` is a `Triangle`, which gives the decays and the causal mask.
template <class T, class Pairs>
__device__ __forceinline__ void store_scores(SmemTile& scores, PerToken& stored_scales, const Accumulators& w,
                                             const Pairs& triangle) {
  LaneRows factors = triangle.row_factors;
  if constexpr (kNeedsScales<T>) {
    const LaneRows scales = scale_scores(stored_scales, w, triangle);
    factors = for_rows([&](int e) { return factors[e] * scales[e]; });
  }
  // Two loops, because the compiler cannot move a load from shared memory above a store to it.
  FragmentRow rounded;
#pragma unroll
  for (int j = Pairs::kFirst; j < Pairs::kFirst + Pairs::kCount; ++j) {
    Values decays;
    triangle.decays(decays, j);
    round_fragment<T>(rounded[j],
                      [&](int e) { return Pairs::depth(j, e) >= 0 ? w[8 * j + e] * decays[e] * factors[e] : 0; });
  }
#pragma unroll
  for (int j = Pairs::kFirst; j < Pairs::kFirst + Pairs::kCount; ++j)
    store_fragment(&scores, Pairs::kWarp, j, rounded[j]);
}

template <class Shared>
__device__ void store_factors(Shared& shared, int stage, bool reverse) {
  // A thread for each token of each slice computes `Scan`'s `in` and `out`.
  const int slice = threadIdx.x / kChunk % kSlicesPerBlock, token = threadIdx.x % kChunk;
  const Gates& gates = shared.gates[stage][slice];
  const float from_start = gpu::fast_exp2(gates.log2_decays[token]);
  const float to_end = gpu::fast_exp2(gates.total() - gates.log2_decays[token]) * gates.steps[token];
  shared.factors[stage][slice].in[token] = reverse ? from_start : to_end;
  shared.factors[stage][slice].out[token] = reverse ? to_end : from_start;
}

template <class T, class Shared>
__device__ void produce(const ScanParams& a, Shared& shared) {
  const int warp = warp_index() % 4;
  for (typename Shared::State state;; state.advance()) {
    shared.pipeline.consumer_wait(state);
    const bool ends = uniform(shared.steps[state.index].load_count) == Step::kEnd;
    if (uniform(shared.steps[state.index].chunk.size) > 0) {
      if constexpr (Shared::kResults) {
        auto& stage = shared.stages[state.index];
        Accumulators w;
        wgmma_fence();
        multiply_by_transpose<T>(w, stage.queries, stage.keys);
        wgmma_commit();
        store_factors(shared, state.index, a.reverse);
        wgmma_wait<0>(w);
        with_triangle(a.reverse, warp, [&]<class Pairs>(std::type_identity<Pairs>) VERGLAS_INLINED {
#pragma unroll 1
          for (int i = 0; i < kSlicesPerBlock; ++i)
            store_scores<T>(stage.scores[i], shared.score_scales[state.index][i], w,
                            Pairs(shared.gates[state.index][i]));
        });
        fence_proxy_async();
      } else {
        store_factors(shared, state.index, a.reverse);
      }
    }
    shared.prepared[state].arrive_as_warp();
    if (ends) return;
  }
}

/// Stores a consumer's results by TMA. One thread does this for each consumer, so that the proxy fence and the waits
/// for the other warps and for TMA are off the consumer's serial path.
template <class Shared>
__device__ void store_results(const ScanParams& a, Shared& shared, int index) {
  const Slice slice(a.prepared.sizes, index);
  int stored = 0;
  for (typename Shared::State state;; state.advance()) {
    shared.pipeline.consumer_wait(state);
    const Chunk chunk = shared.steps[state.index].chunk;
    if (shared.steps[state.index].load_count == Step::kEnd) return;
    shared.pipeline.consumer_release(state);
    if (chunk.size == 0) continue;
    shared.written[index].wait(stored++);
    fence_proxy_async();
    if (slice.exists) a.result.store(chunk, slice.head, slice.channel, &shared.results[index]);
    tma_commit();
    tma_wait_read<0>();
    shared.stored[index].arrive();
  }
}

template <class T, class Shared>
class Consumer {
 public:
  __device__ Consumer(const ScanParams& params, Shared& shared, int index)
      : a_(params), shared_(shared), index_(index), warp_(warp_index() % 4), slice_(params.prepared.sizes, index) {
    // Each warp fills the entries of its own rows.
    const int row = kFragmentSize * warp_ + lane_index() % kFragmentSize, channel = slice_.channel + row;
    const bool skips = a_.skip && channel < a_.prepared.sizes.head_size;
    if (lane_index() < kFragmentSize) shared.skips[index][row] = skips ? a_.skip.at(slice_.head, channel) : 0;
    __syncwarp();
    state_.clear();
  }

  __device__ void run() {
    for (typename Shared::State at;; at.advance()) {
      // The producer has waited for the loads.
      shared_.prepared.wait(at);
      const Step& step = shared_.steps[at.index];
      const int load_count = uniform(step.load_count), size = uniform(step.chunk.size),
                saved_span = uniform(step.saved_span);
      const bool stores = max(step.stores[0].slot, step.stores[1].slot) >= 0 && slice_.exists;
      if (load_count != Step::kKeep) {
        if (load_count == Step::kEnd) return;
        load_state(step.load, load_count);
      }
      if (size > 0) advance(at.index, slice_.exists ? saved_span : -1);
      if (stores) store_state(step.stores);
      shared_.pipeline.empty[at].arrive_as_warp();
    }
  }

 private:
  static constexpr int kTiles = Shared::kTiles;

  /// Where the workspace has this slice's state at the end of a subsplit (see splits.cuh).
  __device__ float4* subsplit(int slot) const {
    const Extents& sizes = a_.prepared.sizes;
    return a_.subsplits + (int64_t{slot} * sizes.heads * sizes.row_tiles + slice_.index) * (kTiles * kTile * kTile / 4);
  }
  __device__ float& subsplit_log2_decay(int slot) const {
    return a_.subsplit_log2_decays[int64_t{slot} * a_.prepared.sizes.heads + slice_.head];
  }

  __device__ void load_state(Place first, int count) {
    state_.clear();
    log2_decay_ = 0;
    if (count > 0 && first.states == kInitial)
      return state_.load(a_.states[kInitial], first.slot, a_.prepared.sizes, slice_);
#pragma unroll 1
    for (int slot = first.slot; slot < first.slot + count; ++slot)
      state_.merge(subsplit(slot), gpu::fast_exp2(subsplit_log2_decay(slot)));
  }

  __device__ void store_state(const Place (&places)[2]) {
#pragma unroll 1
    for (const Place& place : places) {
      if (place.slot < 0) continue;
      if (Shared::kResults || place.states != kSubsplits) {
        state_.store(a_.states[place.states], place.slot, a_.prepared.sizes, slice_);
      } else {
        state_.store_subsplit(subsplit(place.slot));
        if (threadIdx.x % kWarpgroupThreads == 0) subsplit_log2_decay(place.slot) = log2_decay_;
      }
    }
  }

  __device__ void save(int span) {
    if (span >= 0)
      state_.save(a_.saved + a_.prepared.saved_tile(span, slice_.index, 0), a_.prepared.sizes.column_tiles);
  }

  __device__ void fence_state() {
    for (auto& part : state_.parts) fence_operand(part);
  }

  __device__ LaneRows state_scales() {
    return row_scales<T, 32 * kTiles>([&](int i) { return state_.at(0, i); });
  }

  /// In float16, the scale that brings the largest of `in` to just under 1, so that in * X fits as well as X does.
  __device__ float update_scale(int stage) const {
    if constexpr (!kNeedsScales<T>) return 1;
    float largest = 0;
    gpu::unrolled<kFragments>([&](int j) {
      for (const float in : shared_.factors[stage][index_].in.columns(j).values) largest = fmaxf(largest, fabsf(in));
    });
    return scale_for<0>(gpu::lane_max<4>(largest));
  }

  /// In float16, multiplies each column of Y' by `factor` of the scale that its token's scores have.
  template <class Factor>
  __device__ void scale_results(Accumulators& y, int stage, const Factor& factor) const {
    if constexpr (kNeedsScales<T>) {
      gpu::unrolled<kFragments>([&](int j) {
        const LaneColumns scales = shared_.score_scales[stage][index_].columns(j);
        gpu::unrolled<8>([&](int e) { y[8 * j + e] *= factor(scales[e]); });
      });
    }
  }

  /// Starts y (+)= S queries', for the state's tiles from `first` on.
  template <int Count>
  __device__ void start_reading(Accumulators& y, Fragment (&rounded)[Count], int stage, int first, LaneRows scales) {
    gpu::unrolled<Count>([&](int j) {
      round_fragment<T>(rounded[j], [&](int e) { return state_.at(first * kFragments + j, e) * scales[e]; });
    });
    wgmma_fence(rounded);
    multiply_by_transpose<T>(y, rounded, shared_.stages[stage].queries + first, first > 0);
    wgmma_commit();
  }

  /// X'. Each use loads it anew, which takes fewer registers.
  __device__ void load_values(FragmentRow& x, int stage) const {
    load_fragment_row<true>(x, &shared_.stages[stage].values[index_], warp_);
  }

  /// Starts S <- decay S + (in * X)' keys, with both sides multiplied by `scale`.
  __device__ void start_update(FragmentRow& scaled, int stage, float log2_decay, float scale) {
    FragmentRow x;
    load_values(x, stage);
    gpu::unrolled<kFragments>([&](int j) {
      const LaneColumns in = shared_.factors[stage][index_].in.columns(j);
      round_fragment<T>(scaled[j], [&](int e) { return element<T>(x[j], e) * (in[e] * scale); });
    });
    state_.scale(gpu::fast_exp2(log2_decay) * scale);
    fence_state();
    wgmma_fence(scaled);
    gpu::unrolled<State<kTiles>::kParts>([&](int i) {
      multiply<T>(state_.parts[i], scaled, shared_.stages[stage].keys + i * State<kTiles>::kPartTiles, true);
    });
    wgmma_commit();
  }

  /// Starts y <- out * y + D X' + X' scores'.
  __device__ void start_finishing(Accumulators& y, FragmentRow& x, int stage, LaneRows inverses) {
    load_values(x, stage);
    const LaneRows skips = rows_of(shared_.skips[index_], warp_);
    gpu::unrolled<kFragments>([&](int j) {
      const LaneColumns out = shared_.factors[stage][index_].out.columns(j);
      gpu::unrolled<8>(
          [&](int e) { y[8 * j + e] = fmaf(y[8 * j + e] * inverses[e], out[e], skips[e] * element<T>(x[j], e)); });
    });
    scale_results(y, stage, [](float scale) { return scale; });
    wgmma_fence(y, x);
    multiply_by_transpose<T>(y, x, &shared_.stages[stage].scores[index_], true);
    wgmma_commit();
  }

  __device__ void write_results(Accumulators& y, int stage) {
    scale_results(y, stage, [](float scale) { return gpu::inverse_power_of_two(scale); });
    FragmentRow rounded;
    shared_.stored[index_].wait(written_++ - 1);
    round_all<T>(rounded, y);
    store_fragment_row<true>(&shared_.results[index_], warp_, rounded);
    shared_.written[index_].arrive_as_warp();
  }

  /// One chunk. With results, it has three MMAs: `start_reading`, `start_update` and `start_finishing`.
  __device__ void advance(int stage, int saved_span) {
    const float log2_decay = shared_.gates[stage][index_].total(), scale = update_scale(stage);
    Accumulators y;
    FragmentRow x, scaled;
    if constexpr (!Shared::kResults) {
      log2_decay_ += log2_decay;
      save(saved_span);
      start_update(scaled, stage, log2_decay, scale);
      wgmma_wait<0>(scaled);
    } else if constexpr (kTiles < 4) {
      // Each MMA overlaps the elementwise work for the next.
      const LaneRows rows = state_scales();
      Fragment rounded[kTiles * kFragments];
      start_reading(y, rounded, stage, 0, rows);
      save(saved_span);
      start_update(scaled, stage, log2_decay, scale);
      wgmma_wait<1>(y, rounded);
      start_finishing(y, x, stage, inverse_of_scales(rows));
      wgmma_wait<0>(y, x, scaled);
      write_results(y, stage);
    } else {
      // There are registers for only one rounded tile of the state at a time, and for Y' or the scaled X', not both.
      const LaneRows rows = state_scales();
      save(saved_span);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        // The branch also keeps ptxas from rounding the next tile early.
        if (tile > 0 && tile >= a_.prepared.sizes.column_tiles) break;
        start_reading(y, x, stage, tile, rows);
        wgmma_wait<0>(y, x);
      }
      start_finishing(y, x, stage, inverse_of_scales(rows));
      wgmma_wait<0>(y, x);
      write_results(y, stage);
      start_update(scaled, stage, log2_decay, scale);
      wgmma_wait<0>(scaled);
    }
    fence_state();
    if constexpr (kNeedsScales<T>) state_.scale(gpu::inverse_power_of_two(scale));
  }

  const ScanParams& a_;
  Shared& shared_;
  int index_, warp_;
  Slice slice_;
  /// The chunks whose results it has written.
  int written_ = 0;
  /// The total decay since the state was last loaded. Only a scan without results keeps it.
  float log2_decay_ = 0;
  State<kTiles> state_;
};

template <class T, class Shared>
__global__ void __launch_bounds__(kThreads, 1) mamba2_scan(const __grid_constant__ ScanParams a) {
  constexpr bool kIsWide = Shared::kTiles == 4;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = reinterpret_cast<Shared&>(memory);
  if (threadIdx.x == 0) {
    // A stage is released by each consumer's four warps, and by the thread that stores its results.
    shared.pipeline.init(1, (Shared::kResults ? 5 : 4) * kSlicesPerBlock);
    for (int i = 0; i < kSlicesPerBlock; ++i) shared.written[i].init(4), shared.stored[i].init(1);
    shared.prepared.init(4);
    fence_barrier_init();
  }
  const int warpgroup = warp_index() / 4;
  // The producer writes only the fragments of the triangle.
  if constexpr (Shared::kResults) {
    if (warpgroup < Shared::kStages) {
      for (SmemTile& scores : shared.stages[warpgroup].scores) clear(scores);
    }
    fence_proxy_async();
  }
  __syncthreads();
  gpu::await_previous_kernel();
  if (warpgroup == 0) {
    setmaxnreg_dec<kIsWide ? 32 : 48>();
    if (const int warp = warp_index(); warp == 0) {
      Loader<Shared>(a, shared).run();
    } else if (Shared::kResults && warp <= kSlicesPerBlock && elect_one()) {
      store_results(a, shared, warp - 1);
    }
  } else if (warpgroup == 1) {
    setmaxnreg_dec<kIsWide ? 64 : 80>();
    produce<T>(a, shared);
  } else {
    setmaxnreg_inc<kIsWide ? 208 : 192>();
    Consumer<T, Shared>(a, shared, warpgroup - 2).run();
  }
}

}  // namespace scan

template <class T>
void launch_scan(const Call& call, const ScanParams& params, bool has_results) {
  const auto launch = [&]<class Shared>(const Shared*) {
    gpu::launch(scan::mamba2_scan<T, Shared>,
                {.blocks = dim3(params.blocks()),
                 .threads = scan::kThreads,
                 .shared_bytes = sizeof(Shared),
                 .starts_early = true},
                call, params);
  };
  const auto with_tiles = [&]<int Tiles>(std::integral_constant<int, Tiles>) {
    has_results ? launch(static_cast<scan::Shared<Tiles, true>*>(nullptr))
                : launch(static_cast<scan::Shared<Tiles, false>*>(nullptr));
  };
  const int tiles = scan_tiles(params.prepared.sizes);
  if (tiles == 1) return with_tiles(std::integral_constant<int, 1>{});
  tiles == 2 ? with_tiles(std::integral_constant<int, 2>{}) : with_tiles(std::integral_constant<int, 4>{});
}

}  // namespace verglas::hopper::mamba2
