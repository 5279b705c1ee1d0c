// Tiles of a chunk's steps by 16 channels, and the reading of a chunk's inputs.
#pragma once

#include "device/cp_async.cuh"
#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/chunks.cuh"

namespace verglas::cuda_engine::delta_rule {

/// The warps that share a chunk. Each takes every fourth tile.
constexpr int kChunkWarps = 4;

/// Element (r, i) is step `row_of(r)` and channel i of the lane's four.
struct Tile {
  Block blocks[2];

  template <class Value>
  __device__ __forceinline__ static Tile of(const Value& value) {
    return {Block::of(value), Block::of([&](int half, int i) { return value(2 + half, i); })};
  }
  __device__ Quad& operator[](int r) { return blocks[r / 2].rows[r % 2]; }
  __device__ const Quad& operator[](int r) const { return blocks[r / 2].rows[r % 2]; }
  __device__ float operator()(int r, int i) const { return (*this)[r][i]; }

  /// Each step exchanged with the one whose number differs in bit `level`.
  __device__ Tile exchanged(int level) const {
    return of([&](int r, int i) {
      return level < 3 ? __shfl_xor_sync(gpu::kAllLanes, (*this)(r, i), 4 << level)
                       : (*this)(r ^ ((1 << level) / 8), i);
    });
  }

  template <int Planes>
  __device__ void store(char* array, int block) const {
    unrolled<2>([&](int a) { Factor<Planes>(blocks[a]).store(array, 2 * block + a); });
  }

  __device__ float column_sum(int i) const {
    return sum_down_column((*this)(0, i) + (*this)(1, i) + (*this)(2, i) + (*this)(3, i));
  }
};

template <class Body>
__device__ __forceinline__ void for_each_element(const Body& body) {
  unrolled<16>([&](int n) { body(n / 4, n % 4); });
}

/// In shared memory: where each step of a chunk has each operand, and the inverse norms of its q and k.
struct Directory {
  char* rows[kKinds][kChunk];
  float norms[2][kChunk];

  /// Also starts the inputs on their way to the cache. Needs a barrier afterwards.
  __device__ void fill(const Params& params, const Span& chunk, int head, int kinds) {
    const delta::Step step = params.steps.at(chunk.begin + lane(), head);
    for (int kind = warp(); kind < kinds; kind += kChunkWarps) {
      char* row =
          chunk.begin + lane() < chunk.end ? params.row(static_cast<Kind>(kind), chunk.batch, step, head) : nullptr;
      rows[kind][lane()] = row;
      for (int i = 0; kind <= kO && row != nullptr && i < params.rows[kind].dense_bytes(); i += 128)
        gpu::prefetch_to_l2(row + i);
    }
  }
};

/// Gives the tiles of one chunk of one head, after their activations.
class Reader {
 public:
  struct Bits {
    uint4 rows[4];
  };

  __device__ Reader(const Params& params, const Directory& directory, int head)
      : params_(params), directory_(directory), head_(head), rate_(params.rate(params.fetch_rate(head))) {}

  __device__ float rate() const { return rate_; }

  __device__ Bits fetch(Kind kind, int block) const {
    Bits bits;
    char* const* rows = directory_.rows[kind] + row_of(0);
    params_.rows[kind].fetch<4>(bits.rows, {rows[0], rows[8], rows[16], rows[24]}, channel_of(block));
    return bits;
  }

  __device__ Tile convert(Kind kind, const Bits& bits) const {
    Quad x[4];
    params_.rows[kind].convert(x, bits.rows);
    return {{{x[0], x[1]}, {x[2], x[3]}}};
  }

  /// q or k, normalised and then scaled.
  __device__ Tile key(Kind kind, const Bits& bits, float scale = 1) const {
    const Tile x = convert(kind, bits);
    return Tile::of([&](int r, int i) { return x(r, i) * (scale * directory_.norms[kind][row_of(r)]); });
  }

  /// b or w.
  __device__ Tile strength(Kind kind, const Bits& bits) const {
    const Tile x = convert(kind, bits);
    if (!params_.raw_strength) return x;
    // beta needs the sigmoid only once for each step.
    if (params_.rows[kind].is_scalar()) return Tile::of([&](int r, int) { return params_.strength(kind, x(r, 0)); });
    return Tile::of([&](int r, int i) { return params_.strength(kind, x(r, i)); });
  }

  __device__ Tile gate_input(const Bits& bits, int block) const {
    const Quad bias = params_.dt_bias.convert(params_.fetch_bias(head_, channel_of(block)));
    const Tile x = convert(kG, bits);
    return Tile::of([&](int r, int i) { return x(r, i) + bias[i]; });
  }

  __device__ Tile log_decay(const Tile& input) const {
    if (!params_.raw_gate) return input;
    return Tile::of([&](int r, int i) { return has(kG, r) ? params_.log_decay(input(r, i), rate_) : 0; });
  }

  // A scalar operand of step number `lane()`, before its activation.
  __device__ float scalar(Kind kind) const {
    return params_.rows[kind].convert(params_.rows[kind].fetch(directory_.rows[kind][lane()], 0))[0];
  }
  __device__ float scalar_gate_input() const {
    return scalar(kG) + params_.dt_bias.convert(params_.fetch_bias(head_, 0))[0];
  }

  __device__ bool has(Kind kind, int r) const { return directory_.rows[kind][row_of(r)] != nullptr; }

  __device__ void write(Kind kind, int block, const Tile& x) const {
    char* const* rows = directory_.rows[kind] + row_of(0);
    params_.rows[kind].store<4>({rows[0], rows[8], rows[16], rows[24]}, channel_of(block), {x[0], x[1], x[2], x[3]});
  }

 private:
  const Params& params_;
  const Directory& directory_;
  int head_;
  float rate_;
};

/// The operands of one tile along K. A scalar gate leaves g out.
template <bool WithGate>
struct Keys {
  Tile q, k, e, g;

  __device__ Keys(const Params& params, const Reader& reader, int block) {
    const Reader::Bits bits[] = {reader.fetch(kQ, block), reader.fetch(kK, block), reader.fetch(kB, block)};
    if constexpr (WithGate) g = reader.log_decay(reader.gate_input(reader.fetch(kG, block), block));
    q = reader.key(kQ, bits[0], params.scale);
    k = reader.key(kK, bits[1]);
    const Tile b = reader.strength(kB, bits[2]);
    e = Tile::of([&](int r, int i) { return -b(r, i) * k(r, i); });
  }
};

}  // namespace verglas::cuda_engine::delta_rule
