// The warp-specialised scan kernel. A block carries one head's state, or a slice of its value channels, along one
// segment: a whole sequence, or one split of it. Each step handles one chunk of 64 tokens. The block's roles are:
//
//   producer    one to three warpgroups that supply each chunk's `ChunkOperands` in shared memory
//   consumers   one warpgroup for each 64 value channels, which keeps that part of the state in its accumulators
//   copier      a warp for each consumer, which loads V and stores O by TMA
//
// The producer is a template argument: a struct in shared memory with these members.
//
//   kGroups, kRegisters     its warpgroups, and the registers that each keeps
//   kSummarises             whether it serves the summary scans of split sequences
//   kWithW                  whether the consumers may have to load GDN-2's w
//   init_barriers(), run()  the setup, by one thread; and the mainloop of its warpgroups
//   acquire(), release()    a consumer waits for one step's `ChunkOperands`, and hands them back
//   refill()                starts the loads that reuse a finished step's stages. A copier calls it, if it exists.
//                           With `kConsumersCopy` it is required, and a warp of the last consumer calls it.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scan/steps.cuh"

namespace verglas::hopper::delta_rule {

template <class Config, class Producer>
struct ScanShared {
  ValueStages<Producer::kWithW> values[Config::kValueTiles];
  Producer producer;
  Pipeline<kValueStages> value_pipelines[Config::kValueTiles];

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

  __device__ ValueCopier<Config, Producer::kWithW> copier(const KeyInputs& in, const ScanArguments& args,
                                                          const Task<Config>& task, int index) {
    return {in, args, task, values[index], value_pipelines[index], task.slice * Config::kValueTiles + index};
  }
};

/// The mainloop of the copier warp that serves consumer `index`.
template <class Config, class Producer>
__device__ void copy_values(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                            ScanShared<Config, Producer>& shared, int index) {
  auto copier = shared.copier(in, args, task, index);
  copier.start();
  for (unsigned step = 0; step < task.steps(); ++step) {
    if constexpr (requires { &Producer::refill; }) shared.producer.refill(in, task, step);
    copier.template follow<0>(step);
  }
}

template <class Config, class Producer>
__device__ void consume(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, const Task<Config>& task,
                        ScanShared<Config, Producer>& shared, int index, int warp) {
  const int tile = task.slice * Config::kValueTiles + index;
  const int entry = task.segment.entry(Config::kReverse), exit = task.segment.exit(Config::kReverse);
  ValuePipeline<typename Config::T, Producer::kWithW> values(
      in, shared.values[index], shared.value_pipelines[index], warp,
      !Config::kSummary || tile * kChunk < args.summaries.values);
  auto copier = shared.copier(in, args, task, index);
  const bool copies = shared.kConsumersCopy && warp == 1;
  if (copies) copier.start();
  StateSlice<Config::kKeyTiles> state(tile * kChunk + warp * kFragmentSize);
  if constexpr (Config::kSummary) {
    state.set_identity(args.summaries.values);
  } else {
    state.load(entry >= 0                             ? args.summaries.matrix(entry, task.v_head)
               : exit >= 0 && args.ends.copies.tensor ? args.ends.copies.matrix(exit, task.v_head)
                                                      : args.ends.first_of(task.segment.sequence, task.v_head));
  }
  // When several heads of q share one state, only the block of the first stores it.
  const auto owns_state = [&] { return task.head == task.v_head * grid.per_v_head; };
  unsigned checkpoint = args.ends.chunks_to_checkpoint(in.segments, task.segment);

  for (unsigned step = 0; step < task.steps(); ++step) {
    const int64_t place = Config::kSavesStates ? task.place(in, step) : 0;
    const SavedChunk<Config> saved{args.chunk_states + place, args.chunk_scales + place, tile * kFragments + warp};
    const auto operands = shared.producer.acquire(step);
    const auto state_scale = [&] {
      if constexpr (Config::kReverse) {
        return step_backwards(state, operands, values, step, saved);
      } else {
        return step_forwards<ScanShared<Config, Producer>::kConsumerRegisters>(state, operands, values, step, saved);
      }
    }();
    if (copies) copier.template follow<1>(step);
    wgmma_wait<0>(state.acc);
    shared.producer.release(step);
    state_scale.undo(state.acc);
    if constexpr (ScanShared<Config, Producer>::kConsumersCopy) {
      if (index == Config::kValueTiles - 1 && warp == 2) shared.producer.refill(in, task, step);
    }
    if (Config::kKind == ScanKind::outputs && step + 1 == checkpoint && owns_state()) {
      state.store(args.ends.checkpoint_after(in.segments, task.segment.sequence, task.chunk(step), task.v_head));
      checkpoint += args.ends.checkpoint_chunks;
    }
  }

  if constexpr (Config::kSummary) {
    state.store(args.summaries.matrix(exit, task.v_head));
  } else if constexpr (Config::kKind != ScanKind::states) {
    if (exit < 0 && owns_state()) state.store(args.ends.last_of(task.segment.sequence, task.v_head));
  }
  if (copies) copier.finish();
}

/// The outputs of a sequence that has no slot in the pool. The first warpgroup calls this.
template <class Config>
__device__ void write_zeros(const ScanArguments& args, const Task<Config>& task, SmemTile& zeros) {
  clear(zeros);
  fence_proxy_async();
  named_barrier_sync(1, kWarpgroupThreads);
  if (threadIdx.x != 0) return;
  for (unsigned i = 0; i < task.steps() * Config::kValueTiles; ++i) {
    const int tile = task.slice * Config::kValueTiles + i % Config::kValueTiles;
    args.results.store(task.chunk(i / Config::kValueTiles), task.head, tile * kChunk, &zeros);
  }
  tma_commit();
  tma_wait_read<0>();
}

template <class Config, class Producer>
__device__ __forceinline__ void scan(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, int block) {
  using Shared = ScanShared<Config, Producer>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  const Task<Config> task(in, grid, block);
  if (task.segment.sequence < 0) return;
  if (Config::kKind == ScanKind::outputs && args.ends.is_padding(task.segment.sequence)) {
    if (threadIdx.x < kWarpgroupThreads) write_zeros(args, task, shared.values[0].tiles[0][0]);
    return;
  }
  if (threadIdx.x == 0) {
    shared.producer.init_barriers();
    for (auto& pipeline : shared.value_pipelines) pipeline.init(1, kWarpgroupThreads);
    fence_barrier_init();
  }
  __syncthreads();

  const int group = warp_index() / kFragments, warp = warp_index() % kFragments;
  if (group < Producer::kGroups) {
    setmaxnreg_dec<Producer::kRegisters>();
    shared.producer.run(in, args, task, group, warp);
  } else if (Shared::kConsumersCopy || group < Shared::kGroups - 1) {
    setmaxnreg_inc<Shared::kConsumerRegisters>();
    consume(in, args, grid, task, shared, group - Producer::kGroups, warp);
  } else if constexpr (!Shared::kConsumersCopy) {
    setmaxnreg_dec<Shared::kCopierRegisters>();
    if (warp < Config::kValueTiles) copy_values(in, args, task, shared, warp);
  }
}

template <template <class> class Producer, class Config>
__global__ void __launch_bounds__(ScanShared<Config, Producer<Config>>::kThreads, 1)
    one_scan(const __grid_constant__ KeyInputs in, const __grid_constant__ ScanArguments args,
             const __grid_constant__ ScanGrid grid) {
  // Programmatic dependent launch: the next kernel, which validates the indices, may start while this one runs.
  gpu::await_previous_kernel();
  scan<Config, Producer<Config>>(in, args, grid, grid.first_block + blockIdx.x);
}

template <template <class> class Producer, class Forward, class Reverse>
__global__ void __launch_bounds__(ScanShared<Forward, Producer<Forward>>::kThreads, 1)
    two_scans(const __grid_constant__ KeyInputs in, const __grid_constant__ ScanArguments forward,
              const __grid_constant__ ScanArguments reverse, const __grid_constant__ ScanGrid grid) {
  // The reverse scan takes longer, so in each segment its blocks start first.
  const int per_segment = grid.slices * grid.heads;
  const int turn = blockIdx.x / per_segment;
  const int block = turn / 2 * per_segment + blockIdx.x % per_segment;
  if (turn % 2 == 0) {
    scan<Reverse, Producer<Reverse>>(in, reverse, grid, block);
  } else {
    scan<Forward, Producer<Forward>>(in, forward, grid, block);
  }
}

template <template <class> class Producer, class... Configs>
gpu::Grid scan_grid(const ScanGrid& grid) {
  static_assert(((sizeof(ScanShared<Configs, Producer<Configs>>) <= 227 * 1024) && ...));
  return {.blocks = dim3(sizeof...(Configs) * grid.blocks),
          .threads = std::max({ScanShared<Configs, Producer<Configs>>::kThreads...}),
          .shared_bytes = std::max({int{sizeof(ScanShared<Configs, Producer<Configs>>)}...})};
}

template <template <class> class Producer, class T>
void launch_one_scan(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, ScanShape shape,
                     const Call& call) {
  const auto launch = [&]<class Config>(Config) {
    gpu::launch(one_scan<Producer, Config>, scan_grid<Producer, Config>(grid), call, in, args, grid);
  };
  using Summary = ScanConfig<T, kHeadTiles, 2, ScanKind::summary>;
  if constexpr (Producer<Summary>::kSummarises) {
    if (shape.summary) return launch(Summary{});
  }
  const auto with_keys = [&]<int KeyTiles>() {
    if (shape.value_tiles == 2) return launch(ScanConfig<T, KeyTiles, 2, ScanKind::outputs>{});
    launch(ScanConfig<T, KeyTiles, 1, ScanKind::outputs>{});
  };
  shape.key_tiles == 1 ? with_keys.template operator()<1>() : with_keys.template operator()<2>();
}

template <template <class> class Producer, class T>
void launch_two_scans(const KeyInputs& in, const ScanArguments& forward, const ScanArguments& reverse,
                      const ScanGrid& grid, ScanShape shape, const Call& call) {
  const auto launch = [&]<int ValueTiles, ScanKind First, ScanKind Second>() {
    using Forward = ScanConfig<T, kHeadTiles, ValueTiles, First>;
    using Reverse = ScanConfig<T, kHeadTiles, ValueTiles, Second>;
    gpu::launch(two_scans<Producer, Forward, Reverse>, scan_grid<Producer, Forward, Reverse>(grid), call, in, forward,
                reverse, grid);
  };
  if constexpr (Producer<ScanConfig<T, kHeadTiles, 2, ScanKind::summary>>::kSummarises) {
    if (shape.summary) return launch.template operator()<2, ScanKind::summary, ScanKind::gradient_summary>();
  }
  if (shape.value_tiles == 2) return launch.template operator()<2, ScanKind::states, ScanKind::gradients>();
  launch.template operator()<1, ScanKind::states, ScanKind::gradients>();
}

}  // namespace verglas::hopper::delta_rule
