// The tokens: into a stage by cp.async, and there into the order in which the lanes hold the weights.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/matmul/mixed_input/shared.cuh"

namespace verglas::hopper::mixed_input {

/// The row of y for token `r` of a row tile.
__device__ inline int target_row(const Params& a, const Shared& shared, const RowTile& tile, int r) {
  const int row = static_cast<int>(tile.begin) + r;
  return a.pass == Pass::alone ? row : shared.layer.routing.choice(row);
}

/// A line is one token's values in one k-tile. Each lane of a quad multiplies `Eights` consecutive vectors of eight of
/// them. After the permutation, the line's 16-byte vector number `Eights j + e` holds pair j of each lane's e-th
/// vector, which is where wgmma's B expects it.
///
/// In a stage, each group of eight tokens is [split][segment][token][128 bytes].
template <int Eights>
struct TokenLayout {
  static constexpr int kSegmentBytes = 8 * 128, kGroupBytes = Eights / 2 * kSegmentBytes;

  /// The descriptor of wgmma's B. A layer's stage has only one group, so its stride is 0, and an MMA with N = 16 reads
  /// that group twice.
  __device__ static SharedOperand<Major::k> operand(const Partition& p, uint32_t stage, int split) {
    const auto first = SharedOperand<Major::k>::at(stage + p.weight_bytes() + split * kGroupBytes);
    return {first.low, (p.tile_tokens > 8 ? kGroupBytes >> 4 : 0U) | 1U << 30};
  }
};

/// One warp's groups of tokens. A thread copies one vector of a line, and `stmatrix` then spreads its four pairs.
///
/// The warp gets no more issue slots than a consumer does, so it must take fewer instructions for a step. That is why
/// its addresses are constant distances from a few registers. With two splits, their lines alternate.
template <class T, int Eights, int Splits>
class TokenLoader : TokenLayout<Eights> {
  using TokenLayout<Eights>::kSegmentBytes, TokenLayout<Eights>::kGroupBytes;

 public:
  __device__ TokenLoader(const Params& a, int warp) : first_token_(8 * warp) {
    const int lane = threadIdx.x % 32, line = lane / (4 * Eights), vec = lane % (4 * Eights);
    const int matrix_line = lane % 8 / Eights, matrix_vec = lane / 8 * Eights + lane % Eights;
    const int origin = a.partition.weight_bytes() + warp * kGroupBytes;
    copied_ = origin + line_offset(line) + vec / 8 * kSegmentBytes + vec % 8 * 16;
    permuted_ = origin + line_offset(matrix_line) + matrix_vec / 8 * kSegmentBytes +
                (matrix_vec % 8 ^ matrix_line / Splits) * 16;
    k_ = line % Splits * kLineValues + lane % 4 * 8 * Eights + lane / 4 % Eights * 8;
    gpu::make_opaque(copied_, permuted_, k_);
  }

  /// Lane 8 g + i finds the row of x for token i of the warp's group g.
  __device__ __forceinline__ void start(const Params& a, const Shared& shared, const RowTile& tile) {
    const int r = first_token_ + threadIdx.x % 32 / 8 * 8 * kMostTokenWarps + threadIdx.x % 8;
    source_ = kNone;
    if (r >= tile.rows) return;
    const uint32_t target = target_row(a, shared, tile, r);
    source_ = a.pass == Pass::up ? a.layer.token_of(target) : a.x_rows ? a.x_rows.at(target) : target;
  }

  /// Starts the copies of one step. Values past the end of a row are zero.
  __device__ __forceinline__ void request(const Params& a, uint32_t stage, int step, int rows) const {
    const int k = step * Splits * kLineValues + k_, own_token = threadIdx.x % 32 / (4 * Eights) / Splits;
    const std::byte* column = a.x.data + 2 * k;
    uint32_t stride = a.x.row_stride;
    gpu::make_opaque(column, stride);
    int of_group = kNone;
    for_each_batch(rows, [&](int group, auto first, auto count) VERGLAS_INLINED {
      if (first == 0) of_group = __shfl_down_sync(gpu::kAllLanes, source_, 8 * group);
      unrolled<count>([&](int i) {
        const int line = (first + i) * kLinesAtOnce;
        const int source = __shfl_sync(gpu::kAllLanes, of_group, line / Splits + own_token);
        const int ahead = line % Splits * kLineValues;
        gpu::cp_async_zfill(stage + copied_ + group * kGroupStride + line_offset(line),
                            column + uint64_t{static_cast<uint32_t>(source)} * stride + 2 * ahead,
                            source != kNone && k + ahead < static_cast<int>(a.x.columns));
      });
    });
  }

  /// Permutes the lines of a step whose copies are in.
  __device__ __forceinline__ void permute(const Params& a, uint32_t stage, int rows) const {
    const auto load = [&](int group, int line) {
      return load_shared(stage + copied_ + group * kGroupStride + line_offset(line));
    };
    const auto store = [&](int group, int line, const uint4& x) {
      const uint32_t first = stage + permuted_ + group * kGroupStride;
      stmatrix((first ^ line / Splits * 16) + line_offset(line), {x.x, x.y, x.z, x.w});
    };
    if (Eights == 4 && a.quantizes_x) {
#pragma unroll 1
      for (int line = 0; line < rows * Splits; line += kLinesAtOnce)
        store(0, line, rounded_to_fp8_block(load(0, line)));
    } else {
      for_each_batch(rows, [&](int group, auto first, auto count) VERGLAS_INLINED {
        uint4 x[count];
        unrolled<count>([&](int i) { x[i] = load(group, (first + i) * kLinesAtOnce); });
        unrolled<count>(
            [&](int i) { store(group, (first + i) * kLinesAtOnce, Eights == 8 ? paired_as_nibbles(x[i]) : x[i]); });
      });
    }
    fence_proxy_async();
  }

 private:
  static constexpr int kLinesAtOnce = 8 / Eights, kLineValues = 32 * Eights, kNone = -1;
  static constexpr int kGroupStride = kMostTokenWarps * kGroupBytes;
  static constexpr DType kDType = std::is_same_v<T, gpu::bf16> ? DType::bfloat16 : DType::float16;

  // Within a group. It is linear in lines whose bits differ.
  __device__ static int line_offset(uint32_t line) { return line % Splits * kGroupBytes + line / Splits * 128; }

  // An item is the `kLinesAtOnce` lines of one instruction. Calls `visit(group, first, count)` for batches of them that
  // cover each group's tokens: all at once, or for few tokens 1, 1, 2, 4 and so on.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(int rows, Visit visit) const {
#pragma unroll 1
    for (int group = 0, left = rows - first_token_; left > 0; ++group, left -= 8 * kMostTokenWarps) {
      const auto in_group = [&](auto first, auto count) VERGLAS_INLINED { visit(group, first, count); };
      if (Splits == 1 && left > 4) {
        in_group(std::integral_constant<int, 0>{}, std::integral_constant<int, Eights>{});
      } else {
        batches_from<0>(left * Splits, in_group);
      }
    }
  }

  template <int First, class Visit>
  __device__ __forceinline__ static void batches_from(int lines, Visit visit) {
    constexpr int kCount = std::clamp(First, 1, 4);
    visit(std::integral_constant<int, First>{}, std::integral_constant<int, kCount>{});
    if constexpr (First + kCount < (Splits == 1 ? Eights / 2 : 2 * Eights)) {
      if ((First + kCount) * kLinesAtOnce < lines) batches_from<First + kCount>(lines, visit);
    }
  }

  // Value j beside value j + 4.
  __device__ static uint4 paired_as_nibbles(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632)};
  }

  // Sixteen lanes hold a block. Magnitudes order as their bits do, with NaN last.
  __device__ __forceinline__ static uint4 rounded_to_fp8_block(uint4 bits) {
    constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
    const uint32_t two = __vmaxu2(__vimax3_u16x2(bits.x & kMagnitudes, bits.y & kMagnitudes, bits.z & kMagnitudes),
                                  bits.w & kMagnitudes);
    const uint32_t own = max(two >> 16, two & 0xFFFF);
    const bool is_low = threadIdx.x % 32 < 16;
    const uint32_t low = __reduce_max_sync(gpu::kAllLanes, is_low ? own : 0);
    const uint32_t high = __reduce_max_sync(gpu::kAllLanes, is_low ? 0 : own);
    constexpr Encoding kEncoding = encoding_of(Format::fp8_block);
    const uint32_t scale = scale_code(kEncoding, gpu::unpack<T>(is_low ? low : high).x, 1);
    const Codes<8> codes =
        encode_run(Number::e4m3, unpack_run<8>(kDType, [&](int /*vec*/) { return bits; }), 1, float_of(scale));
    const auto pair = [&](int j) {
      return Unpack<Unpacking::e4m3, T>::pair_of_bytes(codes.words[j / 2] >> j % 2 * 16, scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  int first_token_, source_ = kNone;
  // In a stage: where this thread copies its vector of the first item, and its row address for `stmatrix`.
  uint32_t copied_, permuted_;
  // Of that vector's first value, in a step.
  int k_;
};

}  // namespace verglas::hopper::mixed_input
