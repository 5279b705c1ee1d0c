// One operand of a tile on its way from global memory, through shared memory, into mma fragments.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/block_scale.cuh"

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

class Panel {
 public:
  /// Each half has `counts[half]` rows, from `starts[half]` on. The others load as zeros.
  __device__ Panel(const Source& source, int expert, int64_t start0, int64_t start1, int64_t row_end)
      : source_(source), m_(source.m), expert_(expert), starts_{start0, start1} {
    unrolled<2>([&](int half) { counts_[half] = gpu::clamp(row_end - starts_[half], 0, 64); });
    const bool by_rows = source.loading == Loading::rows;
    unrolled<2>([&](int half) {
      firsts_[half] = m_.address(expert, by_rows && source.tokens ? 0 : starts_[half], 0) + threadIdx.x % 8 * 16;
    });
    k_bytes_ = source.gathers_k ? 0 : m_.column_stride;
    piece_k_ = threadIdx.x % 8 * (m_.dtype == DType::float32 ? 4 : 8);
    if (!by_rows) return;
    unrolled<8>([&](int n) { lines_[n] = line_at(starts_[n / 4], n % 4, counts_[n / 4]); });
  }

  /// The step of `dtype` that starts at k, of which `left` are in range.
  __device__ __forceinline__ void load(std::byte* shared, DType dtype, int64_t k, int left) const {
    if (source_.loading == Loading::rows) {
      copy<false>(shared, k, left);
    } else if (source_.loading == Loading::transposed) {
      copy<true>(shared, k, left);
    } else {
      convert(shared, dtype, k, left);
    }
  }

  template <bool Transposed>
  __device__ __forceinline__ void copy(std::byte* shared, int64_t k, int left) const {
    const int piece = threadIdx.x % 8;
    const uint32_t target = gpu::shared_address(shared) + piece_offset(threadIdx.x / 8, piece);
    const uint32_t stride = Transposed ? m_.column_stride : m_.row_stride;
    int k_lines[4];
    if (Transposed) unrolled<4>([&](int i) { k_lines[i] = line_at(k, i, left); });
    unrolled<2>([&](int half) {
      const std::byte* first = firsts_[half] + k * k_bytes_;
      const bool in_line = Transposed ? 8 * piece < counts_[half] : piece_k_ < left;
      unrolled<4>([&](int i) {
        const int line = Transposed ? k_lines[i] : lines_[4 * half + i];
        gpu::copy_async_or_zero(target + half * kHalfBytes + i * 16 * 128,
                                first + uint64_t{stride} * static_cast<uint32_t>(line), in_line && line != kNone);
      });
    });
  }

 private:
  static constexpr int kNone = gpu::Indices<1>::kNone;

  // This thread's i-th line of `count`: its token, or without tokens its distance from `first`.
  __device__ int line_at(int64_t first, int i, int count) const {
    const int line = threadIdx.x / 8 + 16 * i;
    return line >= count ? kNone : source_.tokens ? source_.tokens.at(first + line) : line;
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
  __device__ __forceinline__ void convert(std::byte* shared, DType dtype, int64_t k, int left) const {
    const bool second = threadIdx.x >= 64;
    const int line = threadIdx.x % 64, pieces = dtype == DType::float32 ? 4 : 2;
    Span at{expert_, (second ? starts_[1] : starts_[0]) + line, k, k + left};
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
  // For copies: this thread's piece of line 0 in each half, how far that moves with k, and its k within a row's line.
  const std::byte* firsts_[2];
  uint32_t k_bytes_;
  int piece_k_;
  int64_t starts_[2];
  int counts_[2], lines_[8];
};

/// Rows 16 i to 16 i + 15 of a half, at its `slice`-th 32 bytes of k, in the register form of A.
template <bool Transposed>
__device__ __forceinline__ void load_fragment(uint32_t (&x)[4], uint32_t half, int i, int slice) {
  const int lane = threadIdx.x % 32;
  const int offset = Transposed ? piece_offset(lane % 8 + lane / 16 * 8, 2 * i + lane / 8 % 2) + slice * 16 * 128
                                : piece_offset(lane % 16, 2 * slice + lane / 16) + i * 16 * 128;
  gpu::load_matrices<Transposed>(x, half + offset);
}

}  // namespace verglas::cuda_engine::gemm
