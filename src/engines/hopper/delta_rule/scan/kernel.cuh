// The sweep kernels, for any feed. A feed is a struct in shared memory with:
//
//   kGroups, kRegisters     its warpgroups, and the registers that each keeps
//   kSummarises             whether sequences may be cut
//   kWithW                  whether the scan must be able to load w
//   init_barriers(), run()  what one thread does first, and what those warpgroups do
//   acquire(), release()    how the scan borrows one step's `ChunkOperands`
//   refill()                if it has one: what a warp that starts copies does for it after each step
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scan/steps.cuh"

namespace verglas::hopper::delta_rule {

template <class Config, class Feed>
struct SweepShared {
  ValueStages<Feed::kWithW> values[Config::kValuePanels];
  Feed feed;
  ValueBarriers barriers[Config::kValuePanels];

  /// A warp that starts a copy holds up its warpgroup's next product, so the copies have a warpgroup of their own.
  /// Two scans and two preparers leave it no registers, but there the scans have time to spare.
  static constexpr bool kScansCopy = Feed::kGroups > 1 && Config::kValuePanels > 1;
  static constexpr int kCopierRegisters = kScansCopy ? 0 : 32;
  static constexpr int kGroups = Feed::kGroups + Config::kValuePanels + (kScansCopy ? 0 : 1);
  static constexpr int kThreads = kGroups * kWarpgroupThreads;
  /// All that the others leave of what the block starts with.
  static constexpr int kScanRegisters =
      std::min((512 / kGroups / 8 * 8 * kGroups - Feed::kGroups * Feed::kRegisters - kCopierRegisters) /
                   Config::kValuePanels / 8 * 8,
               240);

  __device__ ValueCopier<Config, Feed::kWithW> copier(const KeyInputs& in, const SweepArguments& args,
                                                      const Task<Config>& task, int index) {
    return {in, args, task, values[index], barriers[index], task.slice * Config::kValuePanels + index};
  }
};

/// One warp starts the copies of the scan with this `index`.
template <class Config, class Feed>
__device__ void copy_values(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task,
                            SweepShared<Config, Feed>& shared, int index) {
  auto copier = shared.copier(in, args, task, index);
  copier.start();
  for (unsigned step = 0; step < task.steps(); ++step) {
    if constexpr (requires { &Feed::refill; }) shared.feed.refill(in, task, step);
    copier.template follow<0>(step);
  }
}

template <class Config, class Feed>
__device__ void scan(const KeyInputs& in, const SweepArguments& args, const SweepGrid& grid, const Task<Config>& task,
                     SweepShared<Config, Feed>& shared, int index, int warp) {
  const int panel = task.slice * Config::kValuePanels + index;
  const int entry = task.segment.entry(Config::kReverse), exit = task.segment.exit(Config::kReverse);
  ValueRing<typename Config::T, Feed::kWithW> values(in, shared.values[index], shared.barriers[index], warp,
                                                     !Config::kSummary || panel * kChunk < args.summaries.values);
  auto copier = shared.copier(in, args, task, index);
  const bool copies = shared.kScansCopy && warp == 1;
  if (copies) copier.start();
  StateSlice<Config::kKeyPanels> state(panel * kChunk + warp * kBlock);
  if constexpr (Config::kSummary) {
    state.set_identity(args.summaries.values);
  } else {
    state.load(entry >= 0                             ? args.summaries.matrix(entry, task.v_head)
               : exit >= 0 && args.ends.copies.tensor ? args.ends.copies.matrix(exit, task.v_head)
                                                      : args.ends.first_of(task.segment.sequence, task.v_head));
  }
  // Heads of q that share a state leave it to the first.
  const auto owns_state = [&] { return task.head == task.v_head * grid.per_v_head; };
  unsigned checkpoint = args.ends.chunks_to_checkpoint(in.segments, task.segment);

  for (unsigned step = 0; step < task.steps(); ++step) {
    const int64_t place = Config::kSavesStates ? task.place(in, step) : 0;
    const SavedChunk<Config> saved{args.chunk_states + place, args.chunk_scales + place, panel * kBlocks + warp};
    const auto operands = shared.feed.acquire(step);
    const auto state_scale = [&] {
      if constexpr (Config::kReverse) {
        return step_backwards(state, operands, values, step, saved);
      } else {
        return step_forwards<SweepShared<Config, Feed>::kScanRegisters>(state, operands, values, step, saved);
      }
    }();
    if (copies) copier.template follow<1>(step);
    wgmma_wait<0>(state.sums);
    shared.feed.release(step);
    state_scale.undo(state.sums);
    if constexpr (SweepShared<Config, Feed>::kScansCopy) {
      if (index == Config::kValuePanels - 1 && warp == 2) shared.feed.refill(in, task, step);
    }
    if (Config::kSweep == Sweep::outputs && step + 1 == checkpoint && owns_state()) {
      state.store(args.ends.checkpoint_after(in.segments, task.segment.sequence, task.chunk(step), task.v_head));
      checkpoint += args.ends.checkpoint_chunks;
    }
  }

  if constexpr (Config::kSummary) {
    state.store(args.summaries.matrix(exit, task.v_head));
  } else if constexpr (Config::kSweep != Sweep::states) {
    if (exit < 0 && owns_state()) state.store(args.ends.last_of(task.segment.sequence, task.v_head));
  }
  if (copies) copier.finish();
}

/// The outputs of a sequence that has no slot in the pool. The first warpgroup calls this.
template <class Config>
__device__ void write_zeros(const SweepArguments& args, const Task<Config>& task, Panel& zeros) {
  clear(zeros);
  fence_for_async_readers();
  sync_threads(1, kWarpgroupThreads);
  if (threadIdx.x != 0) return;
  for (unsigned i = 0; i < task.steps() * Config::kValuePanels; ++i) {
    const int panel = task.slice * Config::kValuePanels + i % Config::kValuePanels;
    args.results.store(task.chunk(i / Config::kValuePanels), task.head, panel * kChunk, &zeros);
  }
  tma_commit();
  tma_wait_read<0>();
}

template <class Config, class Feed>
__device__ __forceinline__ void sweep(const KeyInputs& in, const SweepArguments& args, const SweepGrid& grid,
                                      int block) {
  using Shared = SweepShared<Config, Feed>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  const Task<Config> task(in, grid, block);
  if (task.segment.sequence < 0) return;
  if (Config::kSweep == Sweep::outputs && args.ends.is_padding(task.segment.sequence)) {
    if (threadIdx.x < kWarpgroupThreads) write_zeros(args, task, shared.values[0].panels[0][0]);
    return;
  }
  if (threadIdx.x == 0) {
    shared.feed.init_barriers();
    for (ValueBarriers& barriers : shared.barriers) barriers.init();
    fence_barrier_init();
  }
  __syncthreads();

  const int group = warp_index() / kBlocks, warp = warp_index() % kBlocks;
  if (group < Feed::kGroups) {
    shrink_registers<Feed::kRegisters>();
    shared.feed.run(in, args, task, group, warp);
  } else if (Shared::kScansCopy || group < Shared::kGroups - 1) {
    grow_registers<Shared::kScanRegisters>();
    scan(in, args, grid, task, shared, group - Feed::kGroups, warp);
  } else if constexpr (!Shared::kScansCopy) {
    shrink_registers<Shared::kCopierRegisters>();
    if (warp < Config::kValuePanels) copy_values(in, args, task, shared, warp);
  }
}

template <template <class> class Feed, class Config>
__global__ void __launch_bounds__(SweepShared<Config, Feed<Config>>::kThreads, 1)
    one_sweep(const __grid_constant__ KeyInputs in, const __grid_constant__ SweepArguments args,
              const __grid_constant__ SweepGrid grid) {
  sweep<Config, Feed<Config>>(in, args, grid, grid.first_block + blockIdx.x);
}

template <template <class> class Feed, class Forward, class Reverse>
__global__ void __launch_bounds__(SweepShared<Forward, Feed<Forward>>::kThreads, 1)
    two_sweeps(const __grid_constant__ KeyInputs in, const __grid_constant__ SweepArguments forward,
               const __grid_constant__ SweepArguments reverse, const __grid_constant__ SweepGrid grid) {
  // The reverse sweep takes longer, so in each segment its blocks start first.
  const int per_segment = grid.slices * grid.heads;
  const int turn = blockIdx.x / per_segment;
  const int block = turn / 2 * per_segment + blockIdx.x % per_segment;
  if (turn % 2 == 0) {
    sweep<Reverse, Feed<Reverse>>(in, reverse, grid, block);
  } else {
    sweep<Forward, Feed<Forward>>(in, forward, grid, block);
  }
}

template <template <class> class Feed, class... Configs>
gpu::Grid sweep_grid(const SweepGrid& grid) {
  static_assert(((sizeof(SweepShared<Configs, Feed<Configs>>) <= 227 * 1024) && ...));
  return {.blocks = dim3(sizeof...(Configs) * grid.blocks),
          .threads = std::max({SweepShared<Configs, Feed<Configs>>::kThreads...}),
          .shared_bytes = std::max({int{sizeof(SweepShared<Configs, Feed<Configs>>)}...})};
}

template <template <class> class Feed, class T>
void launch_one_sweep(const KeyInputs& in, const SweepArguments& args, const SweepGrid& grid, SweepShape shape,
                      const Call& call) {
  const auto launch = [&]<class Config>(Config) {
    gpu::launch(one_sweep<Feed, Config>, sweep_grid<Feed, Config>(grid), call, in, args, grid);
  };
  using Summary = SweepConfig<T, kHeadPanels, 2, Sweep::summary>;
  if constexpr (Feed<Summary>::kSummarises) {
    if (shape.summary) return launch(Summary{});
  }
  const auto with_keys = [&]<int KeyPanels>() {
    if (shape.value_panels == 2) return launch(SweepConfig<T, KeyPanels, 2, Sweep::outputs>{});
    launch(SweepConfig<T, KeyPanels, 1, Sweep::outputs>{});
  };
  shape.key_panels == 1 ? with_keys.template operator()<1>() : with_keys.template operator()<2>();
}

template <template <class> class Feed, class T>
void launch_two_sweeps(const KeyInputs& in, const SweepArguments& forward, const SweepArguments& reverse,
                       const SweepGrid& grid, SweepShape shape, const Call& call) {
  const auto launch = [&]<int ValuePanels, Sweep First, Sweep Second>() {
    using Forward = SweepConfig<T, kHeadPanels, ValuePanels, First>;
    using Reverse = SweepConfig<T, kHeadPanels, ValuePanels, Second>;
    gpu::launch(two_sweeps<Feed, Forward, Reverse>, sweep_grid<Feed, Forward, Reverse>(grid), call, in, forward,
                reverse, grid);
  };
  if constexpr (Feed<SweepConfig<T, kHeadPanels, 2, Sweep::summary>>::kSummarises) {
    if (shape.summary) return launch.template operator()<2, Sweep::summary, Sweep::gradient_summary>();
  }
  if (shape.value_panels == 2) return launch.template operator()<2, Sweep::states, Sweep::gradients>();
  launch.template operator()<1, Sweep::states, Sweep::gradients>();
}

}  // namespace verglas::hopper::delta_rule
