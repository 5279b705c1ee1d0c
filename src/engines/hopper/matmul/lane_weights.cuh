// The weights as a lane holds them in the two kernels for few tokens: mixed_input/kernel.cuh and ../moe/kernel.cuh.
//
// In a k-tile each lane has 32 adjacent bytes of two rows. An MMA sums over k in any order as long as both operands
// agree, so a lane multiplies the weights that it has read, and it is the tokens that are permuted.
//
// "Bias" in this file is E2M1's exponent bias: see `Unpack::kBias`.
#pragma once

#include "device/unroll.cuh"
#include "engines/hopper/matmul/unpack.cuh"
#include "engines/hopper/matmul/weight_map.cuh"

namespace verglas::hopper::gemm {

using gpu::unrolled;

/// A k-tile is this many bytes of each row of the weights, and a warp has `kWarpRows` rows.
constexpr int kTileBytes = 128, kWarpRows = 16;

inline int64_t row_bytes(const Matrix& w) { return (w.columns >> w.encoding.packing()) * w.column_stride; }

/// Why these operands cannot be multiplied in this way, or an empty string.
inline std::string why_unfit(const Matrix& x, const Matrix& w) {
  if (x.dtype != DType::bfloat16 && x.dtype != DType::float16) return "it takes x in 16 bits";
  if (!x.dense_rows || x.row_stride < 0 || x.row_stride > UINT32_MAX || !is_mappable(w))
    return "it needs rows of x and w that are contiguous and aligned to 16 bytes";
  if (w.columns % (w.encoding.packing() == 0 ? 8 : 32) != 0)
    return "it needs K to be a multiple of 8, or of 32 at 4 bits";
  if (w.rows == 0 || w.columns == 0 || std::max(w.rows, w.columns) >= 1 << 22) return "it needs N and K from 1 to 2^22";
  return !w.is_scaled() || has_loadable_scales(w) ? "" : "it needs the scales of 32 weights in one aligned word";
}

__host__ __device__ constexpr Number usual_scale(Unpacking unpacking, bool for_bf16) {
  if (unpacking == Unpacking::int4) return for_bf16 ? Number::bfloat16 : Number::float16;
  return unpacking == Unpacking::nvfp4 ? Number::e4m3 : unpacking == Unpacking::e2m1 ? Number::e8m0 : Number::float32;
}

/// Where a row's scales are. Part p of a row is its p-th 32 weights, and has the scale or the two scales from number
/// `b = 2 p >> shift` on. They are `b stride + b / 4 jump` bytes from the row's first, in either layout.
struct ScaleSteps {
  uint32_t stride = 0, jump = 0, shift = 0, last_part = 0;
  /// Of a part's scales.
  int bytes = 0;
  /// Whether they have the type that is usual for the format and the tokens.
  int is_usual = 0;
  /// From the first row of scales to rows 1, 32 and 128.
  uint32_t rows[3] = {};

  /// `Matrix::scale_row_offset`, with no branch on the layout.
  __device__ uint32_t row_offset(const Matrix& w, uint32_t row) const {
    const uint32_t r = row >> w.scale_row_shift;
    return r % 32 * rows[0] + r / 32 % 4 * rows[1] + r / 128 * rows[2];
  }

  static ScaleSteps of(const Matrix& w, DType tokens) {
    if (!w.is_scaled()) return {};
    const auto stride = static_cast<uint32_t>(w.scale_strides[w.swizzled ? 3 : 2]);
    const auto to_row = [&](int r) { return static_cast<uint32_t>(w.scale_row_offset(r << w.scale_row_shift)); };
    return {.stride = stride,
            .jump = w.swizzled ? static_cast<uint32_t>(w.scale_strides[2]) - 4 * stride : 0,
            .shift = w.encoding.block_shift - 4U,
            .last_part = static_cast<uint32_t>((w.columns - 1) / 32),
            .bytes = scale_bytes(w.encoding),
            .is_usual = w.encoding.scale == usual_scale(unpacking_of(w), tokens == DType::bfloat16),
            .rows = {to_row(1), to_row(32), to_row(128)}};
  }
};

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(address));
  return x;
}

/// Eight values of a token, with value j beside value j + 4, as `Dequantizer::pair` has 4-bit weights.
__device__ inline uint4 paired_as_nibbles(uint4 x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

/// A lane's scales. They are read from global memory one k-tile ahead, and each 32 weights have a factor.
template <Unpacking U, class T>
class ScaleStream {
  using Unpacker = Unpack<U, T>;

 public:
  /// The weights that a lane has of a row in a k-tile, and their factors.
  static constexpr int kLaneK = 256 / Unpacker::kBits, kFactors = Unpacker::kBits == 4 ? 2 : 1;
  using Factors = uint32_t[2][kFactors];

  __device__ ScaleStream() {
    for_each([&](int i, int j) { zeros_[i][j] = kMiddleCode; });
  }

  /// Goes to a k-tile of two rows that are `distance` apart. `request` must follow.
  __device__ __forceinline__ void start(const Matrix& w, const ScaleSteps& steps, int expert, int row, int distance,
                                        int k_tile) {
    if constexpr (U == Unpacking::none) return;
    const std::byte* first = w.first_scale(expert);
    unrolled<2>([&](int i) { rows_[i] = first + steps.row_offset(w, row + i * distance); });
    if constexpr (U == Unpacking::int4) {
      zero_row_ = w.zeros + expert * w.zero_strides[0] + row * static_cast<int>(w.zero_strides[1]);
      zero_distance_ = distance * static_cast<int>(w.zero_strides[1]);
    }
    part_ = (4 * k_tile + threadIdx.x % 4) * kFactors;
  }

  /// Then moves on by `k_tiles`. Past the end of a row the scales are those of its last block, and multiply zeros.
  __device__ __forceinline__ void request(const Matrix& w, const ScaleSteps& steps, int k_tiles) {
    if constexpr (U == Unpacking::none) return;
    uint32_t blocks[kFactors], offsets[kFactors];
    unrolled<kFactors>([&](int j) {
      blocks[j] = 2 * min(part_ + j, steps.last_part) >> (U == Unpacking::nvfp4 ? 0 : steps.shift);
      offsets[j] = blocks[j] * steps.stride + (blocks[j] >> 2) * steps.jump;
    });
    part_ += 4 * kFactors * k_tiles;
    const auto load = [&]<class Word>(Word) {
      for_each([&](int i, int j) { codes_[i][j] = __ldg(reinterpret_cast<const Word*>(rows_[i] + offsets[j])); });
    };
    is_usual(steps) ? with_word_of(U == Unpacking::nvfp4 ? 2 : bits_in(kUsualScale) / 8, load)
                    : with_word_of(steps.bytes, load);
    if (U != Unpacking::int4 || w.zeros == nullptr) return;
    const uint32_t across = w.zero_strides[2];
    for_each([&](int i, int j) { zeros_[i][j] = __ldg(zero_row_ + (i * zero_distance_ + blocks[j] * across)); });
  }

  /// Converts the scales of the last request to factors.
  __device__ __forceinline__ void take(const Matrix& w, const ScaleSteps& steps, Factors& factors) const {
    if constexpr (U == Unpacking::none) return;
    const auto convert = [&](Number type) {
      for_each([&](int i, int j) { factors[i][j] = Unpacker::factor(type, codes_[i][j], zeros_[i][j]); });
    };
    is_usual(steps) ? convert(kUsualScale) : convert(w.encoding.scale);
  }

  /// The same for E2M1, with the bias multiplied into the factors. Returns false if a scale in the warp is out of range
  /// for that, and `take` must then be used.
  __device__ __forceinline__ bool take_with_bias(const ScaleSteps& steps, Factors& factors) const {
    uint32_t largest = 0;
    for_each([&](int i, int j) {
      largest = max(largest, codes_[i][j] - kLeastCode);
      factors[i][j] = kIsBf16 ? (codes_[i][j] + 126) * 0x00800080 : (codes_[i][j] - 98) * 0x04000400;
    });
    return __all_sync(gpu::kAllLanes, is_usual(steps) && largest <= kCodeOfTwo - kLeastCode);
  }

 private:
  static constexpr bool kIsBf16 = std::is_same_v<T, gpu::bf16>;
  static constexpr Number kUsualScale = usual_scale(U, kIsBf16);
  // The E8M0 codes whose scale, times the bias, is a normal number of T.
  static constexpr uint32_t kLeastCode = kIsBf16 ? 0 : 99, kCodeOfTwo = 128;

  __device__ static bool is_usual(const ScaleSteps& steps) { return U == Unpacking::nvfp4 || steps.is_usual != 0; }

  template <class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
    unrolled<2 * kFactors>([&](int n) { visit(n % 2, n / 2); });
  }

  const std::byte* rows_[2];
  const uint8_t* zero_row_;
  uint32_t zero_distance_;
  // Of the next request, in units of 32 weights.
  uint32_t part_;
  Factors codes_, zeros_;
};

/// A lane's weights in one k-tile, which it dequantises in pairs.
template <Unpacking U, class T>
class Dequantizer {
  using Unpacker = Unpack<U, T>;
  using Scales = ScaleStream<U, T>;

 public:
  /// The groups of eight weights in each of its rows.
  static constexpr int kEights = Scales::kLaneK / 8;

  __device__ __forceinline__ Dequantizer(const Matrix& w, const ScaleSteps& steps, const Scales& scales) {
    if constexpr (U == Unpacking::e2m1) is_bias_apart_ = !scales.take_with_bias(steps, factors_);
    if (U != Unpacking::e2m1 || is_bias_apart_) scales.take(w, steps, factors_);
  }

  /// Reads the first or the second 16 bytes of both rows, which start at these offsets of a swizzled stage.
  __device__ __forceinline__ void load(int vec, uint32_t stage, const int (&rows)[2]) {
    unrolled<2>([&](int i) {
      const uint4 bits = load_shared(stage + (rows[i] ^ 16 * vec));
      uint32_t* words = words_[i] + 4 * vec;
      words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
    });
  }

  /// Calls `use` with a constant: whether the E2M1 bias takes a multiplication of its own.
  template <class Use>
  __device__ __forceinline__ void with_bias_apart(Use use) const {
    if constexpr (U == Unpacking::e2m1) {
      if (is_bias_apart_) return use(std::true_type{});
    }
    use(std::false_type{});
  }

  /// Pair j of eight weights of a row. Of 4-bit ones that is weights j and j + 4, which lie in the halves of a word.
  template <bool IsBiasApart>
  __device__ __forceinline__ uint32_t pair(int row, int eight, int j) const {
    const uint32_t factor = factors_[row][eight / 4];
    if constexpr (Unpacker::kBits == 4) {
      const uint32_t codes = words_[row][eight] >> j / 2 * 8, first_factor = IsBiasApart ? Unpacker::kBias : factor;
      const int sixteen = eight / 2 % 2;
      // NOLINTBEGIN(misc-redundant-expression): the template arguments differ.
      const uint32_t values = j % 2 == 0 ? Unpacker::template pair_of_nibbles<0>(codes, first_factor, sixteen)
                                         : Unpacker::template pair_of_nibbles<4>(codes, first_factor, sixteen);
      // NOLINTEND(misc-redundant-expression)
      return IsBiasApart ? Unpacker::scaled(values, factor, sixteen) : values;
    } else if constexpr (Unpacker::kBits == 8) {
      return Unpacker::pair_of_bytes(words_[row][2 * eight + j / 2] >> j % 2 * 16, factor);
    } else {
      return words_[row][4 * eight + j];
    }
  }

  /// For a caller that scales the sums instead.
  __device__ uint32_t word(int row, int index) const { return words_[row][index]; }
  __device__ uint32_t factor(int row) const { return factors_[row][0]; }

 private:
  typename Scales::Factors factors_ = {};
  uint32_t words_[2][8];
  bool is_bias_apart_ = false;
};

}  // namespace verglas::hopper::gemm
