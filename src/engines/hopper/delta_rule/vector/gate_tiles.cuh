// A chunk of q, k and the vector gates in shared memory.
#pragma once

#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/delta_rule/vector/log_decays.cuh"

namespace verglas::hopper::delta_rule {

/// The blocks of 16 channels in the tiles that K takes.
__device__ inline unsigned key_columns(const KeyInputs& in) { return in.keys > kChunk ? kHeadFragments : kFragments; }

/// A chunk of g, in float32 or in T. A float32 tile has 32 channels.
template <class T>
class GateTiles {
 public:
  __device__ GateTiles(SmemTile* tiles, const KeyInputs& in) : tiles_(tiles), wide_(in.g.dtype == DType::float32) {}

  __host__ __device__ static int count(const KeyInputs& in) {
    return (in.g.dtype == DType::float32 ? 2 : 1) * kHeadTiles;
  }

  __device__ void start_loading(const ChunkMap& map, Chunk chunk, int head, Barrier& done) const {
#pragma unroll 1
    for (int i = 0; i < kHead / width(); ++i) map.load(&tiles_[i], chunk, head, i * width(), done);
  }
  __device__ void start_storing(const ChunkMap& map, Chunk chunk, int head) const {
#pragma unroll 1
    for (int i = 0; i < kHead / width(); ++i) map.store(chunk, head, i * width(), &tiles_[i]);
  }

  __device__ bool is_wide() const { return wide_; }

  template <bool Transposed>
  __device__ void read(Values& x, int token_block, int channel_block) const {
    if (!wide_) return load_values<T, Transposed>(x, tiles_, token_block, channel_block);
#pragma unroll
    for (int e = 0; e < 8; ++e) x[e] = wide_element<Transposed>(token_block, channel_block, e);
  }

  __device__ void write_transposed(int token_block, int channel_block, const Values& x) const {
    if (!wide_) return store_values<T, true>(tiles_, token_block, channel_block, x);
#pragma unroll
    for (int e = 0; e < 8; ++e) wide_element<true>(token_block, channel_block, e) = x[e];
  }

  /// A block's logs overwrite inputs of its own tokens and its own pair of blocks of channels, and none of a later
  /// block.
  __device__ void store_logs(const LogDecays& logs, int token_block, unsigned channel_block) const {
    logs.store(tiles_, token_block, wide_ ? wide_column(channel_block) : channel_block);
  }
  /// Once all are stored, this puts those of one block of tokens where a 16-bit g would be.
  __device__ void gather_logs(int token_block, unsigned channel_blocks) const {
#pragma unroll 1
    for (unsigned block = 2; wide_ && block < channel_blocks; ++block) {
      const LogDecays logs = LogDecays::load(fragment_address<false>(tiles_, token_block, wide_column(block)));
      __syncwarp();
      logs.store(tiles_, token_block, block);
      __syncwarp();
    }
  }

 private:
  // 0, 1, 4, 5, 8 and so on: the start of the tile that has the block's float32 inputs.
  __device__ static unsigned wide_column(unsigned block) { return block + (block & ~1U); }
  __device__ int width() const { return wide_ ? kChunk / 2 : kChunk; }

  template <bool Transposed>
  __device__ float& wide_element(unsigned token_block, unsigned channel_block, int e) const {
    const unsigned token = Transposed ? column_of(e) : row_of(e);
    const unsigned channel = channel_block % 2 * kFragmentSize + (Transposed ? row_of(e) : column_of(e));
    std::byte* block = tiles_[channel_block / 2].bytes + token_block * kFragmentSize * 128;
    return reinterpret_cast<float*>(block + swizzled(token, channel / 4))[channel % 4];
  }

  SmemTile* tiles_;
  bool wide_;
};

/// Consecutive tiles that hold q, k, g and GDN-2's b, for one chunk and value head.
template <class T>
class KeyTiles {
 public:
  using Rows = SmemTile[kHeadTiles];

  __device__ KeyTiles(SmemTile* first, const KeyInputs& in) : rows_(reinterpret_cast<Rows*>(first)), in_(in) {}

  __host__ __device__ static int count(const KeyInputs& in) {
    return (in.has_b() ? 3 : 2) * kHeadTiles + GateTiles<T>::count(in);
  }

  /// 0 is q, 1 is k, and 2 the first two tiles of g.
  __device__ Rows& rows(int which) const { return rows_[which]; }
  __device__ Rows& q() const { return rows_[0]; }
  __device__ Rows& k() const { return rows_[1]; }
  /// E replaces g.
  __device__ Rows& e() const { return rows_[2]; }
  __device__ GateTiles<T> g() const { return {rows_[2], in_}; }
  __device__ Rows& b() const { return rows_[2 + GateTiles<T>::count(in_) / kHeadTiles]; }

  /// One thread calls this. It arrives at `done`.
  __device__ void start_loading(Chunk chunk, int head, Barrier& done) const {
    done.arrive_expecting(count(in_) * sizeof(SmemTile));
    in_.q.load(q(), chunk, head / in_.group, done);
    in_.k.load(k(), chunk, head / in_.group, done);
    g().start_loading(in_.vector_g, chunk, head, done);
    if (in_.has_b()) in_.b.load(b(), chunk, head, done);
  }

  __device__ static void prefetch(const KeyInputs& in, Chunk chunk, int head) {
    in.q.prefetch(chunk, head / in.group, kHeadTiles);
    in.k.prefetch(chunk, head / in.group, kHeadTiles);
    in.vector_g.prefetch(chunk, head, GateTiles<T>::count(in), kHead / GateTiles<T>::count(in));
    if (in.has_b()) in.b.prefetch(chunk, head, kHeadTiles);
  }

 private:
  Rows* rows_;
  const KeyInputs& in_;
};

/// This lane's addresses of the fragments in one block of a chunk's tokens, by block of channels. Its two instructions
/// for each step replace a dozen.
class FragmentCursor {
 public:
  __device__ explicit FragmentCursor(uint32_t first) : address_(first) {}

  /// `rows` is as in `KeyTiles::rows`, and `blocks` counts further blocks of tokens.
  __device__ uint32_t address(int rows, int blocks = 0) const {
    return address_ + rows * kHeadTiles * sizeof(SmemTile) + blocks * kFragmentSize * 128;
  }
  /// From `column` to the next. The swizzle has a column's two low bits in bits 5 and 6 of the address, XORed with the
  /// row.
  __device__ void advance(unsigned column) {
    address_ = column % 2 == 0 ? address_ ^ 32 : (address_ ^ 96) + column / 2 % 2 * sizeof(SmemTile);
  }

 private:
  uint32_t address_;
};

/// Turns a transposed block of gate inputs into log2 of their decays, times `factor`. Nothing decays from token
/// `real_tokens` of the block on.
__device__ inline void to_log_decays(Values& x, const Activations& activations, float rate, LaneRows bias,
                                     int real_tokens, float factor = 1) {
  activations.with_known_gate([&](const Activations& known) {
    assign(x, [&](int e) { return known.log2_decay(x[e] + bias[e], rate, factor); });
  });
  if (real_tokens < kFragmentSize) assign(x, [&](int e) { return column_of(e) < real_tokens ? x[e] : 0; });
}

/// A block of GDN-2's b, activated.
template <class T, bool Transposed>
__device__ void load_b(Values& b, const SmemTile* tiles, int token_block, int channel_block,
                       const Activations& activations) {
  load_values<T, Transposed>(b, tiles, token_block, channel_block);
  if (activations.beta_range == 0) return;
#pragma unroll
  for (int e = 0; e < 8; ++e) b[e] = activations.beta(b[e]);
}

}  // namespace verglas::hopper::delta_rule
