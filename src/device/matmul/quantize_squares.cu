// Quantises expert weights to `fp8_block`. Each block of threads takes the 128 x 128 values of one scale.
#include "device/cp_async.cuh"
#include "device/launch.cuh"
#include "device/matmul/epilogue.cuh"
#include "device/matmul/kernels.h"

namespace verglas::matmul {
namespace {

constexpr int kSide = 128, kStagedThreads = 256;

struct Params {
  Matrix source, quantized;
};

// The block's first value.
__device__ Span corner(const Matrix& m) {
  const uint32_t across = blocks_of(m.columns, kSide), down = blocks_of(m.rows, kSide);
  return {blockIdx.x / across / down, int64_t{blockIdx.x / across % down} * kSide, int64_t{blockIdx.x % across} * kSide,
          m.columns};
}

template <int Threads>
__device__ float largest_in_block(float own) {
  __shared__ float of_warps[Threads / 32];
  own = block_amax(Run<2>{{own}}, 32);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return block_amax(Run<2>{{of_warps[threadIdx.x % (Threads / 32)]}}, Threads / 32);
}

// Any dtype and strides. A thread takes one run.
__global__ void __launch_bounds__(1024) quantize_any(const __grid_constant__ Params a) {
  Span at = corner(a.source);
  at.row += threadIdx.x / 8;
  at.column += threadIdx.x % 8 * 16;
  const bool inside = at.row < a.source.rows && at.column < at.end;
  const Run<16> x = inside ? load_run<16, false>(a.source, at) : Run<16>{};
  const float amax = largest_in_block<1024>(block_amax(x, 1));
  if (inside) store_scaled_run<16, false>(a.quantized, at, x, amax, 1);
}

// A square of 16-bit values, as lines along the source's contiguous axis. Each 16 lines permute their 16-byte vectors
// in another way, so that a warp reads across the lines with no bank conflicts.
template <class T>
struct StagedSquare {
  alignas(16) T values[kSide][kSide];

  __device__ T* at(int line, int position) { return &values[line][position ^ line / 16 * 8]; }

  // Gives the largest magnitude of the values that this thread has copied.
  __device__ float fill(const Matrix& lines, const Span& first) {
    constexpr int kSpacing = kStagedThreads / 16;
    const int own = threadIdx.x / 16, position = threadIdx.x % 16 * 8;
    const std::byte* from = address_of<true>(lines, {first.batch, first.row + own, first.column + position});
    unrolled<kSide / kSpacing>([&](int i) {
      gpu::cp_async_zfill(gpu::shared_address(at(own + i * kSpacing, position)), from + i * kSpacing * lines.row_stride,
                          first.row + own + i * kSpacing < lines.rows && first.column + position < lines.columns);
    });
    gpu::cp_async_commit();
    gpu::cp_async_wait<0>();
    // Magnitudes order as their bits do, with NaN last.
    uint32_t largest = 0;
    unrolled<kSide / kSpacing>([&](int i) {
      const uint4 bits = *reinterpret_cast<const uint4*>(at(own + i * kSpacing, position));
      for (const uint32_t pair : {bits.x, bits.y, bits.z, bits.w}) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    });
    return gpu::unpack<T>(max(largest >> 16, largest & 0xFFFF)).x;
  }
};

// For 16-bit weights with either inner axis contiguous, since dgrad quantises their transpose.
template <class T>
__global__ void __launch_bounds__(kStagedThreads)
    quantize_staged(const __grid_constant__ Params a, const Matrix lines) {
  __shared__ StagedSquare<T> square;
  const bool is_transposed = !a.source.dense_rows;
  const Span first = corner(a.source);
  const float amax = largest_in_block<kStagedThreads>(
      square.fill(lines, is_transposed ? Span{first.batch, first.column, first.row} : first));
  Matrix quantized = a.quantized;
  assume_matrix<Format::fp8_block>(quantized, true);
  const int column = threadIdx.x % 8 * 16;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kSide; row += kStagedThreads / 8) {
    const Span at{first.batch, first.row + row, first.column + column, first.end};
    if (at.row >= a.source.rows || at.column >= at.end) return;
    Run<16> x;
    if (is_transposed) {
      unrolled<16>([&](int i) { x[i] = square.at(column, row)[i * kSide]; });
    } else {
      x = unpack_run<16>(std::is_same_v<T, gpu::bf16> ? DType::bfloat16 : DType::float16,
                         [&](int vec) { return *reinterpret_cast<const uint4*>(square.at(row, column + 8 * vec)); });
    }
    store_scaled_run<16, true, /*HalvesToFp8=*/true>(quantized, at, x, amax, 1);
  }
}

}  // namespace

void launch_quantize_squares(const EpilogueOps& s, const Call& call) {
  const Params params{s.source, s.quantized};
  const dim3 blocks(s.batch * blocks_of(s.rows, kSide) * blocks_of(s.width, kSide));
  const Matrix lines = s.source.dense_rows ? s.source : transposed(s.source);
  if (s.dtype == DType::float32 || !lines.dense_rows || lines.columns % 8 != 0 || !s.quantized.dense_rows ||
      s.width % 16 != 0) {
    return gpu::launch(quantize_any, {blocks, 1024}, call, params);
  }
  gpu::launch(s.dtype == DType::bfloat16 ? quantize_staged<gpu::bf16> : quantize_staged<gpu::fp16>,
              {blocks, kStagedThreads}, call, params, lines);
}

}  // namespace verglas::matmul
