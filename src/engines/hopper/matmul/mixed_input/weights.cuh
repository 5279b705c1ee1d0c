// The weights: into a stage by TMA, and from there to wgmma's A operand.
//
// In a k-tile each lane has 32 adjacent bytes of two rows. wgmma sums over k in any order as long as both operands
// agree, so a lane multiplies the weights that it has read, and it is the tokens that are permuted.
//
// "Bias" in this file is E2M1's exponent bias: see `Unpack::kBias`.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/matmul/mixed_input/shared.cuh"
#include "engines/hopper/matmul/weight_map.cuh"
#include "engines/hopper/ptx/streaming.cuh"

namespace verglas::hopper::mixed_input {

/// Issues the copies of one work tile.
class WeightLoader {
 public:
  __device__ WeightLoader(const Params& a, int expert, int column_tile)
      : expert_(a.w, expert), row_(first_row(a, column_tile * a.partition.tile_width)) {}

  /// One lane calls this.
  __device__ __forceinline__ void load(const Params& a, int step, std::byte* stage, Barrier& full) const {
    const Partition& p = a.partition;
    full.arrive_expecting(p.weight_bytes());
#pragma unroll 1
    for (int box = 0; box < 2 << p.split_shift; ++box) {
      const int byte = ((step << p.split_shift) + box / 2) * kTileBytes, row = row_ + box % 2 * a.pairs.second_half;
      tma_load(stage + box * (p.tile_rows / 2 * kTileBytes), a.w_map, {byte, row, expert_.low, expert_.high}, full);
    }
  }

  /// The consumers read the scales themselves, and should find them in the L2 cache. One lane calls this.
  __device__ __forceinline__ void prefetch_scales(const Params& a, int expert) const {
    const Matrix& w = a.w;
    if (w.swizzled || w.scale_strides[1] > kLongestPrefetchedRow) return;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int first = row_ + half * a.pairs.second_half, shift = w.scale_row_shift;
      const int last = min(first + a.partition.tile_rows / 2, static_cast<int>(w.rows)) - 1;
      prefetch_rows(w.first_scale(expert), w.scale_strides[1], first >> shift, last >> shift);
      if (w.zeros != nullptr) prefetch_rows(w.zeros + expert * w.zero_strides[0], w.zero_strides[1], first, last);
    }
  }

 private:
  static constexpr int kLongestPrefetchedRow = 1024;

  // The last row is left out, since its stride may pass the end of the tensor.
  __device__ static void prefetch_rows(const void* rows, int stride, int first, int last) {
    const uintptr_t begin = (reinterpret_cast<uintptr_t>(rows) + first * stride + 15) & ~uintptr_t{15};
    const int bytes = ((last - first) * stride - 15) & ~15;
    if (bytes > 0) bulk_prefetch_to_l2(reinterpret_cast<const void*>(begin), bytes);  // NOLINT(*-no-int-to-ptr)
  }

  gemm::ExpertAddress expert_;
  int row_;
};

/// A consumer lane's scales. They are read from global memory one step ahead, and each 32 weights have a factor.
template <Unpacking U, class T>
class ScaleStream {
  using Unpacker = Unpack<U, T>;

 public:
  /// The weights that a lane has of a row in a k-tile, and their factors.
  static constexpr int kLaneK = 256 / Unpacker::kBits, kFactors = Unpacker::kBits == 4 ? 2 : 1;
  using Factors = uint32_t[2][kFactors];

  /// Goes to the first step of a work tile. `request` must follow.
  __device__ __forceinline__ void start(const Params& a, const LanePlace& place, int expert, int column_tile) {
    if constexpr (U == Unpacking::none) return;
    const Matrix& w = a.w;
    const int row = place.weight_row(a, column_tile);
    const std::byte* first = w.first_scale(expert);
    unrolled<2>(
        [&](int i) { rows_[i] = first + static_cast<uint32_t>(w.scale_row_offset(row + i * a.pairs.distance)); });
    if constexpr (U == Unpacking::int4)
      zero_row_ = w.zeros + expert * w.zero_strides[0] + row * static_cast<int>(w.zero_strides[1]);
    part_ = (4 * place.split + threadIdx.x % 4) * kFactors;
  }

  /// Past the end of a row the scales are those of its last block, and multiply zeros.
  __device__ __forceinline__ void request(const Params& a) {
    if constexpr (U == Unpacking::none) return;
    const Matrix& w = a.w;
    uint32_t blocks[kFactors], offsets[kFactors];
    unrolled<kFactors>([&](int j) {
      blocks[j] = 2 * min(part_ + j, a.scale_steps.last_part) >> (U == Unpacking::nvfp4 ? 0 : a.scale_steps.shift);
      offsets[j] = blocks[j] * a.scale_steps.stride + (blocks[j] >> 2) * a.scale_steps.jump;
    });
    part_ += 4 * kFactors << a.partition.split_shift;
    const auto load = [&]<class Word>(Word) {
      for_each([&](int i, int j) { codes_[i][j] = __ldg(reinterpret_cast<const Word*>(rows_[i] + offsets[j])); });
    };
    is_usual(a) ? gemm::with_word_of(U == Unpacking::nvfp4 ? 2 : bits_in(kUsualScale) / 8, load)
                : gemm::with_word_of(a.scale_steps.bytes, load);
    if (U != Unpacking::int4 || w.zeros == nullptr) return;
    const uint32_t down = a.pairs.distance * w.zero_strides[1], across = w.zero_strides[2];
    for_each([&](int i, int j) { zeros_[i][j] = __ldg(zero_row_ + (i * down + blocks[j] * across)); });
  }

  /// Converts the scales of the last request to factors.
  __device__ __forceinline__ void take(const Params& a, Factors& factors) const {
    if constexpr (U == Unpacking::none) return;
    const auto convert = [&](Number type) {
      for_each([&](int i, int j) { factors[i][j] = Unpacker::factor(type, codes_[i][j], zeros_[i][j]); });
    };
    is_usual(a) ? convert(kUsualScale) : convert(a.w.encoding.scale);
  }

  /// The same for E2M1, with the bias multiplied into the factors. Returns false if a scale in the warp is out of range
  /// for that, and `take` must then be used.
  __device__ __forceinline__ bool take_with_bias(const Params& a, Factors& factors) const {
    uint32_t largest = 0;
    for_each([&](int i, int j) {
      largest = max(largest, codes_[i][j] - kLeastCode);
      factors[i][j] = kIsBf16 ? (codes_[i][j] + 126) * 0x00800080 : (codes_[i][j] - 98) * 0x04000400;
    });
    return __all_sync(gpu::kAllLanes, is_usual(a) && largest <= kCodeOfTwo - kLeastCode);
  }

  __device__ ScaleStream() {
    for_each([&](int i, int j) { zeros_[i][j] = kMiddleCode; });
  }

 private:
  static constexpr bool kIsBf16 = std::is_same_v<T, gpu::bf16>;
  static constexpr Number kUsualScale = usual_scale(U, kIsBf16);
  // The E8M0 codes whose scale, times the bias, is a normal number of T.
  static constexpr uint32_t kLeastCode = kIsBf16 ? 0 : 99, kCodeOfTwo = 128;

  __device__ static bool is_usual(const Params& a) { return U == Unpacking::nvfp4 || a.scale_steps.is_usual != 0; }

  template <class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
    unrolled<2 * kFactors>([&](int n) { visit(n % 2, n / 2); });
  }

  const std::byte* rows_[2];
  const uint8_t* zero_row_;
  // Of the next request, in units of 32 weights.
  uint32_t part_;
  Factors codes_, zeros_;
};

/// A consumer lane's weights in one k-tile. They are dequantised in batches of 16 of each row, which are four MMAs.
template <Unpacking U, class T>
class Dequantizer {
  using Unpacker = Unpack<U, T>;
  using Scales = ScaleStream<U, T>;

 public:
  static constexpr int kBatches = Scales::kLaneK / 16;

  __device__ __forceinline__ Dequantizer(const Params& a, const Scales& scales) {
    if constexpr (U == Unpacking::e2m1) is_bias_apart_ = !scales.take_with_bias(a, factors_);
    if (U != Unpacking::e2m1 || is_bias_apart_) scales.take(a, factors_);
  }

  /// Calls `use` with a constant: whether the E2M1 bias takes a multiplication of its own.
  template <class Use>
  __device__ __forceinline__ void with_bias_apart(Use use) const {
    if constexpr (U == Unpacking::e2m1) {
      if (is_bias_apart_) return use(std::true_type{});
    }
    use(std::false_type{});
  }

  /// `rows` are where the lane's bytes of each row start in the stage. MMA j takes pair j of each eight weights.
  template <bool IsBiasApart>
  __device__ __forceinline__ void expand(int batch, uint32_t stage, const int (&rows)[2], uint32_t (&fragments)[4][4]) {
    unrolled<4>([&](int n) {
      const int i = n % 2, vec = n / 2;
      if (batch != vec * kBatches / 2) return;
      const uint4 bits = load_shared(stage + (rows[i] ^ 16 * vec));
      uint32_t* words = words_[i] + 4 * vec;
      words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
    });
    unrolled<16>([&](int n) {
      const int i = n % 2, eight = 2 * batch + n / 2 % 2, j = n / 4;
      const uint32_t factor = factors_[i][batch / 2],
                     values = pair(words_[i], eight, j, IsBiasApart ? Unpacker::kBias : factor);
      fragments[j][n % 4] = IsBiasApart ? Unpacker::scaled(values, factor, batch % 2) : values;
    });
  }

 private:
  // Pair j of eight weights. Of 4-bit ones that is weights j and j + 4, which lie in the two halves of a word.
  __device__ __forceinline__ static uint32_t pair(const uint32_t (&words)[8], int eight, int j, uint32_t factor) {
    if constexpr (Unpacker::kBits == 4) {
      const uint32_t codes = words[eight] >> j / 2 * 8;
      if (j % 2 == 0) return Unpacker::template pair_of_nibbles<0>(codes, factor, eight / 2 % 2);
      return Unpacker::template pair_of_nibbles<4>(codes, factor, eight / 2 % 2);
    } else if constexpr (Unpacker::kBits == 8) {
      return Unpacker::pair_of_bytes(words[2 * eight + j / 2] >> j % 2 * 16, factor);
    } else {
      return words[4 * eight + j];
    }
  }

  typename Scales::Factors factors_ = {};
  uint32_t words_[2][8];
  bool is_bias_apart_ = false;
};

}  // namespace verglas::hopper::mixed_input
