// The epilogue ops as a kernel of their own, on rows that come from global memory.
#include "device/cp_async.cuh"
#include "device/launch.cuh"
#include "device/matmul/epilogue.cuh"
#include "device/matmul/schedule.cuh"

namespace verglas::matmul {
namespace {

constexpr int kThreadShift = 8, kThreads = 1 << kThreadShift;

// A block takes `slabs` slabs of rows, in which 2^lane_shift lanes lie side by side.
struct Geometry {
  int lane_shift, slabs;
  uint32_t column_blocks, row_blocks;
};

// An address from a table may be null or misaligned. The GEMM is then NaN, and the matrix must not be read.
__device__ bool is_readable(const Matrix& m, int64_t batch) {
  if (!m.has_pointers) return true;
  const auto is_good = [](const std::byte* address, int alignment) {
    return address != nullptr && (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) == 0;
  };
  return is_good(m.base(batch), m.dense_rows || m.dense_columns ? 16 : 1) &&
         (!m.is_scaled() || is_good(m.first_scale(batch), m.scale_alignment));
}

template <int W, bool Dense, bool WithGlu, class Known>
__device__ __forceinline__ void run_rows(const Epilogue& e, const ExpertRows& experts, const Geometry& geometry) {
  const uint32_t row_block = blockIdx.x / geometry.column_blocks;
  const int lanes = 1 << geometry.lane_shift, slab = kThreads >> geometry.lane_shift;
  const int64_t live_rows = Dense || is_readable(e.source, row_block / geometry.row_blocks) ? experts.live_rows() : 0;
  Site<W> site(e, row_block / geometry.row_blocks,
               (int64_t{blockIdx.x % geometry.column_blocks} * lanes + (threadIdx.x & (lanes - 1))) * W);
  site.row = int64_t{row_block % geometry.row_blocks} * slab * geometry.slabs + (threadIdx.x >> geometry.lane_shift);
  const float first_norm = e.source.norm(site.batch), last_norm = e.source.norm(site.batch, e.rows - 1);

  // This thread's counts of rows, so that the loop compares small numbers.
  const auto slabs_before = [&](int64_t end) {
    return site.column < e.width
               ? static_cast<int>(
                     gpu::clamp((end - site.row + slab - 1) >> (kThreadShift - geometry.lane_shift), 0, geometry.slabs))
               : 0;
  };
  const int inside = slabs_before(e.rows), live = slabs_before(live_rows);

  // The rows are worked on one at a time, with the next two on their way from memory.
  const int64_t first_row = site.row;
  const std::byte* ahead = address_of<Dense>(e.source, site.span(e));
  const auto prefetch = [&](int i) {
    ahead += slab * e.source.row_stride;
    if (!Dense || e.halves_width() || i >= live) return;
    gpu::prefetch_to_l2(ahead);
    if (e.source.is_scaled())
      gpu::prefetch_to_l2(e.source.scale_address(site.batch, first_row + i * slab, site.column));
  };
  prefetch(1);
#pragma unroll 1
  for (int i = 0; i < geometry.slabs; ++i, site.row += slab) {
    prefetch(i + 2);
    site.inside = i < inside;
    site.live = i < live;
    if (WithGlu) site.prob = !site.live ? 0 : e.prob ? e.prob.at(site.row) : 1;
    run_epilogue<W, Dense, Known, WithGlu>(e, site, [&](int k, const Span& at) {
      if (!site.live) return Run<W>{};
      if (k == 0 && e.glu == GluPass::none && e.source.is_scaled())
        return load_scaled_run<W, Dense>(e.source, at, 2 * at.row < e.rows ? first_norm : last_norm);
      return load_run<W, Dense>(e.source, at);
    });
  }
}

// Leaving out the GLU saves its registers.
template <int W, bool Dense, bool WithGlu, class Usual>
__global__ void __launch_bounds__(kThreads, WithGlu ? 3 : 4)
    epilogue_rows(const __grid_constant__ Epilogue epilogue, const ExpertRows experts, const Geometry geometry) {
  gpu::await_previous_kernel();
  Usual::dispatch(epilogue, [&]<class Known>(const Epilogue& e, Known)
                                VERGLAS_INLINED { run_rows<W, Dense, WithGlu, Known>(e, experts, geometry); });
}

// Four-bit codes have no instruction, so those kernels are short of arithmetic and not of bandwidth. FP8 training
// quantises several large tensors in each step.
using Quantizing =
    EpilogueConfigs<EpilogueConfig{.result = Format::nvfp4}, EpilogueConfig{.result = Format::nvfp4_e5m3},
                    EpilogueConfig{.result = Format::mxfp4}, EpilogueConfig{.hadamard = 16, .result = Format::nvfp4},
                    EpilogueConfig{.result = Format::fp8_block}>;
using Expanding = EpilogueConfigs<EpilogueConfig{.source = Format::nvfp4, .copies = true},
                                  EpilogueConfig{.source = Format::mxfp4, .copies = true}>;

template <int W, bool Dense, bool WithGlu, class Usual = EpilogueConfigs<>>
void launch_rows(const Work& work, float* dprob_parts, const Call& call) {
  const EpilogueOps& s = work.epilogue;
  const int lanes = s.width > 16 * W ? 32 : s.width > 128 ? 16 : 128 / W;
  // Small tensors are spread over more blocks.
  const auto slabs = static_cast<int>(std::clamp<int64_t>(s.batch * s.rows * s.width >> 22, 1, 8));
  const Geometry geometry{std::countr_zero<unsigned>(lanes), slabs,
                          static_cast<uint32_t>(blocks_of(s.width, lanes * W)),
                          static_cast<uint32_t>(blocks_of(s.rows, kThreads / lanes * slabs))};
  // Starting early lets the check of the offsets overlap this kernel in turn.
  const gpu::Grid grid{.blocks = dim3(s.batch * geometry.row_blocks * geometry.column_blocks),
                       .threads = kThreads,
                       .starts_early = true};
  gpu::launch(epilogue_rows<W, Dense, WithGlu, Usual>, grid, call, Epilogue(work, dprob_parts),
              ExpertRows(work.offsets, s.rows), geometry);
}

}  // namespace

void launch_along_features(const Work& work, float* dprob_parts, const Call& call) {
  const EpilogueOps& s = work.epilogue;
  if (s.quantized.scale_row_shift != 0) {
    launch_quantize_squares(s, call);
  } else if (!has_dense_runs(s, 8)) {
    launch_rows<8, false, true>(work, dprob_parts, call);
  } else if (s.glu != GluPass::none) {
    launch_rows<8, true, true>(work, dprob_parts, call);
  } else if (s.quantized && has_dense_runs(s, 16)) {
    // Longer runs halve the work that is done for each block's scale.
    launch_rows<16, true, false, Quantizing>(work, dprob_parts, call);
  } else {
    launch_rows<8, true, false, Expanding>(work, dprob_parts, call);
  }
}

}  // namespace verglas::matmul
