// TMA loads and stores of one chunk of a [B,T,H,D] tensor. A sequence's last chunk may be short, and the rows after it
// belong to another sequence and may hold NaN. They must load as zeros and must not be stored, which TMA does only for
// rows that are out of bounds.
//
// So the tensor map's row axis is a window of 2^30 rows, and a second axis slides the window until it ends where the
// chunk does. A chunk of n tokens is then the window's last n rows, and the rest of the box is out of bounds.
//
// That window starts before the tensor, but a map's base address must be mapped memory. So the base is the tensor's own
// address, and a third axis subtracts the window's length by wrapping around 2^64. NVIDIA does not promise that TMA's
// addresses wrap; docs/hopper_delta_rule.md states the assumption.
#pragma once

#include "engines/hopper/ptx/tma.cuh"
#include "engines/hopper/tile/smem_tile.cuh"

namespace verglas::hopper {

/// The tokens of one chunk. It has fewer than 64 only at the end of a sequence.
struct Chunk {
  int batch, begin, size;
};

class ChunkMap {
 public:
  ChunkMap() = default;
  /// A box is `rows` tokens by 128 bytes. An absent tensor gives a map that must not be used.
  explicit ChunkMap(const TensorView& x, int rows = kChunk);

  /// Why x cannot be mapped, or an empty string.
  static std::string why_not(const Operand& x);

  /// `channel` is the first of the box. Channels past D are also zeros, or dropped.
  __device__ void load(void* shared, Chunk chunk, int head, int channel, Barrier& done) const {
    tma_load(shared, map_, {channel, kWindow - chunk.size, head, slide(chunk), kWindow}, done);
  }
  __device__ void store(Chunk chunk, int head, int channel, const void* shared) const {
    tma_store(map_, {channel, kWindow - chunk.size, head, slide(chunk), kWindow}, shared);
  }

  template <int Count>
  __device__ void load(SmemTile (&tiles)[Count], Chunk chunk, int head, Barrier& done) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) load(&tiles[i], chunk, head, i * kChunk, done);
  }
  template <int Count>
  __device__ void store(Chunk chunk, int head, const SmemTile (&tiles)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) store(chunk, head, i * kChunk, &tiles[i]);
  }

  /// Brings `boxes` boxes of `width` channels into L2.
  __device__ void prefetch(Chunk chunk, int head, int boxes, int width = kChunk) const {
#pragma unroll 1
    for (int i = 0; i < boxes; ++i)
      tma_prefetch_to_l2(map_, {i * width, kWindow - chunk.size, head, slide(chunk), kWindow});
  }

 private:
  static constexpr int kWindow = 1 << 30;

  __device__ int slide(Chunk chunk) const {
    return chunk.batch * batch_step_ + (chunk.begin + chunk.size) * token_step_;
  }

  CUtensorMap map_;
  int batch_step_, token_step_;
};

}  // namespace verglas::hopper
