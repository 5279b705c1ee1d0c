// Products of per-channel decays over runs of tokens, for any gate.
//
// exp(G[i] - G[j]) cannot be split as exp(G[i]) exp(-G[j]), which overflows. So the pairs j < i are sorted by level:
// the highest bit in which i and j differ. At level l they lie in neighbouring runs of 2^l tokens, and the decay
// between them is that from j to the end of its run, times that from the start of the next run through i. Both are at
// most 1. Nothing is subtracted, so a steep gate costs no precision.
#pragma once

#include "engines/hopper/delta_rule/head.cuh"
#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// A block has this many levels.
constexpr int kLevels = 4;

/// Tokens are the rows of a block, or its columns if it is `Transposed`.
template <bool Transposed>
class Decays {
 public:
  /// Through this token from the start of its run; after it to the end of the run; and over the whole run.
  Values through, after, whole;

  Decays() = default;
  /// Runs of one token.
  __device__ explicit Decays(const Values& decay) {
#pragma unroll
    for (int e = 0; e < 8; ++e) through[e] = whole[e] = decay[e], after[e] = 1;
  }

  /// The token's side of the decay between any pair of this level. The runs are those of that level.
  __device__ float side(int level, int e) const { return is_later(level, e) ? through[e] : after[e]; }

  /// Doubles the runs, from those of `level`.
  __device__ void merge(int level) {
    Values other;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      // In a transposed block, a pair of values shares its run from level 1 on.
      const bool shared = Transposed && level > 0 && e % 2 == 1;
      other[e] = shared                ? other[e - 1]
                 : in_registers(level) ? whole[e ^ bit(level)]
                                       : __shfl_xor_sync(gpu::kAllLanes, whole[e], bit(level));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (is_later(level, e)) {
        through[e] *= other[e];
      } else {
        after[e] *= other[e];
      }
      whole[e] *= other[e];
    }
  }

 private:
  // Bit `level` of a token's number is a bit of e, or else of the lane.
  __device__ static constexpr bool in_registers(int level) { return level == 3 || (Transposed && level == 0); }
  __device__ static constexpr int bit(int level) {
    return Transposed ? (level == 0 ? 1 : 1 << (level - 1)) : (level == 3 ? 2 : 4 << level);
  }
  __device__ static bool is_later(int level, int e) {
    return ((in_registers(level) ? e : lane_index()) & bit(level)) != 0;
  }
};

/// A chunk of g in shared memory, in float32 or in T. A float32 tile has 32 channels.
template <class T>
class GateTiles {
 public:
  __device__ GateTiles(SmemTile* tiles, const KeyInputs& in) : tiles_(tiles), wide_(in.g.dtype == DType::float32) {}

  __host__ __device__ static int count(const KeyInputs& in) {
    return (in.g.dtype == DType::float32 ? 2 : 1) * kHeadTiles;
  }

  __device__ void start_loading(const ChunkMap& map, Chunk chunk, int head, Barrier& done) const {
    for (int i = 0; i < kHead / width(); ++i) map.load(&tiles_[i], chunk, head, i * width(), done);
  }
  __device__ void start_storing(const ChunkMap& map, Chunk chunk, int head) const {
    for (int i = 0; i < kHead / width(); ++i) map.store(chunk, head, i * width(), &tiles_[i]);
  }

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

 private:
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

/// One thread starts the loads of q, k, g and any b, and arrives at `done`.
template <class T>
__device__ void start_loading_keys(const KeyInputs& in, const ChunkTask& task, SmemTile (&q)[kHeadTiles],
                                   SmemTile (&k)[kHeadTiles], const GateTiles<T>& g, SmemTile* b, Barrier& done) {
  done.arrive_expecting(((in.has_b() ? 3 : 2) * kHeadTiles + g.count(in)) * sizeof(SmemTile));
  in.q.load(q, task.chunk, task.head / in.group, done);
  in.k.load(k, task.chunk, task.head / in.group, done);
  g.start_loading(in.vector_g, task.chunk, task.head, done);
  for (int i = 0; in.has_b() && i < kHeadTiles; ++i) in.b.load(b + i, task.chunk, task.head, i * kChunk, done);
}

template <class T>
__device__ void prefetch_keys(const KeyInputs& in, const ChunkTask& task) {
  in.q.prefetch(task.chunk, task.head / in.group, kHeadTiles);
  in.k.prefetch(task.chunk, task.head / in.group, kHeadTiles);
  in.vector_g.prefetch(task.chunk, task.head, GateTiles<T>::count(in), kHead / GateTiles<T>::count(in));
  if (in.has_b()) in.b.prefetch(task.chunk, task.head, kHeadTiles);
}

/// Turns gate inputs into log2 of their decays. `real(e)` is false past the end of the chunk, where nothing decays.
template <class Bias, class Real>
__device__ void to_log_decays(Values& x, const Activations& activations, float rate, const Bias& bias, Real real) {
  activations.with_known_gate([&](const Activations& known) {
    assign(x, [&](int e) {
      const float log2_decay = known.log2_decay(x[e] + bias[e], rate);
      return real(e) ? log2_decay : 0;
    });
  });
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
