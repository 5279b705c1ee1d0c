// The scan's shared memory, and what its lister tells the others.
#pragma once

#include "engines/hopper/mamba2/launch.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::mamba2::scan {

/// A state in one of the `States`. A negative index means none.
struct Place {
  int states = 0, index = -1;
};

/// One iteration of the mainloop.
struct alignas(16) Step {
  static constexpr int kKeep = -1, kEnd = -2;

  /// It is empty in a step that only loads and stores a state.
  Chunk chunk{};
  /// How the state is set before the chunk. 0 clears it. A positive count loads the initial state at `load`, or merges
  /// that many subsplits from `load` on. `kKeep` leaves it as it is, and `kEnd` follows the last step.
  int load_count = kKeep;
  Place load{};
  /// The span under whose index the entering state is saved for the backward pass, or -1.
  int saved_span = -1;
  /// Where the state goes after the chunk.
  Place stores[2]{};
  /// Twice the span's index, plus the chunk's within it.
  int chunk_index = 0;
  /// If the step has one run of that chunk (see device/mamba2/runs.cuh), where in the chunk it starts. Otherwise -1.
  int offset = -1;
};

/// `Scan`'s factors of one chunk of one slice.
struct Factors {
  /// `in` has passed through `as_scaling`.
  PerToken in, out;
  float decay;
  /// In float16, what `in` and `decay` have been multiplied by, and what `out` and the scores have.
  float update_scale, score_scale;
};

struct Slice {
  int group, index, head, channel;
  /// The first of the state's columns that a block has.
  int column = 0;
  bool exists = true;

  __device__ static Slice at(const Extents& sizes, int index) {
    return {index / sizes.slices_per_group(), index, index / sizes.row_tiles, index % sizes.row_tiles * kTile};
  }

  /// One of the two that a block of the scan has. If a group has an odd number of slices, the second consumer of its
  /// last block repeats the first's work and stores nothing.
  __device__ static Slice of_consumer(const Extents& sizes, int consumer) {
    const int pair = blockIdx.x % (sizes.groups * pairs_per_group(sizes)), group = pair / pairs_per_group(sizes);
    const int in_group = pair % pairs_per_group(sizes) * kSlicesPerBlock + consumer;
    Slice slice = at(sizes, group * sizes.slices_per_group() + min(in_group, sizes.slices_per_group() - 1));
    slice.exists = in_group < sizes.slices_per_group();
    return slice;
  }
};

/// N is at most 64 `Tiles`. A scan without `Results` only advances the state.
template <int Tiles, bool Results>
struct Shared {
  static constexpr int kTiles = Tiles, kStages = Results ? (Tiles == 4 ? 2 : 5 - Tiles) : (Tiles == 4 ? 4 : 6);
  static constexpr bool kResults = Results;
  /// How many steps the lister may be ahead.
  static constexpr int kListed = 4;
  using State = PipelineState<kStages>;
  using ListState = PipelineState<kListed>;

  struct Stage {
    SmemTile keys[Tiles], values[kSlicesPerBlock];
  };
  struct StageWithResults : Stage {
    SmemTile queries[Tiles];
    /// W * L * d' + D I, with the results' tokens as rows.
    SmemTile scores[kSlicesPerBlock];
  };

  std::conditional_t<Results, StageWithResults, Stage> stages[kStages];
  SmemTile results[Results ? kSlicesPerBlock : 1];
  Factors factors[kStages][kSlicesPerBlock];
  Step steps[kStages];
  Pipeline<kStages> pipeline;
  /// A consumer's tile of results is free, and holds the gate if there is one; and the consumer has written it.
  Barrier writable[kSlicesPerBlock], written[kSlicesPerBlock];
  /// A D that has a value for each channel.
  float skips[kSlicesPerBlock][kTile];

  /// The lister keeps its next steps in `planned`, since it has few registers.
  Step planned[32], listed_steps[kListed];
  Gates gates[kListed][kSlicesPerBlock];
  Pipeline<kListed> list;
  /// In float16, scratch for the producer's warps.
  float largest[4];
};

}  // namespace verglas::hopper::mamba2::scan
