// The gradient kernel's shared memory, and the warp that fills it.
//
// A task is one side of one span of one group, for one or two tiles of the state's columns. It passes through the
// pipeline as a first step, a step for each slice, and a last step, and the next task's loads follow without a gap.
#pragma once

#include "engines/hopper/mamba2/launch.cuh"
#include "engines/hopper/ptx/cluster.cuh"
#include "engines/hopper/tile/core_matrices.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::mamba2::gradients {

constexpr int kStages = 3;
using StateTile = CoreMatrices<kTile, kTile>;

/// Tiles are indexed by chunk first.
union Stage {
  /// The first step has both. The last has `other`, and `own` then holds the result.
  struct {
    SmemTile own[2][2], other[2][2];
  } keys;
  struct {
    SmemTile rows[2], columns[2];
    StateTile states[2];
    /// This side's half of the other side's state.
    StateTile other_states;
  } slice;
};

struct Task {
  /// Negative after the block's last task.
  int span;
  int group, part;
  Chunk chunks[2];
  /// With `seq_idx`, each run of the span is a task.
  Run run;

  __device__ static Task of(const Span& span, int index, int group, int part, Run run) {
    const auto chunk = [&](int i) {
      return Chunk{span.batch, span.begin + run.in_chunk(i).begin, run.in_chunk(i).size()};
    };
    return {index, group, part, {chunk(0), chunk(1)}, run};
  }
};

struct Shared {
  Stage stages[kStages];
  /// W, rounded, for each warpgroup with MMAs. A thread reads only what it wrote.
  uint4 scores[3][kFragments][kWarpgroupThreads];
  /// In float16, the scales of the rows of the off-diagonal block's dW.
  float across_scales[kChunk];
  Gates gates[kStages][2];
  /// In a first and a last step.
  Task tasks[kStages];
  Pipeline<kStages> pipeline;
  /// The loaders of both sides have reached a task.
  Barrier met;
};

/// The two blocks of a cluster take the two sides of the same tasks, so what they both read comes from memory once.
__device__ inline Side block_side() { return static_cast<Side>(blockIdx.x % 2); }

/// One thread runs this. With `HasRuns`, which is for `seq_idx`, the whole warp does, since it may gather gates.
template <int Tiles, bool HasRuns>
class Loader {
 public:
  __device__ Loader(const GradientParams& params, Shared& shared)
      : a_(params), own_(params.sides[block_side()]), shared_(shared) {}

  __device__ void run() {
    const Extents& sizes = a_.prepared.sizes;
    for (int number = blockIdx.x / 2; number < a_.tasks(); number += gridDim.x / 2) {
      const int index = number / a_.terms.column_parts / sizes.groups;
      const Span span = a_.prepared.spans[index];
      if (!span.has_tokens()) continue;
      const int group = number / a_.terms.column_parts % sizes.groups, part = number % a_.terms.column_parts;
      meet_other_side();
      if constexpr (HasRuns) {
        const Runs runs = a_.prepared.runs_of(index, span.has_resets);
        runs.each(span.tokens(), false,
                  [&](Run run) VERGLAS_INLINED { load_task(Task::of(span, index, group, part, run), runs); });
      } else {
        load_task(Task::of(span, index, group, part, span.tokens()), Runs(nullptr));
      }
    }
    shared_.pipeline.producer_acquire(at_);
    issue([&] { shared_.tasks[at_.index].span = -1, shared_.pipeline.producer_commit(at_); });
  }

 private:
  /// Or the faster side would get so far ahead that the other finds nothing of theirs in L2.
  __device__ void meet_other_side() {
    if (!HasRuns || elect_one()) {
      shared_.met.arrive();
      arrive_at(address_in_block(&shared_.met, 1 - block_side()), true);
    }
    shared_.met.wait(meetings_++);
  }

  template <class Load>
  __device__ __forceinline__ void issue(const Load& load) {
    if (!HasRuns || elect_one()) load();
    if (HasRuns) __syncwarp();
    at_.advance();
  }

  __device__ __forceinline__ void load_task(const Task& task, const Runs& runs) {
    const Extents& sizes = a_.prepared.sizes;
    const bool has_state = !runs.resets_at(task.run.entry(block_side() == kSideB));
    shared_.pipeline.producer_acquire(at_);
    issue([&] { load_keys(task, true); });
#pragma unroll 1
    for (int i = 0; i < sizes.slices_per_group(); ++i) {
      const int slice = task.group * sizes.slices_per_group() + i;
      const int head = slice / sizes.row_tiles, channel = slice % sizes.row_tiles * kTile;
      shared_.pipeline.producer_acquire(at_);
      if (runs) gather_gates(task, head);
      issue([&] { load_slice(task, slice, head, channel, has_state, !runs); });
    }
    shared_.pipeline.producer_acquire(at_);
    issue([&] { load_keys(task, false); });
  }

  __device__ void gather_gates(const Task& task, int head) {
#pragma unroll 1
    for (int chunk = 0; chunk < 2; ++chunk)
      shared_.gates[at_.index][chunk].gather(a_.prepared.gates_of(task.span, head), task.run.in_chunk(chunk));
    // TMA writes them next.
    fence_proxy_async();
    __syncwarp();
  }

  __device__ void load_keys(const Task& task, bool is_first) {
    shared_.tasks[at_.index] = task;
    auto& keys = shared_.stages[at_.index].keys;
    Barrier& full = shared_.pipeline.full[at_];
    full.arrive_expecting((is_first ? 4 : 2) * Tiles * sizeof(SmemTile));
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      const int chunk = i / Tiles, tile = i % Tiles, channel = (task.part * Tiles + tile) * kTile;
      if (is_first) own_.own.load(&keys.own[chunk][tile], task.chunks[chunk], task.group, channel, full);
      own_.other.load(&keys.other[chunk][tile], task.chunks[chunk], task.group, channel, full);
    }
  }

  __device__ void load_slice(const Task& task, int slice, int head, int channel, bool has_state, bool loads_gates) {
    constexpr int kStateBytes = Tiles * sizeof(StateTile);
    const int64_t offset = a_.prepared.saved_tile(task.span, slice, task.part * Tiles);
    auto& to = shared_.stages[at_.index].slice;
    Barrier& full = shared_.pipeline.full[at_];
    full.arrive_expecting(sizeof to.rows + sizeof to.columns + kStateBytes * 3 / 2 +
                          (loads_gates ? sizeof shared_.gates[0] : 0));
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      own_.rows.load(&to.rows[chunk], task.chunks[chunk], head, channel, full);
      own_.columns.load(&to.columns[chunk], task.chunks[chunk], head, channel, full);
    }
    if (has_state) bulk_load(to.states, own_.states + offset, kStateBytes, full);
    // A chunk without tokens loads as zeros.
    for (int tile = 0; !has_state && tile < Tiles; ++tile) own_.rows.load(&to.states[tile], {}, head, channel, full);
    bulk_load(&to.other_states, a_.sides[1 - block_side()].states + offset + block_side() * Tiles * kTile * kTile / 2,
              kStateBytes / 2, full);
    if (loads_gates)
      bulk_load(shared_.gates[at_.index], a_.prepared.gates_of(task.span, head), sizeof shared_.gates[0], full);
  }

  const GradientParams& a_;
  const GradientParams::Operands& own_;
  Shared& shared_;
  PipelineState<kStages> at_{};
  int meetings_ = 0;
};

}  // namespace verglas::hopper::mamba2::gradients
