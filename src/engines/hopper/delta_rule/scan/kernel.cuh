// The warp-specialised scan kernel. A block carries one head's state, or a slice of its value channels, along a
// segment: a whole sequence, or one split of it. If segments are short, it takes a batch of them in turn. Each step of
// the mainloop handles one chunk of 64 tokens, by the equations at `ChunkOperands` in scan.cuh.
//
// The kernel has three uses. A forward scan carries the state and writes O. A reverse scan carries the state's gradient
// and writes dZ. A summary scan, in either direction, finds what merge.cuh needs to give each split its entering state.
// The block's roles are:
//
//   producer    one to three warpgroups that supply each chunk's `ChunkOperands` in shared memory
//   consumers   one warpgroup for each 64 value channels, which keeps that part of the state in its accumulators
//   copier      a warp for each consumer, which loads V and stores O by TMA, or in reverse dO and dZ
//
// The producer is a template argument; scalar/preparing_producer.cuh has the usual one. It lists its instances in
// `kShapes`, and its `Stages<Config>` is a struct in shared memory with these members.
//
//   kGroups, kRegisters     its warpgroups, and the registers that each keeps
//   kWithW                  whether the consumers may have to load GDN-2's w
//   init_barriers(), run()  the setup, by one thread; and the mainloop of its warpgroups
//   acquire(), release()    a consumer waits for one step's `ChunkOperands`, and hands them back
//   refill()                optional: starts the loads that reuse a finished step's stages. A warp beside the copiers
//                           calls it, or with `kConsumersCopy` a warp of the last consumer
#pragma once

#include "device/beside.cuh"
#include "engines/hopper/delta_rule/scan/steps.cuh"

namespace verglas::hopper::delta_rule {

template <class Config, class Producer>
struct ScanShared {
  /// A warp that issues a TMA copy delays its warpgroup's next wgmma, so the copiers normally have a warpgroup of their
  /// own. Two consumers and two producer warpgroups leave no registers for it. The consumers then copy, and can afford
  /// to, because the producer is the bottleneck.
  static constexpr bool kConsumersCopy = Producer::kGroups > 1 && Config::kValueTiles > 1;
  static constexpr int kCopierRegisters = kConsumersCopy ? 0 : 32;
  static constexpr int kGroups = Producer::kGroups + Config::kValueTiles + (kConsumersCopy ? 0 : 1);
  static constexpr int kThreads = kGroups * kWarpgroupThreads;
  /// Registers per consumer thread. An SM has 512 for each of a warpgroup's 128 threads, and setmaxnreg takes multiples
  /// of 8. The consumers share what the other roles leave, up to 240 each.
  static constexpr int kConsumerRegisters =
      std::min((512 / kGroups / 8 * 8 * kGroups - Producer::kGroups * Producer::kRegisters - kCopierRegisters) /
                   Config::kValueTiles / 8 * 8,
               240);
  using Values = ValueStages<Producer::kWithW, kConsumersCopy>;

  Values values[Config::kValueTiles];
  /// The attribute lets the small members use the padding at its end.
  [[no_unique_address]] Producer producer;
  Pipeline<kValueStages> value_pipelines[Config::kValueTiles];
  SegmentBatch batch;

  __device__ ValueCopier<Config, Values> copier(const KeyInputs& in, const ScanArguments& args,
                                                const Task<Config>& task, int index) {
    return {in, args, task, values[index], value_pipelines[index], task.slice * Config::kValueTiles + index};
  }
};

/// The mainloops of the copying warpgroup. A warp serves each consumer, and the last refills the producer's stages.
template <class Config, class Producer>
__device__ void run_copiers(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                            ScanShared<Config, Producer>& shared, int warp) {
  if (warp < Config::kValueTiles) {
    auto copier = shared.copier(in, args, task, warp);
    copier.start();
    for (unsigned step = 0; step < task.steps; ++step) copier.follow(step);
    copier.finish();
  } else if constexpr (requires { &Producer::refill; }) {
    for (unsigned step = 0; warp == kFragments - 1 && step < task.steps; ++step)
      shared.producer.refill(in, args, task, step);
  }
}

template <class Config>
__device__ void load_entering_state(StateSlice<Config::kKeyTiles>& state, const ScanArguments& args,
                                    const Segment& segment, int head) {
  // A split starts from the merged state at its split point, or in a summary scan from [0 | I]. A segment that starts
  // its sequence loads the caller's state, or the copy that `Ends::copies` explains.
  const int entry = segment.entry(Config::kReverse), exit = segment.exit(Config::kReverse);
  const Ends& ends = args.ends;
  if (Config::kSummary && entry >= 0) return state.set_identity(args.summaries.values);
  if (entry < 0 && ends.starts_from_identity) {
    state.set_identity(0);
  } else {
    state.load(entry >= 0                                             ? args.summaries.matrix(entry, head)
               : !Config::kSummary && exit >= 0 && ends.copies.tensor ? ends.copies.matrix(exit, head)
                                                                      : ends.first_of(segment.sequence, head));
  }
  if constexpr (Config::kSummary) {
    state.store(ends.copies.matrix(exit, head));
    if (args.summaries.look_back(exit, head).skipped_chunks > 0) state.set_identity(args.summaries.values);
  }
}

template <class Config, class Producer>
__device__ void consume(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, const Task<Config>& task,
                        ScanShared<Config, Producer>& shared, int index, int warp) {
  using Shared = ScanShared<Config, Producer>;
  const int tile = task.slice * Config::kValueTiles + index;
  ValuePipeline<typename Config::T, typename Shared::Values> values(in, shared.values[index],
                                                                    shared.value_pipelines[index], warp);
  auto copier = shared.copier(in, args, task, index);
  const bool copies = Shared::kConsumersCopy && warp == 1;
  if (copies) copier.start();
  // When several heads of q share one state, only the block of the first stores it.
  const auto owns_state = [&] { return task.head == task.v_head * grid.per_v_head; };

  // Steps are numbered through all segments of the batch, so the pipelines do not drain between segments.
  unsigned step = 0;
  for (int n = 0;
       n < (Config::kTakesBatches ? ScanGrid::kLargestBatch : 1) && uniform(task.batch.segments[n].sequence) >= 0;
       ++n) {
    const Segment& segment = task.batch.segments[n];
    StateSlice<Config::kKeyTiles> state(tile * kChunk + warp * kFragmentSize);
    load_entering_state<Config>(state, args, segment, task.v_head);
    const bool is_padding = Config::kOutputs && uniform(args.ends.is_padding(segment.sequence));
    unsigned checkpoint = Config::kOutputs && !is_padding && owns_state()
                              ? uniform(args.ends.first_checkpoint(in.segments, segment, step))
                              : 0;

    ChunkSaver<Config> saver(in, args.saved, segment, task.v_head, tile, warp);

    for (const unsigned end = uniform(task.batch.ends[n]); step < end; ++step, saver.advance()) {
      const auto operands = shared.producer.acquire(step);
      const auto state_scale = [&] {
        if constexpr (Config::kReverse) {
          return step_backwards(step, state, operands, values, saver);
        } else if constexpr (Shared::kConsumerRegisters <= 96 + 32 * Config::kKeyTiles) {
          return step_forwards_serially(step, state, operands, values, saver, is_padding);
        } else {
          return step_forwards<Shared::kConsumerRegisters>(step, state, operands, values, saver, is_padding);
        }
      }();
      if (copies) copier.follow(step);
      // The state's update is still in flight, and reads the producer's stage.
      wgmma_wait<0>(state.acc);
      shared.producer.release(step);
      state_scale.undo(state.acc);
      if constexpr (Shared::kConsumersCopy) {
        if (index == Config::kValueTiles - 1 && warp == 2) shared.producer.refill(in, args, task, step);
      }
      if (Config::kOutputs && __builtin_expect(step + 1 == checkpoint, 0)) {
        state.store(args.ends.checkpoint_after(in.segments, segment.sequence, task.chunk(step), task.v_head));
        checkpoint += args.ends.checkpoint_chunks;
      }
    }

    const int exit = segment.exit(Config::kReverse);
    if (Config::kSummary || (exit < 0 && owns_state())) {
      state.store(Config::kSummary ? args.summaries.matrix(exit, task.v_head)
                                   : args.ends.last_of(segment.sequence, task.v_head));
    }
  }
  if (copies) copier.finish();
}

/// Entry `index` of the scan's segments, without the chunks that this block has no need to scan. If none are left, it
/// is an unused entry.
template <class Config>
__device__ Segment segment_to_scan(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                                   int index) {
  constexpr Segment kUnused{.sequence = -1};
  if constexpr (!Config::kSummary) {
    Segment segment = in.segments[index];
    const bool is_whole_chunk = segment.chunks() == 1 && segment.start_point < 0 && segment.end_point < 0;
    if (args.skips_single_chunks && is_whole_chunk) segment.end = segment.begin;
    const bool gives_nothing = !args.writes_results && !args.saved && segment.exit(Config::kReverse) >= 0;
    return segment.sequence < 0 || gives_nothing ? kUnused : segment;
  }
  const Segment segment = in.segments.at_split_points(Config::kReverse)[index];
  if (segment.sequence < 0) return kUnused;
  const LookBack look_back = args.summaries.look_back(index, task.v_head);
  if (look_back.is_done) return kUnused;
  if (!look_back.needs_transition && task.slice * Config::kValueTiles * kChunk >= args.summaries.values) return kUnused;
  return look_back.part_of(segment, Config::kReverse);
}

/// One warp lists the segments of batch `number`, with a lane for each. A prefix sum of their chunks gives `ends`.
template <class Config>
__device__ void list_batch(SegmentBatch& batch, const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid,
                           const Task<Config>& task, int number) {
  const int lane = lane_index(), index = number + lane * grid.batches;
  const Segment segment = index < grid.segments ? segment_to_scan(in, args, task, index) : Segment{.sequence = -1};
  unsigned end = segment.chunks();
#pragma unroll
  for (int distance = 1; distance < ScanGrid::kLargestBatch; distance *= 2) {
    const unsigned before = __shfl_up_sync(gpu::kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  if (lane < ScanGrid::kLargestBatch) batch.segments[lane] = segment, batch.ends[lane] = end;
  if (grid.batches == grid.segments) return;
  for (unsigned step = end - segment.chunks(); step < min(end, SegmentBatch::kListedSteps); ++step)
    batch.by_step[step] = lane;
}

template <class Config, class Producer>
__global__ void __launch_bounds__(ScanShared<Config, Producer>::kThreads, 1)
    scan(const __grid_constant__ KeyInputs in, const __grid_constant__ ScanArguments args,
         const __grid_constant__ ScanGrid grid) {
  using Shared = ScanShared<Config, Producer>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  const unsigned block = grid.first_block + blockIdx.x, per_slice = grid.heads * grid.batches;
  const unsigned in_slice = Config::kSummary ? block % per_slice : block / grid.slices;
  const int head = in_slice % grid.heads;
  Task<Config> task{.batch = shared.batch,
                    .slice = uniform(Config::kSummary ? block / per_slice : block % grid.slices),
                    .head = uniform(head),
                    .q_head = uniform(head / grid.per_q_head),
                    .k_head = uniform(head / grid.per_v_head / in.group),
                    .v_head = uniform(head / grid.per_v_head),
                    .has_several = grid.batches < grid.segments};
  if (threadIdx.x == 32) {
    shared.producer.init_barriers();
    for (auto& pipeline : shared.value_pipelines) pipeline.init(1, kWarpgroupThreads);
    fence_barrier_init();
  }
  args.runs_beside ? gpu::start_beside_previous_kernel() : gpu::await_previous_kernel();
  const auto end = [&] {
    if (args.runs_beside) gpu::end_after_previous_kernel();
  };
  if (threadIdx.x < 32) list_batch(shared.batch, in, args, grid, task, in_slice / grid.heads);
  // The gradient kernel checks this mark, to know that the saved states are this engine's.
  if (block == 0 && threadIdx.x == 32 && args.saved.mark != nullptr) *args.saved.mark = SavedChunks::kMark;
  __syncthreads();
  if (shared.batch.segments[0].sequence < 0) return end();
  task.steps = uniform(shared.batch.ends[ScanGrid::kLargestBatch - 1]);
  if (args.skips_single_chunks && task.steps == 0) return end();
  task.first = shared.batch.segments[0].uniform();

  // Each warp of a warpgroup has one fragment's rows.
  const int group = warp_index() / kFragments, warp = warp_index() % kFragments;
  if (group < Producer::kGroups) {
    setmaxnreg_dec<Producer::kRegisters>();
    shared.producer.run(in, args, task, group, warp);
    end();
  } else if (Shared::kConsumersCopy || group < Shared::kGroups - 1) {
    setmaxnreg_inc<Shared::kConsumerRegisters>();
    consume(in, args, grid, task, shared, group - Producer::kGroups, warp);
  } else if constexpr (!Shared::kConsumersCopy) {
    setmaxnreg_dec<Shared::kCopierRegisters>();
    run_copiers(in, args, task, shared, warp);
  }
}

template <class Config, class Producer>
void launch_instance(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, const Call& call) {
  using Shared = ScanShared<Config, Producer>;
  static_assert(sizeof(Shared) <= 227 * 1024 && Producer::kRegisters <= 512 / Shared::kGroups / 8 * 8);
  gpu::launch(
      scan<Config, Producer>,
      {.blocks = dim3(grid.blocks), .threads = Shared::kThreads, .shared_bytes = sizeof(Shared), .starts_early = true},
      call, in, args, grid);
}

template <class Producer, class T, bool Reverse>
void launch_scan(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, ScanShape shape,
                 const Call& call) {
  const auto launch_if_chosen = [&]<ScanShape Shape>() {
    using Config = ScanConfig<T, Reverse, Shape>;
    if (shape == Shape) launch_instance<Config, typename Producer::template Stages<Config>>(in, args, grid, call);
    return shape == Shape;
  };
  const bool has_run = [&]<size_t... Index>(std::index_sequence<Index...>) {
    return (launch_if_chosen.template operator()<Producer::kShapes[Index]>() || ...);
  }(std::make_index_sequence<Producer::kShapes.size()>());
  if (!has_run) throw std::logic_error("hopper chose a delta-rule scan that it does not have");
}

}  // namespace verglas::hopper::delta_rule
