// Copies chunks of a [B,T,H,D] tensor by TMA, and stops at the end of each chunk: the rows past it, which belong to
// another sequence and may hold NaN, load as zeros and are not stored.
//
// The map has a window of 2^30 rows, and an axis that slides it so that it ends where the chunk does. A chunk of n
// tokens is then the window's last n rows, and the rest of the box is out of bounds. The window starts before the
// tensor, but the map's base address has to be mapped memory, so one more axis steps back by wrapping around 2^64.
#pragma once

#include "engines/hopper/delta_rule/panels.cuh"
#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper::delta_rule {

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
  __device__ void load(Panel (&panels)[Count], Chunk chunk, int head, Barrier& done) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) load(&panels[i], chunk, head, i * kChunk, done);
  }
  template <int Count>
  __device__ void store(Chunk chunk, int head, const Panel (&panels)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) store(chunk, head, i * kChunk, &panels[i]);
  }

  /// Brings `boxes` boxes of `width` channels into L2.
  __device__ void prefetch(Chunk chunk, int head, int boxes, int width = kChunk) const {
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

}  // namespace verglas::hopper::delta_rule
