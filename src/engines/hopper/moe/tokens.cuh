// The tokens: the block stages the rows of x for several row tiles at once, in the order in which lanes hold the
// weights.
#pragma once

#include "engines/hopper/moe/shared.cuh"

namespace verglas::hopper::few_tokens {

/// Consecutive row tiles whose rows are staged together. `begin` and `rows` are in the sorted order.
struct Batch {
  int end_tile, begin, rows = 0;

  /// As many as fit, from `first_tile` up to the share's end.
  __device__ Batch(const Partition& p, const Routing& routing, int first_tile, WorkTile end)
      : end_tile(first_tile), begin(routing.tile(first_tile).begin) {
#pragma unroll 1
    for (; WorkTile(end_tile, 0) < end && rows + routing.tile(end_tile).rows <= p.staged_rows; ++end_tile)
      rows += routing.tile(end_tile).rows;
  }
};

/// Two E4M3 codes from the low or the high half of a word, in float16, which holds them exactly.
__device__ inline uint32_t widen_e4m3(uint32_t codes, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(halves[half], __NV_E4M3);
  return reinterpret_cast<const uint32_t&>(pair);
}

/// In a k-tile, lane q of a quad multiplies `Eights` consecutive vectors of eight values. Its e-th is staged as vector
/// 4 e + q, so that the quad reads 64 adjacent bytes. If `Quantizes`, a staged row has its `fp8_block` codes in
/// float16, and after them its scales.
template <class T, int Eights, bool Quantizes>
struct StagedTokens {
  static constexpr int kTileVectors = 4 * Eights, kStagedTileBytes = 16 * kTileVectors;

  __device__ static int scales_offset(const Partition& p) { return p.k_tiles * kStagedTileBytes; }

  /// The whole block calls this. A warp takes 32 vectors at a time. Values past the end of a row are zero.
  __device__ __forceinline__ static void stage(const Params& a, Shared& shared, const Batch& batch) {
    constexpr int kAtOnce = 2;
    const gpu::FastDivisor& by_chunks = a.partition.by_chunks;
    const uint32_t vectors = a.partition.k_tiles * kTileVectors, chunks = by_chunks.value();
#pragma unroll 1
    for (uint32_t first = warp_index(); first < batch.rows * chunks; first += kAtOnce * kWarps) {
      int rows[kAtOnce], vecs[kAtOnce];
      uint4 bits[kAtOnce];
      unrolled<kAtOnce>([&](int i) {
        const uint32_t chunk = first + i * kWarps;
        rows[i] = by_chunks.quotient(chunk), vecs[i] = by_chunks.remainder(chunk) * 32 + threadIdx.x % 32;
        const int choice = shared.routing.choice(batch.begin + min(rows[i], batch.rows - 1));
        const std::byte* row = a.x.data + (a.is_up ? a.layer.token_of(choice) : choice) * a.x.row_stride;
        bits[i] = gpu::load_if(rows[i] < batch.rows && 8 * vecs[i] < a.x.columns, row + 16 * vecs[i], uint4{});
      });
      unrolled<kAtOnce>([&](int i) {
        if (rows[i] < batch.rows) put(a, shared.staged_rows() + rows[i] * a.partition.pitch, vecs[i], vectors, bits[i]);
      });
    }
  }

 private:
  __device__ __forceinline__ static void put(const Params& a, std::byte* row, uint32_t vec, uint32_t vectors,
                                             uint4 bits) {
    if constexpr (Quantizes) {
      constexpr Encoding kEncoding = encoding_of(Format::fp8_block);
      constexpr DType kDType = std::is_same_v<T, gpu::bf16> ? DType::bfloat16 : DType::float16;
      const Run<8> x = unpack_run<8>(kDType, [&](int /*vec*/) { return bits; });
      const float scale = float_of(scale_code(kEncoding, block_amax(x, kTileVectors), 1));
      const auto [low, high] = encode_run(Number::e4m3, x, 1, scale).words;
      bits = {widen_e4m3(low, 0), widen_e4m3(low, 1), widen_e4m3(high, 0), widen_e4m3(high, 1)};
      if (vec < vectors && vec % kTileVectors == 0)
        reinterpret_cast<float*>(row + scales_offset(a.partition))[vec / kTileVectors] = scale;
    } else if constexpr (Eights == 8) {
      bits = gemm::paired_as_nibbles(bits);
    }
    const uint32_t within = vec % kTileVectors;
    if (vec < vectors) reinterpret_cast<uint4*>(row)[vec - within + within % Eights * 4 + within / Eights] = bits;
  }
};

/// The block's last warp finds the factors of the staged rows, since it is the least likely to stage any.
__device__ __forceinline__ void find_factors(const Params& a, Shared& shared, const Batch& batch) {
  const int row = kThreads - 1 - threadIdx.x;
  if (row >= batch.rows) return;
  const int choice = shared.routing.choice(batch.begin + row), expert = shared.routing.expert(choice);
  const float first = a.w.norm(expert, 0), last = a.w.norm(expert, a.w.rows - 1), prob = a.layer.weight_of(choice);
  shared.factors[row] = {{a.gain / first, a.gain / last}, prob, choice};
}

}  // namespace verglas::hopper::few_tokens
