// cp.async loads of an operand's k-tiles, in order. A thread copies one 16-byte vector of four lines in each slab. The
// accumulators and fragments leave few registers, and the loads are interleaved with the MMAs, so these classes keep
// little state and have no branches.
#pragma once

#include "device/cp_async.cuh"
#include "device/opaque.cuh"
#include "engines/cuda/matmul/panel.cuh"

namespace verglas::cuda_engine::gemm {

__device__ inline int own_line() { return threadIdx.x / 8; }
__device__ inline int own_vector() { return threadIdx.x % 8; }

/// Where this thread's vector of its `i`-th line of a slab goes.
__device__ inline uint32_t own_target(uint32_t panel, int slab, int i) {
  return panel + vector_offset(own_line(), own_vector()) + slab * kSlabBytes + i * 16 * 128;
}

/// That line is row, or column, `index` from `first`.
__device__ inline void copy_line(uint32_t panel, int slab, int i, const std::byte* first, uint32_t stride,
                                 uint32_t index, bool present) {
  gpu::cp_async_zfill(own_target(panel, slab, i), first + uint64_t{stride} * index, present);
}

/// Lines are rows. Only a, which `IsA`, can have gathered ones, so only it keeps the index of each.
template <bool IsA>
class RowCopies {
  static constexpr int kKept = IsA ? 8 : 2;

 public:
  __device__ RowCopies(const Panel& panel, int64_t k)
      : m_(panel.source.m), next_(m_.address(panel.expert, 0, k) + 16 * own_vector()) {
    const gpu::Indices<1>& tokens = panel.source.tokens;
    if constexpr (IsA) {
      unrolled<kKept>([&](int n) {
        const int line = own_line() + n * 16;
        rows_[n] = line < panel.counts[0] + panel.counts[1] ? panel.starts[0] + line : kNone;
      });
      if (tokens && panel.source.loading == Loading::rows) tokens.fetch(rows_, 0);
      unrolled<kKept>([&](int n) { rows_[n] = tokens.is_valid(rows_[n]) ? rows_[n] : kNone; });
    } else {
      unrolled<kKept>([&](int slab) { rows_[slab] = panel.starts[slab] + own_line(); });
    }
  }

  /// `left` is how many bytes of each row are in range.
  __device__ __forceinline__ void copy(uint32_t panel, int left) {
    const uint32_t end = 16 * own_vector() >= left ? 0 : IsA ? INT32_MAX : m_.rows;
    // Keeps the compiler from holding each line's address instead.
    unrolled<kKept>([&](int n) { gpu::make_opaque(rows_[n]); });
    unrolled<8>([&](int n) {
      const int slab = n / 4, i = n % 4;
      const uint32_t row = IsA ? rows_[n] : rows_[slab] + i * 16;
      copy_line(panel, slab, i, next_, m_.row_stride, row, row < end);
    });
    next_ += 128;
  }

 private:
  const Matrix& m_;
  const std::byte* next_;
  int rows_[kKept];
};

/// The same in fewer instructions, where there are registers for each line's address. The addresses advance once for
/// each pass through the pipeline's stages.
class HeldRowCopies {
 public:
  __device__ HeldRowCopies(const Panel& panel, int64_t k) {
    const gpu::Indices<1>& tokens = panel.source.tokens;
    int rows[8];
    unrolled<8>([&](int n) {
      const int line = own_line() + n % 4 * 16;
      rows[n] = line < panel.counts[n / 4] ? panel.starts[n / 4] + line : kNone;
    });
    if (tokens) tokens.fetch(rows, 0);
    unrolled<8>([&](int n) {
      hold(lines_[n], panel.source.m.address(panel.expert, rows[n], k) + 16 * own_vector());
      present_ |= uint32_t{tokens.is_valid(rows[n])} << n;
    });
  }

  __device__ __forceinline__ void copy(uint32_t panel, int left, int stage) {
    if (16 * own_vector() >= left) present_ = 0;
    // Keeps the compiler from holding each line's bit apart.
    gpu::make_opaque(present_);
    unrolled<8>([&](int n) {
      gpu::cp_async_zfill(own_target(panel, n / 4, n % 4), lines_[n] + 128 * stage, present_ & 1 << n);
      if (stage == kStages - 1) hold(lines_[n], lines_[n] + 128 * kStages);
    });
  }

 private:
  // Keeps the compiler from adding up an address's parts anew at each use.
  __device__ static void hold(const std::byte*& line, const std::byte* address) {
    line = address;
    gpu::make_opaque(line);
  }

  const std::byte* lines_[8];
  uint32_t present_ = 0;
};

/// When the operands are transposed, a line is one position along k. This finds those positions one k-tile ahead: the
/// first 16 lanes for their warp's lines of a, and the others for b.
class DepthLines {
 public:
  __device__ DepthLines(const Source& a, const Source& b, const Tile& tile)
      : position_(tile.k_begin + threadIdx.x / 32 * 4 + threadIdx.x % 4 + threadIdx.x % 16 / 4 * 16), end_(tile.k_end) {
    const bool is_a = threadIdx.x % 32 < 16;
    const gpu::Indices<1> tokens = is_a ? a.tokens : b.tokens;
    is_gathered_ = is_a ? a.gathers_k : b.gathers_k;
    is_wide_ = is_gathered_ && tokens.values.dtype == DType::int64;
    limit_ = is_gathered_ ? tokens.end : INT32_MAX;
    stride_ = tokens.values.strides[0] * (is_wide_ ? 8 : 4);
    next_ = tokens.values.as<std::byte>() + position_ * stride_;
    fetch();
  }

  /// Gives this lane's column in the next k-tile, or `kNone`.
  __device__ __forceinline__ int advance() {
    const int column = high_ == 0 && low_ < limit_ ? static_cast<int>(low_) : kNone;
    position_ += 64;
    next_ += 64 * stride_;
    fetch();
    return column;
  }

 private:
  __device__ __forceinline__ void fetch() {
    const bool inside = position_ < end_;
    low_ = gpu::load_if(inside && is_gathered_, next_, position_);
    high_ = gpu::load_if(inside && is_wide_, next_ + 4, inside ? 0U : 1U);
  }

  uint32_t position_, end_, limit_, low_, high_;
  bool is_gathered_, is_wide_;
  int64_t stride_;
  const std::byte* next_;
};

/// Lines are columns.
template <bool IsA>
class TransposedCopies {
 public:
  __device__ TransposedCopies(const Panel& panel, int64_t /*k*/) : m_(panel.source.m) {
    unrolled<2>([&](int slab) {
      firsts_[slab] = m_.address(panel.expert, panel.starts[slab], 0) + 16 * own_vector();
      present_[slab] = 8 * own_vector() < panel.counts[slab];
    });
  }

  /// `found` is from `DepthLines`.
  __device__ __forceinline__ void copy(uint32_t panel, int found) const {
    unrolled<4>([&](int i) {
      const int column = __shfl_sync(gpu::kAllLanes, found, (IsA ? 0 : 16) + 4 * i + own_line() % 4);
      unrolled<2>([&](int slab) {
        copy_line(panel, slab, i, firsts_[slab], m_.column_stride, column, present_[slab] && column != kNone);
      });
    });
  }

 private:
  const Matrix& m_;
  const std::byte* firsts_[2];
  bool present_[2];
};

/// Both operands' copies, for 16-bit ones that need no conversion.
template <bool TransposedA, bool TransposedB>
struct KTileCopies {
  std::conditional_t<TransposedA, TransposedCopies<true>, RowCopies<true>> a;
  TransposedCopies<false> b;
  DepthLines lines;
  /// How much of k is in this k-tile and the later ones.
  int left;
  int found = 0;

  __device__ KTileCopies(const Panel& a_panel, const Panel& b_panel, const Tile& tile)
      : a(a_panel, tile.k_begin),
        b(b_panel, tile.k_begin),
        lines(a_panel.source, b_panel.source, tile),
        left(tile.k_end - tile.k_begin) {}

  __device__ __forceinline__ void copy_a(uint32_t panel, int /*stage*/) {
    found = lines.advance();
    a.copy(panel, TransposedA ? found : 2 * left);
  }
  __device__ __forceinline__ void copy_b(uint32_t panel, int /*stage*/) { b.copy(panel, found); }
};

template <>
struct KTileCopies<false, false> {
  HeldRowCopies a, b;
  int left;

  __device__ KTileCopies(const Panel& a_panel, const Panel& b_panel, const Tile& tile)
      : a(a_panel, tile.k_begin), b(b_panel, tile.k_begin), left(tile.k_end - tile.k_begin) {}

  __device__ __forceinline__ void copy_a(uint32_t panel, int stage) { a.copy(panel, 2 * left, stage); }
  __device__ __forceinline__ void copy_b(uint32_t panel, int stage) { b.copy(panel, 2 * left, stage); }
};

}  // namespace verglas::cuda_engine::gemm
