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

  /// It may be empty.
  Chunk chunk{};
  /// Before the chunk the state becomes zero, or `load`, or the merge of this many pieces from `load` on. Or `kKeep`,
  /// or `kEnd` after the last step.
  int load_count = kKeep;
  Place load{};
  /// The span for which that state is saved, or -1.
  int saved_span = -1;
  /// Where the state goes after the chunk.
  Place stores[2]{};
};

/// One of a block's slices. A group may have an odd number, and the last block then computes its first twice.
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

/// The state has `Tiles` tiles of columns. A scan without `Results` only advances it.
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
};

}  // namespace verglas::hopper::mamba2::scan
