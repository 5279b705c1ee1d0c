// One operand of a tile on its way from global memory, through shared memory, into mma fragments.
#pragma once

#include "device/matmul/block_scale.cuh"
#include "device/mma.cuh"

namespace verglas::cuda_engine::gemm {

using namespace matmul;

constexpr int kThreads = 128, kTile = 128;
/// A step of a panel is two halves of 64 lines of 128 bytes. A line is one row, or if transposed one k of 64 rows.
constexpr int kHalfBytes = 64 * 128, kPanelBytes = 2 * kHalfBytes;

enum class Loading : uint8_t {
  /// Asynchronous copies, of an operand that is aligned and has the dtype of the mma.
  rows,
  transposed,
  /// Through registers: any strides, dtype and format.
  converted,
};

/// The permutation of pieces puts eight lines of one piece in different banks.
__device__ inline int piece_offset(int line, int piece) { return line * 128 + ((piece ^ line) & 7) * 16; }

/// Copies `bytes`, from 0 to 16, and fills the rest of the 16 with zeros.
__device__ inline void copy_piece(const std::byte* shared, const std::byte* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(gpu::shared_address(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}

class Panel {
 public:
  /// Each half has `counts[half]` rows, from `starts[half]` on. The others load as zeros.
  __device__ Panel(const Matrix& m, Loading loading, int expert, int64_t start0, int64_t start1, int64_t row_end)
      : m_(m), loading_(loading), expert_(expert), base_(m.base(expert)), starts_{start0, start1} {
    unrolled<2>([&](int half) { counts_[half] = gpu::clamp(row_end - starts_[half], 0, 64); });
  }

  /// The step of `dtype` that starts at k, of which `left` are in range.
  __device__ __forceinline__ void load(std::byte* shared, DType dtype, int64_t k, int left) const {
    if (loading_ == Loading::rows) {
      load_rows(shared, k, left);
    } else if (loading_ == Loading::transposed) {
      load_transposed(shared, k, left);
    } else {
      convert(shared, dtype, k, left);
    }
  }

 private:
  __device__ __forceinline__ void load_rows(std::byte* shared, int64_t k, int left) const {
    const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    const int bytes = min(max(left * static_cast<int>(m_.column_stride) - 16 * piece, 0), 16);
    unrolled<2>([&](int half) {
      const std::byte* first = base_ + (starts_[half] + line) * m_.row_stride + k * m_.column_stride + 16 * piece;
      unrolled<4>([&](int i) {
        copy_piece(shared + half * kHalfBytes + piece_offset(line, piece) + i * 16 * 128,
                   first + i * 16 * m_.row_stride, line + 16 * i < counts_[half] ? bytes : 0);
      });
    });
  }

  __device__ __forceinline__ void load_transposed(std::byte* shared, int64_t k, int left) const {
    const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    unrolled<2>([&](int half) {
      const int bytes = min(max(2 * counts_[half] - 16 * piece, 0), 16);
      const std::byte* first = base_ + (k + line) * m_.column_stride + 2 * starts_[half] + 16 * piece;
      unrolled<4>([&](int i) {
        copy_piece(shared + half * kHalfBytes + piece_offset(line, piece) + i * 16 * 128,
                   first + i * 16 * m_.column_stride, line + 16 * i < left ? bytes : 0);
      });
    });
  }

  // Each thread converts one row. The tensor's constant is left to the epilogue.
  __device__ __forceinline__ void convert(std::byte* shared, DType dtype, int64_t k, int left) const {
    const bool second = threadIdx.x >= 64;
    const int line = threadIdx.x % 64, pieces = dtype == DType::float32 ? 4 : 2;
    Span at{expert_, (second ? starts_[1] : starts_[0]) + line, k, k + left};
#pragma unroll 1
    for (int piece = 0; piece < 8; piece += pieces, at.column += 16) {
      Run<16> x;
      if (line < (second ? counts_[1] : counts_[0]) && at.column < at.end) {
        x = m_.is_scaled() ? load_scaled_run<16, false>(m_, at, 1) : load_run<16, false>(m_, at);
      }
      pack_run(dtype, x, [&](int i, uint4 bits) {
        *reinterpret_cast<uint4*>(shared + piece_offset(threadIdx.x, piece + i)) = bits;
      });
    }
  }

  const Matrix& m_;
  Loading loading_;
  int expert_;
  const std::byte* base_;
  int64_t starts_[2];
  int counts_[2];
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
