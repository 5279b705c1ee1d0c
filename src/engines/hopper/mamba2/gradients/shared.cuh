// The gradient kernel's shared memory, and the warp that fills it.
//
// A task is one side of one span of one group, for one or two tiles of the state's columns. It passes through the
// pipeline as a first step, a step for each slice, and a last step, and the next task's loads follow without a gap.
#pragma once

#include "engines/hopper/mamba2/launch.cuh"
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
};

/// Neighbouring blocks take the two sides of the same tasks, so what they both read comes from memory once.
__device__ inline Side block_side() { return static_cast<Side>(blockIdx.x % 2); }

/// One thread runs this.
template <int Tiles>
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
      const Task task{
          index,
          number / a_.terms.column_parts % sizes.groups,
          number % a_.terms.column_parts,
          {{span.batch, span.begin, span.chunk_size(0)}, {span.batch, span.begin + kChunk, span.chunk_size(1)}}};
      load_keys(task, true);
      for (int i = 0; i < sizes.slices_per_group(); ++i) load_slice(task, task.group * sizes.slices_per_group() + i);
      load_keys(task, false);
    }
    shared_.pipeline.producer_acquire(at_);
    shared_.tasks[at_.index].span = -1;
    shared_.pipeline.producer_commit(at_);
  }

 private:
  __device__ void load_keys(const Task& task, bool is_first) {
    shared_.pipeline.producer_acquire(at_);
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
    at_.advance();
  }

  __device__ void load_slice(const Task& task, int slice) {
    constexpr int kStateBytes = Tiles * sizeof(StateTile);
    const int head = slice / a_.prepared.sizes.row_tiles, channel = slice % a_.prepared.sizes.row_tiles * kTile;
    const int64_t offset = a_.prepared.saved_tile(task.span, slice, task.part * Tiles);
    shared_.pipeline.producer_acquire(at_);
    auto& to = shared_.stages[at_.index].slice;
    Barrier& full = shared_.pipeline.full[at_];
    full.arrive_expecting(sizeof to.rows + sizeof to.columns + kStateBytes * 3 / 2 + sizeof shared_.gates[0]);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      own_.rows.load(&to.rows[chunk], task.chunks[chunk], head, channel, full);
      own_.columns.load(&to.columns[chunk], task.chunks[chunk], head, channel, full);
    }
    bulk_load(to.states, own_.states + offset, kStateBytes, full);
    bulk_load(&to.other_states, a_.sides[1 - block_side()].states + offset + block_side() * Tiles * kTile * kTile / 2,
              kStateBytes / 2, full);
    bulk_load(shared_.gates[at_.index], a_.prepared.gates_of(task.span, head), sizeof shared_.gates[0], full);
    at_.advance();
  }

  const GradientParams& a_;
  const GradientParams::Operands& own_;
  Shared& shared_;
  PipelineState<kStages> at_{};
};

}  // namespace verglas::hopper::mamba2::gradients
