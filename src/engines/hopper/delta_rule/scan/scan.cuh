// The types of the scan, which is the serial part of the delta rule: it carries a state along a segment, chunk by
// chunk. kernel.cuh has the kernel, and steps.cuh the arithmetic of one chunk.
#pragma once

#include "engines/hopper/delta_rule/overlap.cuh"
#include "engines/hopper/delta_rule/saved.cuh"
#include "engines/hopper/delta_rule/scan/merge.cuh"

namespace verglas::hopper::delta_rule {

struct ScanArguments {
  /// The input v or dO; GDN-2's w; and the output O or dZ.
  ChunkMap values, w, results;
  bool writes_results = true;
  /// For a scan that only saves the states between chunks.
  bool skips_single_chunks = false;
  /// The channel at which the values start. Past the end of V they are all zero.
  int first_value = 0;
  Ends ends{};
  Summaries summaries{};
  SavedChunks saved{};
  /// By chunk index, then by value head.
  void *prepared_chunks = nullptr, *decayed_chunks = nullptr;
  ReadyFlags ready{};
  /// Whether the scan runs beside the kernel before it, which is a prepare kernel or the other direction's scan.
  bool runs_beside = false;
};

/// How blocks are numbered: the slice of V varies fastest, then the head, then the batch of segments. Batch b has the
/// segments b, b + `batches`, and so on. In a summary scan the slice varies slowest instead, because the blocks of the
/// last slices often have nothing to do.
struct ScanGrid {
  /// Short segments are batched so that one's loads and preparation overlap the scan of the one before.
  static constexpr int kLargestBatch = 16;

  int slices, heads;
  /// How many of `heads` share one head of each tensor.
  int per_q_head, per_v_head;
  int segments, batches;
  /// The range of the scan's blocks that this launch runs.
  int first_block, blocks;
};

/// Which instance of a scan to run.
struct ScanShape {
  /// K, in tiles of 64.
  int key_tiles;
  /// The 64-channel tiles of V that a block takes. Each has a consumer warpgroup.
  int value_tiles;
  /// A summary scan finds [N | M] for each split that the scan leaves at a split point: all but a sequence's last in a
  /// forward scan, and all but its first in a reverse scan. See merge.cuh.
  bool summary = false;

  bool operator==(const ScanShape&) const = default;
};

/// A forward scan carries the state S and writes O. A reverse scan carries its gradient D, and writes dZ.
template <class Element, bool Reverse, ScanShape Shape>
struct ScanConfig {
  using T = Element;
  static constexpr int kKeyTiles = Shape.key_tiles, kValueTiles = Shape.value_tiles;
  static constexpr bool kSummary = Shape.summary, kReverse = Reverse;
  static constexpr bool kOutputs = !kReverse && !kSummary, kReadsQ = kOutputs || kReverse;
  /// With one consumer, the mainloops of all roles together barely fit the instruction cache even without batches.
  static constexpr bool kTakesBatches = kValueTiles > 1 && !kSummary;
};

/// A block's segments, in shared memory. Its steps are numbered through all of them.
struct SegmentBatch {
  Segment segments[ScanGrid::kLargestBatch];
  /// The step after each segment's last.
  unsigned ends[ScanGrid::kLargestBatch];
  /// The segment of each of the first steps.
  static constexpr unsigned kListedSteps = 64;
  uint8_t by_step[kListedSteps];
};

/// A block's work: one head and one slice of V, for each segment of its batch.
template <class Config>
struct Task {
  const SegmentBatch& batch;
  int slice, head, q_head, k_head, v_head;
  bool has_several;
  unsigned steps;
  /// Loads from shared memory are slow beside wgmmas, so a block that has one segment keeps it in registers.
  Segment first;

  /// The chunk that the block takes in this step, which must be below `steps`.
  __device__ SequenceChunk at(unsigned step) const {
    Segment segment = first;
    unsigned end = steps;
    if (Config::kTakesBatches && has_several) {
      int index = batch.by_step[min(step, SegmentBatch::kListedSteps - 1)];
      while (step >= SegmentBatch::kListedSteps && step >= batch.ends[index]) ++index;
      segment = batch.segments[index], end = batch.ends[index];
    }
    const int steps_left = end - step;
    return {segment.sequence, segment.chunk(Config::kReverse ? steps_left - 1 : segment.chunks() - steps_left)};
  }
  __device__ Chunk chunk(unsigned step) const { return at(step).chunk; }
  /// The index of that chunk and this head in the array of prepared chunks.
  __device__ int place(const KeyInputs& in, unsigned step) const {
    const auto [sequence, chunk] = at(step);
    return in.segments.index_of(sequence, chunk) * in.v_heads + v_head;
  }
};

/// What a producer gives the consumers for one chunk, and the equations of a step. A prime transposes.
///
///   S, S+    the K x V states that enter and leave the chunk
///   D, D-    the gradients of S+ and of S
///   E        the keys that erase; with a scalar gate they are K
///   P, T     the causally masked, decayed Q K', and the WY representation's triangular inverse
///   U        the values that are written to the state
///   dZ       the gradient of the residual that T multiplies
///
/// `write`, `erase`, `strength`, `read`, `carry` and `decay` are diagonal factors, which hold the decays, beta and the
/// norms. `ScalarFactors` in scalar/preparation.cuh has their values for a scalar gate.
///
///   U  = T (write V - erase E S)              dZ = T' (P' dO + carry K D)
///   O  = read Q S + P strength U              D- = decay D + Q' read dO - E' erase dZ
///   S+ = decay S + K' carry U
///
/// This is the WY representation of docs/delta_rule.md, with diagonal factors pulled out of its matrices. T is in fp16,
/// and the others in the call's dtype. All of them are those of the balanced recurrence that inverse.cuh describes.
template <class Square, class Factors>
struct ChunkOperands {
  const SmemTile *q, *e, *k;
  const Square *t, *p;
  const Factors& factors;
};

/// Whether the producer multiplies P by `strength`, which spares each consumer that work. In fp16 a small beta would
/// make the product subnormal.
template <class Config>
constexpr bool kStrengthIsInP = !Config::kReverse && std::is_same_v<typename Config::T, gpu::bf16>;

/// Runs the instance of `Producer::kShapes` that has this shape. Each producer and dtype is instantiated in
/// a source file of its own, to keep them quick to compile.
template <class Producer, class T, bool Reverse>
void launch_scan(const KeyInputs& in, const ScanArguments& args, const ScanGrid& grid, ScanShape shape,
                 const Call& call);
using ScanLauncher = void(const KeyInputs&, const ScanArguments&, const ScanGrid&, ScanShape, const Call&);

}  // namespace verglas::hopper::delta_rule
