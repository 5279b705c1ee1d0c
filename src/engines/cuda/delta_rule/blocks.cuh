// Matrix algebra on 16 x 16 blocks that are spread over the registers of a warp.
//
// A lane holds rows lane / 4 and lane / 4 + 8, and of each the columns 2t, 2t + 1, 2t + 8 and 2t + 9, where t is
// lane % 4. Along K or V those columns stand for channels 4t to 4t + 3, so that a lane's channels are adjacent in
// memory. The order does not matter to an MMA, since both its operands have the same one.
#pragma once

#include "device/delta_rule/rows.cuh"
#include "device/mma.cuh"

namespace verglas::cuda_engine::delta_rule {

using namespace gpu::delta_rule;
using gpu::unrolled;

__device__ inline int row_of(int half) { return lane() / 4 + 8 * half; }
__device__ inline int column_of(int i) { return 2 * (lane() % 4) + i % 2 + 8 * (i / 2); }
/// The first of this lane's four channels in block `block` along K or V.
__device__ inline int channel_of(int block) { return 16 * block + 4 * (lane() % 4); }
/// The channel that a row stands for, where the rows run along K or V.
__device__ inline int row_channel_of(int block, int half) {
  return 16 * block + 4 * (lane() / 8) + lane() / 4 % 2 + 2 * half;
}

struct Block {
  Quad rows[2];

  /// The block of `value(half, i)`.
  template <class Value>
  __device__ __forceinline__ static Block of(const Value& value) {
    Block x;
    unrolled<8>([&](int n) { x.rows[n / 4][n % 4] = value(n / 4, n % 4); });
    return x;
  }
  __device__ float operator()(int half, int i) const { return rows[half][i]; }

  /// Times one of 16 factors for each row, or for each column.
  __device__ Block times_rows(const float* factors) const {
    return of([&](int half, int i) { return factors[row_of(half)] * rows[half][i]; });
  }
  __device__ Block times_columns(const float* factors) const {
    const float2* pairs = reinterpret_cast<const float2*>(factors) + lane() % 4;
    const Quad by{pairs[0].x, pairs[0].y, pairs[4].x, pairs[4].y};
    return of([&](int half, int i) { return by[i] * rows[half][i]; });
  }
};

/// An MMA operand: a block split into `Planes` bfloat16 terms, which add up to it. One term serves bfloat16 calls. A
/// high and a low term have 16 bits of precision and float32's range, and serve float16 and float32 calls. Each MMA
/// then becomes three.
template <int Planes>
struct Factor {
  /// In memory, each 8 x 8 quarter of each plane has 128 bytes of its own, so that no access has a bank conflict.
  static constexpr int kBytes = 512 * Planes;

  /// Word n has the pair of columns from 2 (n / 2) of half n % 2.
  uint32_t words[Planes][4];

  Factor() = default;
  __device__ explicit Factor(const Block& x) {
    unrolled<4>([&](int n) {
      float low = x(n % 2, n / 2 * 2), high = x(n % 2, n / 2 * 2 + 1);
      unrolled<Planes>([&](int plane) {
        words[plane][n] = gpu::pack<gpu::bf16>(low, high);
        const float2 taken = gpu::unpack<gpu::bf16>(words[plane][n]);
        low -= taken.x, high -= taken.y;
      });
    });
  }

  /// The factor of `word(plane, n)`.
  template <class Word>
  __device__ __forceinline__ static Factor of(const Word& word) {
    Factor x;
    unrolled<4 * Planes>([&](int n) { x.words[n / 4][n % 4] = word(n / 4, n % 4); });
    return x;
  }

  __device__ float operator()(int half, int i) const {
    const auto part = [&](int plane) {
      const float2 pair = gpu::unpack<gpu::bf16>(words[plane][i / 2 * 2 + half]);
      return i % 2 == 0 ? pair.x : pair.y;
    };
    return Planes == 1 ? part(0) : part(0) + part(Planes - 1);
  }

  __device__ Factor transposed() const {
    return of([&](int plane, int n) { return gpu::transpose_8x8(words[plane][mirrored(n)]); });
  }

  /// Block `index` of an array of them.
  __device__ static Factor load(const char* array, int index) {
    const auto* source = reinterpret_cast<const uint32_t*>(array + index * kBytes) + lane();
    return of([&](int plane, int n) { return source[128 * plane + 32 * n]; });
  }

  template <bool Transposed>
  __device__ static Factor load_shared(const char* array, int index) {
    const int quarter = Transposed ? mirrored(lane() / 8) : lane() / 8;
    const uint32_t address = gpu::shared_address(array) + index * kBytes + 128 * quarter + 16 * (lane() % 8);
    Factor x;
    unrolled<Planes>([&](int plane) { gpu::ldmatrix<Transposed>(x.words[plane], address + 512 * plane); });
    return x;
  }

  __device__ void store(char* array, int index) const {
    auto* target = reinterpret_cast<uint32_t*>(array + index * kBytes) + lane();
    unrolled<4 * Planes>([&](int n) { target[32 * n] = words[n / 4][n % 4]; });
  }

 private:
  __device__ static int mirrored(int quarter) { return quarter / 2 + quarter % 2 * 2; }
};

/// sum += a b', less the product of the two low planes.
template <int APlanes, int BPlanes>
__device__ void multiply_add(Block& sum, const Factor<APlanes>& a, const Factor<BPlanes>& b) {
  unrolled<2>([&](int side) {
    auto& [top, bottom] = sum.rows;
    float d[4] = {top[2 * side], top[2 * side + 1], bottom[2 * side], bottom[2 * side + 1]};
    unrolled<APlanes + BPlanes - 1>([&](int term) {
      const uint32_t (&right)[4] = b.words[term / APlanes];
      gpu::mma_16x8x16<gpu::bf16>(d, a.words[term % APlanes], right[side], right[side + 2]);
    });
    top[2 * side] = d[0], top[2 * side + 1] = d[1], bottom[2 * side] = d[2], bottom[2 * side + 1] = d[3];
  });
}

/// a b'.
template <int Planes>
__device__ Block mma(const Factor<Planes>& a, const Factor<Planes>& b) {
  Block sum{};
  multiply_add(sum, a, b);
  return sum;
}

/// Calls `body(a, b)` for the blocks on and below the diagonal of a matrix of 2 x 2 blocks.
template <class Body>
__device__ __forceinline__ void for_each_lower(const Body& body) {
  body(1, 0), body(0, 0), body(1, 1);
}

/// Exact: the high and the low halves of the floats travel as two planes.
__device__ inline Block transposed(const Block& x) {
  const auto halves = Factor<2>::of([&](int plane, int n) {
                        return __byte_perm(__float_as_uint(x(n % 2, n / 2 * 2)),
                                           __float_as_uint(x(n % 2, n / 2 * 2 + 1)), plane == 0 ? 0x5410 : 0x7632);
                      }).transposed();
  return Block::of([&](int half, int i) {
    const int n = i / 2 * 2 + half;
    return __uint_as_float(__byte_perm(halves.words[0][n], halves.words[1][n], i % 2 == 0 ? 0x5410 : 0x7632));
  });
}

/// The sum over the eight lanes that hold the same columns.
__device__ inline float sum_down_column(float x) {
  unrolled<3>([&](int i) { x += __shfl_xor_sync(gpu::kAllLanes, x, 4 << i); });
  return x;
}

}  // namespace verglas::cuda_engine::delta_rule
