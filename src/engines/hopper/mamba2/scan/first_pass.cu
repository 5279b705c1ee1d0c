// The first pass, which finds what each subsplit adds to the state at its end (see splits.cuh):
//
//   subsplit = sum over its chunks of (later * in * values)' keys
//
// `later` is the decay over the subsplit's later chunks. So the chunks are independent, and a block takes them from the
// last to the first. It stops where the decay up to the split point is zero in float32, which for most heads is soon.
//
// A block has one slice and up to two tiles of the state's columns. It is a warpgroup, and a warp that loads for it.
#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/scan/positions.cuh"
#include "engines/hopper/mamba2/scan/state.cuh"
#include "engines/hopper/mamba2/scan/values.cuh"

namespace verglas::hopper::mamba2 {
namespace scan {
namespace {

constexpr int kThreads = kWarpgroupThreads + 32;

template <int Tiles>
struct FirstPassShared {
  /// A batch has a chunk for each lane.
  static constexpr int kStages = 4, kBatch = 32;

  struct {
    SmemTile values, keys[Tiles];
  } stages[kStages];
  Chunk chunks[kBatch];
  PerToken scalings[kBatch];
  float log2_decays[kBatch], largest[4];
  Pipeline<kStages> pipeline;
};

template <class T, int Tiles>
class FirstPass {
  using Shared = FirstPassShared<Tiles>;

 public:
  __device__ FirstPass(const ScanParams& params, Shared& shared)
      : a_(params), shared_(shared), positions_(params), warp_(warp_index()) {
    const Extents& sizes = a_.prepared.sizes;
    const int parts = column_parts(sizes), slices = sizes.heads * sizes.row_tiles;
    slice_ = Slice::at(sizes, blockIdx.x / parts % slices);
    slice_.column = blockIdx.x % parts * Tiles * kTile;
    // The last subsplit before a split point always has work, so it starts first.
    const int number = blockIdx.x / parts / slices, splits = a_.splits.count - 1, each = a_.splits.subsplits_each;
    subsplit_ = number % splits * each + each - 1 - number / splits;
  }

  __device__ void run() {
    const int split_point = (subsplit_ / a_.splits.subsplits_each + 1) * positions_.split_length;
    if (split_point >= positions_.count) return;
    const Span crossing = positions_.span_at(split_point);
    const int end = (subsplit_ + 1) * positions_.subsplit_length(), start = positions_.start_of(crossing);
    const int begin = max(end - positions_.subsplit_length(), start);
    if (crossing.sequence < 0 || begin >= end) return;
    if (begin == start && !is_loader() && positions_.is_overwritten(crossing))
      initial_state(crossing).store_subsplit(a_.subsplit(positions_.copy_at(start), slice_.index, slice_.column));

    const float beyond = log2_decay_over(end, split_point);
    if (uniform(beyond < kLeastLog2Decay)) return store_log2_decay(kNoSubsplit);
    state_.clear();
#pragma unroll 1
    for (int last = end - 1; last >= begin && uniform(log2_decay_ != -INFINITY); last -= Shared::kBatch / 2)
      take_batch(begin, last, beyond);
    if (is_loader()) return;
    if constexpr (kNeedsScales<T>) state_.scale(gpu::inverse_power_of_two(scale_for<0>(largest_)));
    if (begin == start && log2_decay_ != -INFINITY && positions_.has_initial_state(crossing))
      add_initial_state(crossing);
    state_.store_subsplit(a_.subsplit(subsplit_, slice_.index, slice_.column));
    store_log2_decay(log2_decay_);
  }

 private:
  /// Of the chunks of a batch, those whose gates a warp has.
  static constexpr int kWarpChunks = Shared::kBatch / 4;
  static constexpr int kBarrier = 1;
  /// How many chunks beyond those in the stages are brought into L2.
  static constexpr int kPrefetched = 4;

  __device__ bool is_loader() const { return warp_ == 4; }

  __device__ State<Tiles> initial_state(const Span& span) const {
    State<Tiles> initial;
    initial.clear();
    initial.load(a_.states[kInitial], span.slot, a_.prepared.sizes, slice_);
    return initial;
  }

  __device__ void add_initial_state(const Span& span) {
    State<Tiles> initial = initial_state(span);
    const float decay = gpu::fast_exp2(log2_decay_);
    gpu::unrolled<32 * Tiles>([&](int i) { state_.at(0, i) += decay * initial.at(0, i); });
  }

  __device__ void store_log2_decay(float value) const {
    if (threadIdx.x == 0 && slice_.channel == 0 && slice_.column == 0)
      a_.subsplit_log2_decay(subsplit_, slice_.head) = value;
  }

  __device__ const Gates* gates_at(int position) const {
    return a_.prepared.gates_of(positions_.flipped(position), slice_.head);
  }

  __device__ float log2_decay_over(int begin, int end) const {
    float sum = 0;
#pragma unroll 1
    for (int position = begin + lane_index(); position < end; position += 32) {
      const float both = gates_at(position)[0].total() + gates_at(position)[1].total();
      sum += positions_.span_at(position).has_resets ? -INFINITY : both;
    }
    return gpu::lane_sum(sum);
  }

  /// Lists the chunks from position `last` back, and adds those that count.
  __device__ void take_batch(int begin, int last, float beyond) {
    const int lane = lane_index(), position = max(last - lane / 2, begin), chunk = (lane + (a_.reverse ? 0 : 1)) % 2;
    const Span span = positions_.span_at(position);
    // Of a span with resets, only the last run counts, and no span before it.
    const Run run = a_.prepared.runs_of(positions_.flipped(position), span.has_resets)
                        .first(span.tokens(), !a_.reverse)
                        .in_chunk(chunk);
    const unsigned resets = __ballot_sync(gpu::kAllLanes, span.has_resets);
    const int listed = min(2 * (last - begin + 1), resets != 0 ? __ffs(resets) + 1 : Shared::kBatch);
    if (is_loader()) shared_.chunks[lane] = {span.batch, span.begin + run.begin, run.size()};

    GatePair gates[kWarpChunks];
    if (!is_loader()) {
      load_gates(gates, positions_.flipped(position) * a_.prepared.sizes.heads * 2 + chunk);
      if (const int first = __ffs(resets) - 1; resets != 0 && warp_ / 2 == first % 4 / 2)
        gather_gates(gates, first + warp_ % 2, position, run);
      gpu::unrolled<kWarpChunks>([&](int k) {
        if (lane == 31) shared_.log2_decays[4 * k + warp_] = gates[k].log2_decays.y;
      });
    }
    __syncthreads();
    const float own = shared_.log2_decays[lane], later = log2_decay_ + gpu::sum_of_other_lanes<32>(own);
    const unsigned idle = __ballot_sync(gpu::kAllLanes, lane >= listed || beyond + later < kLeastLog2Decay);
    const int count = idle != 0 ? __ffs(idle) - 1 : Shared::kBatch;
    const float total = __shfl_sync(gpu::kAllLanes, later + own, listed - 1);
    log2_decay_ = count < listed || resets != 0 ? -INFINITY : total;
    if (is_loader()) {
      if (elect_one()) load_chunks(count);
      __syncwarp();
    } else {
      store_scalings(gates, later, count);
      named_barrier_sync(kBarrier, kWarpgroupThreads);
      add_chunks(count);
    }
    done_ += count;
    __syncthreads();
  }

  /// Each lane gives the place of its chunk's gates, for head 0. A warp takes every fourth chunk.
  __device__ void load_gates(GatePair (&gates)[kWarpChunks], int place) const {
    gpu::unrolled<kWarpChunks>([&](int k) {
      gates[k] = a_.prepared.gates_of(0, slice_.head)[__shfl_sync(gpu::kAllLanes, place, 4 * k + warp_)].lane_pair();
    });
  }

  /// Replaces those of chunk i, whose span has resets. Lane i gives its position and its run.
  __device__ void gather_gates(GatePair (&gates)[kWarpChunks], int i, int position, Run run) const {
    const auto of_chunk = [&](int x) { return __shfl_sync(gpu::kAllLanes, x, i); };
    GatePair own = GatePair::load(gates_at(of_chunk(position)), {of_chunk(run.begin), of_chunk(run.end)});
    own.sum_log_decays();
    gpu::unrolled<kWarpChunks>([&](int k) { gates[k] = k == i / 4 ? own : gates[k]; });
  }

  /// Each lane gives the `later` of its chunk.
  __device__ void store_scalings(const GatePair (&gates)[kWarpChunks], float later, int count) {
    float2 factors[kWarpChunks];
    float largest = 0;
    gpu::unrolled<kWarpChunks>([&](int k) {
      const int i = 4 * k + warp_;
      const float decay = gpu::fast_exp2(__shfl_sync(gpu::kAllLanes, later, i));
      const float2 in = a_.reverse ? gates[k].from_start() : gates[k].to_end(shared_.log2_decays[i]);
      factors[k] = {in.x * decay, in.y * decay};
      if (i < count) largest = fmaxf(largest, finite_magnitude(factors[k]));
    });
    const float scale = kNeedsScales<T> ? rescale(largest) : 1;
    gpu::unrolled<kWarpChunks>([&](int k) {
      shared_.scalings[4 * k + warp_].lane_pair() = as_scaling<T>({factors[k].x * scale, factors[k].y * scale});
    });
  }

  /// In float16 the factors so far stay below 1, so that the scaled X fits as well as X does. Returns their scale.
  __device__ float rescale(float largest) {
    const float before = scale_for<0>(largest_);
    largest_ = fmaxf(largest_, largest_in_warpgroup(largest, shared_.largest, kBarrier));
    state_.scale(scale_for<0>(largest_) * gpu::inverse_power_of_two(before));
    return scale_for<0>(largest_);
  }

  __device__ void load_chunks(int count) const {
#pragma unroll 1
    for (int i = 0, prefetched = Shared::kStages; i < count; ++i) {
      const PipelineState<Shared::kStages> at(done_ + i);
      auto& stage = shared_.stages[at.index];
      Barrier& full = shared_.pipeline.full[at];
      const Chunk chunk = shared_.chunks[i];
#pragma unroll 1
      for (; i >= Shared::kStages && prefetched < min(i + kPrefetched, count); ++prefetched) prefetch(prefetched);
      shared_.pipeline.producer_acquire(at);
      full.arrive_expecting(sizeof stage);
      a_.values.load(&stage.values, chunk, slice_.head, slice_.channel, full);
      gpu::unrolled<Tiles>(
          [&](int tile) { a_.keys.load(&stage.keys[tile], chunk, slice_.group, slice_.column + tile * kTile, full); });
    }
  }

  __device__ void prefetch(int i) const {
    const Chunk chunk = shared_.chunks[i];
    if (slice_.channel != 0 || slice_.column != 0) return;
    a_.values.prefetch(chunk, slice_.head, a_.prepared.sizes.row_tiles);
    a_.keys.prefetch(chunk, slice_.group, a_.prepared.sizes.column_tiles);
  }

  __device__ void scale_chunk(FragmentRow& scaled, int i) const {
    const PipelineState<Shared::kStages> at(done_ + i);
    const Columns scaling = columns_of(shared_.scalings[i]);
    shared_.pipeline.consumer_wait(at);
    FragmentRow x;
    load_fragment_row<true>(x, &shared_.stages[at.index].values, warp_);
    scale_values<T>(scaled, x, scaling);
  }

  /// Adds chunk i, and meanwhile scales the next one. Returns whether there is one.
  __device__ bool add_chunk(FragmentRow& scaled, FragmentRow& next, int i, int count) {
    const PipelineState<Shared::kStages> at(done_ + i);
    wgmma_fence(state_.parts[0], scaled);
    multiply<T>(state_.parts[0], scaled, shared_.stages[at.index].keys, true);
    wgmma_commit();
    if (i + 1 < count) scale_chunk(next, i + 1);
    wgmma_wait<0>(state_.parts[0], scaled);
    shared_.pipeline.empty[at].arrive_as_warp();
    return i + 1 < count;
  }

  __device__ void add_chunks(int count) {
    if (count == 0) return;
    FragmentRow even, odd = {};
    scale_chunk(even, 0);
#pragma unroll 1
    for (int i = 0; add_chunk(even, odd, i, count) && add_chunk(odd, even, i + 1, count); i += 2) {
    }
  }

  const ScanParams& a_;
  Shared& shared_;
  Positions positions_;
  Slice slice_;
  int warp_, subsplit_;
  /// The chunks of earlier batches, and their decay. That is minus infinity once nothing before them counts.
  unsigned done_ = 0;
  float log2_decay_ = 0;
  /// In float16, the largest of their factors.
  float largest_ = 0;
  State<Tiles> state_;
};

template <class T, int Tiles>
__global__ void __launch_bounds__(kThreads, 2) mamba2_first_pass(const __grid_constant__ ScanParams a) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = reinterpret_cast<FirstPassShared<Tiles>&>(memory);
  if (threadIdx.x == 0) shared.pipeline.init(1, 4), fence_barrier_init();
  __syncthreads();
  gpu::await_previous_kernel();
  FirstPass<T, Tiles>(a, shared).run();
}

}  // namespace
}  // namespace scan

template <class T>
void launch_first_pass(const Call& call, const ScanParams& params) {
  const Extents& sizes = params.prepared.sizes;
  const bool is_narrow = sizes.column_tiles == 1;
  gpu::launch(is_narrow ? scan::mamba2_first_pass<T, 1> : scan::mamba2_first_pass<T, 2>,
              {.blocks = dim3(params.splits.subsplits() * sizes.heads * sizes.row_tiles * column_parts(sizes)),
               .threads = scan::kThreads,
               .shared_bytes =
                   static_cast<int>(is_narrow ? sizeof(scan::FirstPassShared<1>) : sizeof(scan::FirstPassShared<2>)),
               .starts_early = true},
              call, params);
}

template void launch_first_pass<gpu::bf16>(const Call& call, const ScanParams& params);
template void launch_first_pass<gpu::fp16>(const Call& call, const ScanParams& params);

}  // namespace verglas::hopper::mamba2
