// The serial part of the delta rule: a sweep carries a state along a segment, chunk by chunk.
//
// Each block has one or two scan warpgroups, and a feed that supplies each chunk's operands.
#pragma once

#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/delta_rule/scan/cuts.cuh"
#include "engines/hopper/delta_rule/tiled.cuh"

namespace verglas::hopper::delta_rule {

enum class Sweep {
  /// S forwards, which gives O.
  outputs,
  /// S forwards, which gives U and the S that enters each chunk.
  states,
  /// D = dS backwards, which gives dZ and the D that leaves each chunk.
  gradients,
  /// The summaries of the segments that a forward or a backward sweep leaves by a cut.
  summary,
  gradient_summary,
};

/// In float16, the scale of each value channel of a chunk's saved state, and of its U or dZ. See `RowScale`.
struct alignas(16) ChunkScales {
  float state[kHead], result[kHead];
};

struct SweepArguments {
  /// v or dO; w, for GDN-2; and O, U or dZ.
  ChunkMap values, w, results;
  Ends ends;
  Summaries summaries;
  /// All by slot, then by value head.
  ChunkState* chunk_states;
  ChunkScales* chunk_scales;
  void* records;
};

/// Blocks go by slice of V, then by head, then by segment.
struct SweepGrid {
  int slices, heads;
  /// How many of `heads` share one head of each tensor.
  int per_q_head, per_v_head;
  /// The part of one sweep's blocks that a launch has.
  int first_block, blocks;
};

/// Which instance of a sweep to run.
struct SweepShape {
  int key_panels;
  /// Panels of V in a block's slice: one warpgroup for each.
  int value_panels;
  bool summary;
};

template <class Element, int KeyPanels, int ValuePanels, Sweep Kind>
struct SweepConfig {
  using T = Element;
  static constexpr int kKeyPanels = KeyPanels, kValuePanels = ValuePanels;
  static constexpr Sweep kSweep = Kind;
  static constexpr bool kSummary = Kind == Sweep::summary || Kind == Sweep::gradient_summary;
  static constexpr bool kReverse = Kind == Sweep::gradients || Kind == Sweep::gradient_summary;
  static constexpr bool kReadsQ = Kind == Sweep::outputs || kReverse;
  static constexpr bool kSavesStates = Kind == Sweep::states || Kind == Sweep::gradients;
};

/// A block's work.
template <class Config>
struct Task {
  Segment segment;
  int slice, head, q_head, k_head, v_head;

  __device__ Task(const KeyInputs& in, const SweepGrid& grid, int block)
      : slice(uniform(block % grid.slices)),
        head(uniform(block / grid.slices % grid.heads)),
        q_head(uniform(head / grid.per_q_head)),
        k_head(uniform(head / grid.per_v_head / in.group)),
        v_head(uniform(head / grid.per_v_head)) {
    const int index = block / grid.slices / grid.heads;
    segment = (Config::kSummary ? in.segments.at_cuts(Config::kReverse)[index] : in.segments[index]).uniform();
  }

  __device__ unsigned steps() const { return segment.chunks(); }
  /// `step` is below `steps()`.
  __device__ Chunk chunk(unsigned step) const { return segment.chunk(Config::kReverse ? steps() - 1 - step : step); }
  /// The index of that chunk and this head in the workspace's arrays.
  __device__ int64_t place(const KeyInputs& in, unsigned step) const {
    return int64_t{in.segments.slot_of(segment.sequence, chunk(step))} * in.v_heads + v_head;
  }
};

/// What a feed gives the scan for one chunk. With the diagonal factors `write`, `erase`, `read`, `carry` and `decay`:
///
///   U  = T (write V - erase E S)              dZ = T' (P' dO + carry K D)
///   O  = read Q S + P U                       D- = decay D + Q' read dO - E' erase dZ
///   S+ = decay S + K' carry U
///
/// T is in fp16, and the others in the call's dtype. T is the inverse of a balanced matrix, so this U and dZ differ
/// from the recurrence's by a factor for each token, which `to_u()` and `to_d_z()` give.
template <class Keys, class Square, class Factors>
struct ChunkOperands {
  const Keys *q, *e, *k;
  const Square *t, *p;
  const Factors& factors;
};

enum class FeedKind {
  /// For a scalar gate: prepares each chunk inside the sweep.
  preparing,
  /// Load what an earlier kernel prepared.
  scalar_records,
  vector_records,
};

/// Each feed has its own source files, for each T.
template <class T, FeedKind Kind>
void launch_forward_sweep(const KeyInputs& in, const SweepArguments& forward, const SweepGrid& grid, SweepShape shape,
                          const Call& call);

/// The two sweeps of the backward pass do not depend on each other, so they share one launch.
template <class T, FeedKind Kind>
void launch_backward_sweeps(const KeyInputs& in, const SweepArguments& forward, const SweepArguments& reverse,
                            const SweepGrid& grid, SweepShape shape, const Call& call);

}  // namespace verglas::hopper::delta_rule
