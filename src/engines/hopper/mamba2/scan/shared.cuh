// The scan's shared memory, and what its loading warp tells the others.
#pragma once

#include "engines/hopper/mamba2/launch.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::mamba2::scan {

/// A state in one of the `States`. A negative slot means none.
struct Place {
  int states = 0, slot = -1;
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
};

/// One of a block's two slices. If a group has an odd number of slices, the second consumer of its last block repeats
/// the first's work and stores nothing.
struct Slice {
  int group, index, head, channel;
  bool exists;

  __device__ Slice(const Extents& sizes, int consumer) {
    const int pair = blockIdx.x % (sizes.groups * pairs_per_group(sizes));
    const int in_group = pair % pairs_per_group(sizes) * kSlicesPerBlock + consumer;
    exists = in_group < sizes.slices_per_group();
    group = pair / pairs_per_group(sizes);
    index = group * sizes.slices_per_group() + (exists ? in_group : in_group - 1);
    head = index / sizes.row_tiles;
    channel = index % sizes.row_tiles * kTile;
  }
};

/// N is at most 64 `Tiles`. A scan without `Results` only advances the state.
template <int Tiles, bool Results>
struct Shared {
  static constexpr int kTiles = Tiles, kStages = Results ? (Tiles == 4 ? 2 : 5 - Tiles) : (Tiles == 4 ? 4 : 6);
  static constexpr bool kResults = Results;
  using State = PipelineState<kStages>;

  struct Stage {
    SmemTile keys[Tiles], values[kSlicesPerBlock];
  };
  struct StageWithResults : Stage {
    SmemTile queries[Tiles];
    /// W * L * d', with the results' tokens as rows.
    SmemTile scores[kSlicesPerBlock];
  };
  struct Factors {
    PerToken in, out;
  };

  std::conditional_t<Results, StageWithResults, Stage> stages[kStages];
  SmemTile results[Results ? kSlicesPerBlock : 1];
  Gates gates[kStages][kSlicesPerBlock];
  Factors factors[kStages][kSlicesPerBlock];
  /// D, for each channel.
  float skips[kSlicesPerBlock][kTile];
  Step steps[kStages];
  Pipeline<kStages> pipeline;
  /// The producer has written a stage's scores and factors.
  StageBarriers<kStages> prepared;
  /// A consumer has written its tile of results, and TMA has read it.
  Barrier written[kSlicesPerBlock], stored[kSlicesPerBlock];
  /// In float16, what each row of the scores has been multiplied by.
  PerToken score_scales[kStages][kSlicesPerBlock];
};

}  // namespace verglas::hopper::mamba2::scan
