// One operand of a tile on its way from global memory, through shared memory, into mma fragments.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/block_scale.cuh"
#include "device/matmul/schedule.cuh"

namespace verglas::cuda_engine::gemm {

using namespace matmul;

constexpr int kThreads = 128, kTile = 128;
/// A step of a panel is two halves of 64 lines of 128 bytes. A line is one row, or if transposed one k of 64 rows.
constexpr int kHalfBytes = 64 * 128, kPanelBytes = 2 * kHalfBytes;

enum class Loading : uint8_t {
  /// Asynchronous copies, of an operand whose lines are whole, aligned pieces in the dtype of the mma.
  rows,
  transposed,
  /// Through registers: any strides, dtype and format.
  converted,
};

/// The permutation of pieces puts eight lines of one piece in different banks.
__device__ inline int piece_offset(int line, int piece) { return line * 128 + ((piece ^ line) & 7) * 16; }

/// An operand of the product.
struct Source {
  Matrix m;
  Loading loading;
  /// If present, they pick its rows, or its columns if `gathers_k`.
  gpu::Indices<1> tokens;
  bool gathers_k;
};

/// Only a, which `IsA`, can have gathered rows, so only it needs an address for each line.
template <bool IsA>
class Panel {
 public:
  /// Each half has `counts[half]` rows, from `starts[half]` on. The others load as zeros.
  __device__ Panel(const Source& source, const Tile& tile, int64_t start0, int64_t start1, int64_t row_end)
      : source_(source), m_(source.m), expert_(tile.expert), starts_{start0, start1} {
    unrolled<2>([&](int half) { counts_[half] = gpu::clamp(row_end - starts_[half], 0, 64); });
  }

  /// Comes before the copies, which then take the steps in order. `left` is how much of k is in range.
  template <bool Transposed>
  __device__ __forceinline__ void start(int64_t k, int left) {
    const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    unrolled<2>([&](int half) {
      if constexpr (Transposed) {
        nexts_[4 * half] = m_.address(expert_, starts_[half], source_.gathers_k ? 0 : k) + 16 * piece;
        present_ |= 8 * piece < counts_[half] ? 1 << half : 0;
      } else {
        find_lines(starts_[half], counts_[half]);
        unrolled<4>([&](int i) {
          const int64_t row = IsA && source_.tokens ? lines_[i] : starts_[half] + line + 16 * i;
          nexts_[4 * half + i] = m_.address(expert_, row, k) + 16 * piece;
          present_ |= source_.tokens.is_valid(lines_[i]) ? 1 << (4 * half + i) : 0;
        });
      }
    });
    if (Transposed) find_lines(k, left);
  }

  template <bool Transposed>
  __device__ __forceinline__ void copy(std::byte* shared, int64_t k, int left, int value_bytes = 2) {
    const uint32_t target = gpu::shared_address(shared) + piece_offset(threadIdx.x / 8, threadIdx.x % 8);
    const uint32_t stride = Transposed ? m_.column_stride : m_.row_stride;
    const uint32_t present = Transposed || static_cast<int>(threadIdx.x % 8 * 16) / value_bytes < left ? present_ : 0;
    unrolled<8>([&](int n) {
      const int half = n / 4, i = n % 4;
      const uint32_t line = Transposed ? lines_[i] : 16 * i;
      gpu::copy_async_or_zero(
          target + half * kHalfBytes + i * 16 * 128,
          IsA && !Transposed ? nexts_[n] : nexts_[4 * half] + uint64_t{stride} * line,
          Transposed ? (present >> half & 1) != 0 && source_.tokens.is_valid(line) : (present >> n & 1) != 0);
    });
    unrolled<8>([&](int n) { nexts_[n] += !Transposed ? 128 : source_.gathers_k ? 0 : uint64_t{stride} * 64; });
    if (Transposed) find_lines(k + 64, left - 64);
  }

  /// The same two for any loading, and steps of `dtype`.
  __device__ __forceinline__ void start_any(int64_t k, int left) {
    if (source_.loading == Loading::rows) start<false>(k, left);
    if (!IsA && source_.loading == Loading::transposed) start<true>(k, left);
  }

  __device__ __forceinline__ void load(std::byte* shared, DType dtype, int64_t k, int left) {
    if (source_.loading == Loading::rows) {
      copy<false>(shared, k, left, dtype == DType::float32 ? 4 : 2);
    } else if (!IsA && source_.loading == Loading::transposed) {
      copy<true>(shared, k, left);
    } else {
      convert(shared, dtype, k, k + left);
    }
  }

 private:
  static constexpr int kNone = gpu::Indices<1>::kNone;

  // This thread's lines among `count`: their tokens, or without tokens their distances from `first`.
  __device__ __forceinline__ void find_lines(int64_t first, int count) {
    unrolled<4>([&](int i) {
      const int line = threadIdx.x / 8 + 16 * i;
      lines_[i] = line < count ? line : kNone;
    });
    if (source_.tokens) source_.tokens.fetch(lines_, first);
  }

  __device__ __forceinline__ Run<16> gather_along_k(const Span& at) const {
    Run<16> x;
#pragma unroll 1
    for (int64_t k = at.column; k < at.column + 16; ++k) {
      unrolled<15>([&](int j) { x[j] = x[j + 1]; });
      const int token = k < at.end ? source_.tokens.at(k) : kNone;
      x[15] = token == kNone ? 0 : element_of(m_, m_.address(0, at.row, token)).load(0);
    }
    return x;
  }

  // Each thread converts one row. The tensor's constant is left to the epilogue.
  __device__ __forceinline__ void convert(std::byte* shared, DType dtype, int64_t k, int64_t k_end) const {
    const bool second = threadIdx.x >= 64;
    const int line = threadIdx.x % 64, pieces = dtype == DType::float32 ? 4 : 2;
    Span at{expert_, (second ? starts_[1] : starts_[0]) + line, k, k_end};
    if (line >= (second ? counts_[1] : counts_[0])) {
      at.row = kNone;
    } else if (source_.tokens && !source_.gathers_k) {
      at.row = source_.tokens.at(at.row);
    }
#pragma unroll 1
    for (int piece = 0; piece < 8; piece += pieces, at.column += 16) {
      Run<16> x;
      if (at.row != kNone && at.column < at.end) {
        x = m_.is_scaled()      ? load_scaled_run<16, false>(m_, at, 1)
            : source_.gathers_k ? gather_along_k(at)
                                : load_run<16, false>(m_, at);
      }
      pack_run(dtype, x, [&](int i, uint4 bits) {
        *reinterpret_cast<uint4*>(shared + piece_offset(threadIdx.x, piece + i)) = bits;
      });
    }
  }

  const Source& source_;
  const Matrix& m_;
  int expert_;
  int64_t starts_[2];
  int counts_[2];
  // For copies: this thread's piece of each line in the next step, a bit for each that exists, and its lines of k.
  const std::byte* nexts_[8] = {};
  uint32_t present_ = 0;
  int lines_[4] = {};
};

/// Rows 16 i to 16 i + 15 of a half, at its `slice`-th 32 bytes of k, in the register form of A, or as two of B.
template <bool Transposed, bool IsB>
__device__ __forceinline__ void load_fragment(uint32_t (&x)[4], uint32_t half, int i, int slice) {
  const int lane = threadIdx.x % 32, rows = IsB ? lane / 16 : lane / 8 % 2, k = IsB ? lane / 8 % 2 : lane / 16;
  const int offset = Transposed ? piece_offset(lane % 8 + 8 * k, 2 * i + rows) + slice * 16 * 128
                                : piece_offset(lane % 8 + 8 * rows, 2 * slice + k) + i * 16 * 128;
  gpu::load_matrices<Transposed>(x, half + offset);
}

}  // namespace verglas::cuda_engine::gemm
