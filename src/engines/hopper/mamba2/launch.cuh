// The arguments of the two Mamba-2 kernels, and their launches, each of which has a translation unit for each dtype.
#pragma once

#include "device/launch.cuh"
#include "device/mamba2/passes.cuh"
#include "engines/hopper/mamba2/splits.cuh"
#include "engines/hopper/tile/chunk_map.cuh"

namespace verglas::hopper::mamba2 {

/// The states that a scan reads or writes.
enum States : uint8_t { kInitial, kFinal, kCheckpoints, kSubsplits };

struct ScanParams {
  ChunkMap values, keys, queries, result;
  Prepared prepared;
  Splits splits;
  gpu::Slots slots;
  gpu::Tensor<2> skip;
  gpu::Tensor<4> states[kSubsplits];
  /// [subsplit, slice, ...], in the order of the registers; and [subsplit, head].
  float4* subsplits;
  float* subsplit_log2_decays;
  gpu::bf16* saved;
  bool reverse, is_first_pass;

  __host__ __device__ int blocks() const {
    return (is_first_pass ? splits.subsplits() : splits.count) * prepared.sizes.groups *
           pairs_per_group(prepared.sizes);
  }
};

/// The tiles of the state that the scan holds.
inline int scan_tiles(const Extents& sizes) { return sizes.column_tiles == 3 ? 4 : sizes.column_tiles; }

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
