// The types of the scan, which is the serial part of the delta rule: it carries a state along a segment, chunk by
// chunk. kernel.cuh has the kernel, and steps.cuh the arithmetic of one chunk.
#pragma once

#include "engines/hopper/delta_rule/head.cuh"
#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/delta_rule/scan/merge.cuh"

namespace verglas::hopper::delta_rule {

enum class ScanKind {
  /// The state S, forwards. It writes O.
  outputs,
  /// S forwards, in the backward pass. It writes U, and the S that enters each chunk.
  states,
  /// The state's gradient D, backwards. It writes dZ, and the D that leaves each chunk.
  gradients,
  /// The summary [N | M] of each split that the scan leaves at a split point: all but a sequence's last in a forward
  /// scan, and all but its first in a reverse scan. See merge.cuh.
  summary,
  gradient_summary,
};

/// In float16, the scale of each value channel of a chunk's saved state, and of its U or dZ. See `RowScale`.
struct alignas(16) ChunkScales {
  float state[kHead], result[kHead];
};

struct ScanArguments {
  /// The input v or dO; GDN-2's w; and the output O, U or dZ.
  ChunkMap values, w, results;
  Ends ends;
  Summaries summaries;
  /// All by chunk index, then by value head.
  ChunkState* chunk_states;
  ChunkScales* chunk_scales;
  void* prepared_chunks;
};

/// How blocks are numbered: the slice of V varies fastest, then the head, then the segment.
struct ScanGrid {
  int slices, heads;
  /// How many of `heads` share one head of each tensor.
  int per_q_head, per_v_head;
  /// The range of the scan's blocks that this launch runs.
  int first_block, blocks;
};

/// Which instance of a scan to run.
struct ScanShape {
  int key_tiles;
  /// The 64-channel tiles of V that a block takes. Each has a consumer warpgroup.
  int value_tiles;
  bool summary;
};

template <class Element, int KeyTiles, int ValueTiles, ScanKind Kind>
struct ScanConfig {
  using T = Element;
  static constexpr int kKeyTiles = KeyTiles, kValueTiles = ValueTiles;
  static constexpr ScanKind kKind = Kind;
  static constexpr bool kSummary = Kind == ScanKind::summary || Kind == ScanKind::gradient_summary;
  static constexpr bool kReverse = Kind == ScanKind::gradients || Kind == ScanKind::gradient_summary;
  static constexpr bool kReadsQ = Kind == ScanKind::outputs || kReverse;
  static constexpr bool kSavesStates = Kind == ScanKind::states || Kind == ScanKind::gradients;
};

/// A block's work.
template <class Config>
struct Task {
  Segment segment;
  int slice, head, q_head, k_head, v_head;

  __device__ Task(const KeyInputs& in, const ScanGrid& grid, int block)
      : slice(uniform(block % grid.slices)),
        head(uniform(block / grid.slices % grid.heads)),
        q_head(uniform(head / grid.per_q_head)),
        k_head(uniform(head / grid.per_v_head / in.group)),
        v_head(uniform(head / grid.per_v_head)) {
    const int index = block / grid.slices / grid.heads;
    segment = (Config::kSummary ? in.segments.at_split_points(Config::kReverse)[index] : in.segments[index]).uniform();
  }

  __device__ unsigned steps() const { return segment.chunks(); }
  /// `step` is below `steps()`.
  __device__ Chunk chunk(unsigned step) const { return segment.chunk(Config::kReverse ? steps() - 1 - step : step); }
  /// The index of that chunk and this head in the workspace's arrays.
  __device__ int64_t place(const KeyInputs& in, unsigned step) const {
    return int64_t{in.segments.index_of(segment.sequence, chunk(step))} * in.v_heads + v_head;
  }
};

/// What a producer gives the consumers for one chunk. S is the K x V state that enters the chunk, and S+ the one that
/// leaves it. D is the gradient of S+, and D- that of S. E holds the keys that erase, and is K with a scalar gate. P is
/// the causally masked, decayed Q K', and T the WY representation's triangular inverse. U holds the values that are
/// written to the state, and dZ is the gradient of the residual that T multiplies. A prime transposes. With the
/// diagonal factors `write`, `erase`, `read`, `carry` and `decay`:
///
///   U  = T (write V - erase E S)              dZ = T' (P' dO + carry K D)
///   O  = read Q S + P U                       D- = decay D + Q' read dO - E' erase dZ
///   S+ = decay S + K' carry U
///
/// This is the WY representation of docs/delta_rule.md, with diagonal factors pulled out of its matrices. T is in fp16,
/// and the others in the call's dtype. T is the inverse of a balanced matrix, so this U and dZ differ from the
/// recurrence's by a factor for each token, which `to_u()` and `to_d_z()` give.
template <class Keys, class Square, class Factors>
struct ChunkOperands {
  const Keys *q, *e, *k;
  const Square *t, *p;
  const Factors& factors;
};

enum class ProducerKind {
  /// For a scalar gate: prepares each chunk inside the scan.
  preparing,
  /// Load what an earlier kernel prepared.
  scalar_loading,
  vector_loading,
};

/// Each producer is instantiated in source files of its own, one for each T, to keep them quick to compile.
template <class T, ProducerKind Kind>
void launch_forward_scan(const KeyInputs& in, const ScanArguments& forward, const ScanGrid& grid, ScanShape shape,
                         const Call& call);

/// The two scans of the backward pass do not depend on each other, so they share one launch.
template <class T, ProducerKind Kind>
void launch_backward_scans(const KeyInputs& in, const ScanArguments& forward, const ScanArguments& reverse,
                           const ScanGrid& grid, ScanShape shape, const Call& call);

}  // namespace verglas::hopper::delta_rule
