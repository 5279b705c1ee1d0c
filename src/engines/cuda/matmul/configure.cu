// Chooses how the `cuda` engine's matmul loads and multiplies its operands.
#include "device/matmul/tile_check.h"
#include "engines/cuda/engine.h"
#include "engines/cuda/matmul/kernel.cuh"

namespace verglas::cuda_engine::gemm {
namespace {

// The height of a band of tiles (threadblock swizzling). A large GPU runs about 256 tiles at once, and as a 16 x 16
// square they read the fewest rows of the operands.
constexpr int kBand = 16;

// An element times a narrow scale has at most six significant bits, so it is exact in bfloat16, and TF32 holds every
// 16-bit float. Only values with float scales are rounded: those of `int4` to the other operand's 16-bit dtype if it
// has one, and the rest to eleven bits.
Method method_for(const Work& work) {
  const Gemm& p = *work.gemm;
  const auto needs = [](const Matrix& m, const Matrix& other) {
    if (!m.is_scaled()) return m.dtype;
    if (m.format == Format::int4 && !other.is_scaled()) return other.dtype;
    return encoding_of(m.format).has_free_scales ? DType::float32 : DType::bfloat16;
  };
  const DType dtype = needs(p.a, p.b) == needs(p.b, p.a) ? needs(p.a, p.b) : DType::float32;
  // Copies count rows, and bytes of k, in 32 bits.
  const bool is_small = std::max({p.rows(), p.depth(), p.a.rows, p.a.columns, p.b.rows, p.b.columns}) < 1 << 30;
  // Copies start at multiples of 16 bytes, which the first row of an expert need not be.
  const auto loading = [&](const Matrix& m, bool may_transpose) {
    const auto is_copied = [&](const Matrix& x) {
      return is_small && x.dtype == dtype && x.dense_rows &&
             gpu::are_whole_copies(x.columns * x.column_stride, x.row_stride);
    };
    if (is_copied(m) && !p.is_wgrad) return Loading::rows;
    return is_copied(transposed(m)) && dtype != DType::float32 && may_transpose ? Loading::transposed
                                                                                : Loading::converted;
  };
  const Loading b = loading(p.b, !work.epilogue.halves_width() || work.epilogue.width % 8 == 0);
  const auto source = [&](const Matrix& m, Loading how, const TensorView& tokens) {
    return Source{m, how, {tokens, !tokens ? INT32_MAX : p.is_wgrad ? m.columns : m.rows}, p.is_wgrad && tokens};
  };
  return {
      dtype, p.a.dtype == DType::float32 || p.b.dtype == DType::float32,
      source(p.a, loading(p.a, p.is_wgrad && b == Loading::transposed && has_dense_runs(work.epilogue, 8)), p.a_tokens),
      source(p.b, b, p.b_tokens)};
}

bool is_usual(const Method& method, const Work& work) {
  return method.dtype != DType::float32 && method.a.loading != Loading::converted &&
         method.b.loading != Loading::converted && has_dense_runs(work.epilogue, 8);
}

Arguments arguments_for(const Work& work, WorkspaceAllocator& allocator) {
  const Gemm& p = *work.gemm;
  return {method_for(work), Schedule(allocator, work, {kTile, kTile, kBand}, kTile), Linear(p),
          Epilogue(work, take_dprob_parts(allocator, work))};
}

Decision configure(const Problem& problem) {
  const Chain chain(problem);
  if (std::string reason = why_too_narrow(chain.planned().epilogue, kTile); !reason.empty()) return Refusal{reason};
  if (problem.device.shared_memory_per_block < int64_t{sizeof(Shared)}) {
    return refuse("it needs ", sizeof(Shared), " bytes of shared memory, and the GPU has ",
                  problem.device.shared_memory_per_block);
  }
  const auto run = [chain](const Call& call) {
    const Work work = chain.bind(call);
    WorkspaceAllocator allocator(call.workspace());
    const Arguments args = arguments_for(work, allocator);
    launch_before_epilogue(work, call);
    args.schedule.prepare(work, call);
    launch_tiles(args, is_usual(args.method, work), call);
    launch_after_epilogue(work, args.epilogue.dprob_parts, call);
  };
  WorkspaceAllocator measure;
  const Method method = arguments_for(chain.planned(), measure).method;
  const std::string_view type = method.dtype != DType::float32 ? name_of(method.dtype)
                                : method.full_precision        ? "3 x TF32"
                                                               : "TF32";
  return Launch{run, measure.bytes(), concat("128 x 128 tiles in ", type), is_checked_by_tile_table(chain.planned())};
}

}  // namespace
}  // namespace verglas::cuda_engine::gemm

void verglas::cuda_engine::add_matmul(std::vector<Kernel>& kernels) {
  matmul::add_gemm_chains(kernels, gemm::configure);
  matmul::add_standalone_kernels(kernels);
}
