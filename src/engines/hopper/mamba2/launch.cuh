// The arguments of the two Mamba-2 kernels, and their launches, each of which has a translation unit for each dtype.
#pragma once

#include "device/launch.cuh"
#include "device/mamba2/passes.cuh"
#include "engines/hopper/mamba2/raw_scores.cuh"
#include "engines/hopper/mamba2/splits.cuh"
#include "engines/hopper/tile/chunk_map.cuh"

namespace verglas::hopper::mamba2 {

/// The states that a scan reads or writes.
enum States : uint8_t { kInitial, kFinal, kCheckpoints, kSubsplits };

/// The tiles of the state that the scan holds.
__host__ __device__ inline int scan_tiles(const Extents& sizes) {
  return sizes.column_tiles == 3 ? 4 : sizes.column_tiles;
}

struct ScanParams {
  ChunkMap values, keys, queries, result, gate;
  Prepared prepared;
  /// [span, chunk, group].
  RawScores* raw_scores;
  Splits splits;
  gpu::Slots slots;
  gpu::Tensor<2> skip;
  gpu::Tensor<4> states[kSubsplits];
  /// [subsplit, slice, ...], in the order of the registers; and [subsplit, head].
  float4* subsplits;
  float* subsplit_log2_decays;
  gpu::bf16* saved;
  bool has_gate, activates_gate, reverse;

  __device__ bool has_skip_for_each_channel() const { return skip.strides[1] != 0; }
  __device__ RawScores& raw_scores_of(int chunk_index, int group) const {
    return raw_scores[int64_t{chunk_index} * prepared.sizes.groups + group];
  }
  __device__ float4* subsplit(int index, int slice, int column = 0) const {
    const Extents& sizes = prepared.sizes;
    const int64_t tile = (int64_t{index} * sizes.heads * sizes.row_tiles + slice) * scan_tiles(sizes) + column / kTile;
    return subsplits + tile * (kTile * kTile / 4);
  }
  __device__ float& subsplit_log2_decay(int index, int head) const {
    return subsplit_log2_decays[int64_t{index} * prepared.sizes.heads + head];
  }
};

/// A scan takes these three launches, in this order. The first does nothing unless sequences are split, and the second
/// is for a scan with results.
template <class T>
void launch_first_pass(const Call& call, const ScanParams& params);
template <class T>
void launch_raw_scores(const Call& call, const ScanParams& params);
template <class T>
void launch_scan(const Call& call, const ScanParams& params, bool has_results);

struct GradientParams {
  struct Operands {
    ChunkMap rows, columns, own, other, result;
    const gpu::bf16* states;
  };

  Operands sides[2];
  Prepared prepared;
  AllStepTerms terms;

  __host__ __device__ int tasks() const { return prepared.sizes.spans * prepared.sizes.groups * terms.column_parts; }
};

/// How many tiles of the state's columns a block of the gradient kernel takes.
inline int gradient_tiles(const Extents& sizes) { return sizes.column_tiles % 2 == 0 ? 2 : 1; }

template <class T>
void launch_gradients(const Call& call, const GradientParams& params, int processors);

}  // namespace verglas::hopper::mamba2
