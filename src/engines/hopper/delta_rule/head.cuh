// The sizes of a head, and its state as the backward pass stores it.
#pragma once

#include "engines/hopper/tile/core_matrices.cuh"

namespace verglas::hopper::delta_rule {

/// The largest head. The backward pass pads smaller ones to it with zeros.
constexpr int kHead = 2 * kChunk;
constexpr int kHeadTiles = kHead / kChunk, kHeadFragments = kHead / kFragmentSize;

/// A state or its gradient at the edge of a chunk, transposed: V x K.
using ChunkState = CoreMatrices<kHead, kHead>;

}  // namespace verglas::hopper::delta_rule
