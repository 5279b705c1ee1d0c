// A panel is one operand of a work tile: which of its rows, how a k-tile of them lies in shared memory, and its mma
// fragments.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/schedule.cuh"
#include "device/mma.cuh"

namespace verglas::cuda_engine::gemm {

using namespace matmul;

/// Each of four warps computes a quarter of a square tile.
constexpr int kThreads = 128, kTile = 128, kSide = kTile / 2;
/// A k-tile of a panel is two slabs of 64 lines of 128 bytes. A line is one row, or if transposed one k of 64 rows.
constexpr int kSlabBytes = kSide * 128;
/// Shared memory holds a pipeline of this many k-tiles of both panels.
constexpr int kStages = 3;

constexpr int kNone = gpu::Indices<1>::kNone;

enum class Loading : uint8_t {
  /// Asynchronous copies, of an operand whose lines are whole, aligned vectors in the dtype of the mma.
  rows,
  transposed,
  /// Through registers: any strides, dtype and format.
  converted,
};

/// The permutation of vectors puts eight lines of one vector in different banks.
__device__ inline int vector_offset(int line, int vec) { return line * 128 + ((vec ^ line) & 7) * 16; }

/// An operand of the GEMM.
struct Source {
  Matrix m;
  Loading loading;
  /// If present, they pick its rows, or its columns if `gathers_k`.
  gpu::Indices<1> tokens;
  bool gathers_k;
};

/// Each slab has `counts[slab]` rows, from `starts[slab]` on. The others load as zeros.
struct Panel {
  const Source& source;
  int expert;
  int64_t starts[2];
  int counts[2];

  __device__ Panel(const Source& operand, const Tile& tile, int64_t start0, int64_t start1, int64_t row_end)
      : source(operand), expert(tile.expert), starts{start0, start1} {
    unrolled<2>([&](int slab) { counts[slab] = gpu::clamp(row_end - starts[slab], 0, kSide); });
  }
};

/// Rows 16 i to 16 i + 15 of a slab, at its `slice`-th 32 bytes of k, in the register form of A, or as two of B.
/// The slab is `beyond` bytes past `slab`: a constant there costs no instruction.
template <bool Transposed, bool IsB>
__device__ __forceinline__ void load_fragment(uint32_t (&x)[4], uint32_t slab, int i, int slice, int beyond = 0) {
  const int lane = threadIdx.x % 32, rows = IsB ? lane / 16 : lane / 8 % 2, k = IsB ? lane / 8 % 2 : lane / 16;
  // Written so, all of a k-tile's addresses follow from one register.
  const uint32_t first =
      slab + (Transposed ? vector_offset(lane % 8 + 8 * k, rows) : vector_offset(lane % 8 + 8 * rows, k));
  gpu::ldmatrix<Transposed>(x, (first ^ 32 * (Transposed ? i : slice)) + (Transposed ? slice : i) * 16 * 128 + beyond);
}

}  // namespace verglas::cuda_engine::gemm
