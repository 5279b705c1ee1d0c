// Chooses the form of the matmul kernel, and expands beforehand any operand that no form takes as it is.
#include "device/cp_async.cuh"
#include "device/matmul/tile_check.h"
#include "device/moe/kernels.h"
#include "engines/hopper/engine.h"
#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/matmul/discard.h"
#include "engines/hopper/matmul/lane_weights.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/weight_map.cuh"
#include "verglas/ops/route.h"

namespace verglas::hopper::gemm {
namespace {

// Up to this many rows for each expert, on average, block-scaled weights go to the mixed-input kernel. Few experts then
// need a second tile of 64.
constexpr int64_t kFewRows = 56;

struct Choice {
  Variant variant;
  bool expands_x = false, expands_w = false;
  bool is_mixed = false;
  int cluster = 1;
  /// Whether `Combine` follows, and nothing else reads the result.
  bool is_combined = false;
};

int64_t rows_each(const Work& work) { return work.epilogue.rows / (work.gemm->is_wgrad ? 1 : work.experts()); }

// Only the operand in the place of the tokens can be gathered, so a weight gradient may have to exchange its two
// operands.
Work oriented(Work work) {
  Gemm& p = *work.gemm;
  if (!p.b_tokens) return work;
  std::swap(p.a, p.b);
  std::swap(p.a_tokens, p.b_tokens);
  std::swap(work.epilogue.rows, work.epilogue.width);
  return work;
}

bool has_scale_words(const Matrix& w) {
  return w.is_scaled() && !encoding_of(w.format).has_free_scales && w.columns % 64 == 0 &&
         w.scale_strides[w.swizzled ? 3 : 2] == 1 && w.scale_alignment >= 64 / w.encoding.block();
}

bool has_scale_vectors(const Matrix& w) {
  return has_scale_words(w) && !w.swizzled && w.scale_alignment >= 16 && w.columns % (16 * w.encoding.block()) == 0;
}

// Beside float16 activations the weights are rounded to float16. Those whose scales have a wider range than that lose
// nothing that a float16 result would show, unless a factor brings it back.
bool may_round_to_float16(const Work& work) {
  const Gemm& p = *work.gemm;
  if (encoding_of(p.b.format).has_norm || p.b.format == Format::int4) return true;
  return work.epilogue.dtype == DType::float16 && !p.alpha && !p.row_scale;
}

std::variant<Choice, Refusal> choose_for_fp8_blocks(const Work& work) {
  const Matrix &x = work.gemm->a, &w = work.gemm->b;
  if (x.format != w.format) return refuse("it takes fp8_block only for both operands, or for the weights of a float x");
  if (!is_mappable(x) || !is_mappable(w))
    return refuse("TMA needs rows of x and w that are contiguous and aligned to 16 bytes");
  if (x.encoding.block() != 128 || w.encoding.block() != 128) return refuse("it needs blocks that are 128 long");
  if (work.gemm->is_wgrad) {
    if (x.columns >= 1 << 27) return refuse("it needs fewer than 2^27 tokens");
    return Choice{fp8_wgrad()};
  }
  if (x.scale_row_shift != 0 || x.swizzled || x.encoding.scale != Number::float32)
    return refuse("it needs row-major float32 1 x 128 scales for x");
  if (w.scale_row_shift < 6) {
    if (w.swizzled) return refuse("it needs row-major scales for w, unless its blocks are 128 x 128");
    return Choice{fp8_low_blocks()};
  }
  if (work.epilogue.halves_width() && work.epilogue.options.layout == GluLayout::halves &&
      work.epilogue.width % 64 != 0) {
    return refuse("the values start at column ", work.epilogue.width, ", and with fp8_block it needs a multiple of 64");
  }
  return Choice{fp8_blocks()};
}

std::variant<Choice, Refusal> choose_variant(const Work& work) {
  const Gemm& p = *work.gemm;
  const Matrix &x = p.a, &w = p.b;
  for (const int64_t size : {x.rows, w.rows, x.columns, p.rows(), p.depth()}) {
    if (size == 0 || size >= 1 << 30) return refuse("the GEMM has a size of ", size, ", and TMA needs 1 to 2^30");
  }
  if (!has_dense_runs(work.epilogue, 8))
    return refuse("it needs results whose rows are contiguous, aligned to 16 bytes and a multiple of 8 long");
  if (p.a_tokens || p.b_tokens) {
    const Matrix m = p.b_tokens ? transposed(w) : p.is_wgrad ? transposed(x) : x;
    const int64_t size = m.is_scaled() && m.format != Format::fp8_block ? 2 : size_of(m.dtype);
    const int64_t stride = std::max(m.row_stride, m.columns * size);
    if (!gpu::are_whole_copies(m.columns * size, m.row_stride) || m.rows * stride >= kGatherReach)
      return refuse("it gathers rows that are a multiple of 16 bytes long, from under 64 GiB");
  }
  if (x.format == Format::fp8_block || (w.format == Format::fp8_block && (x.is_scaled() || p.is_wgrad)))
    return choose_for_fp8_blocks(work);
  if (x.is_scaled() && (x.format == Format::int4 || w.format == Format::int4))
    return refuse("int4 is not exact in bfloat16, so it takes that format only for the weights of a float x");
  // In registers, the weights are dequantised again for each tile of rows. With many rows it costs less to dequantise
  // them once, into the workspace. That is done only if x is dequantised too, so that a layer with 16-bit activations
  // keeps its small workspace.
  const Matrix tokens = x.is_scaled() ? dense_matrix(nullptr, DType::bfloat16, 1, x.rows, x.columns) : x;
  const bool in_registers =
      w.is_scaled() && !p.is_wgrad && why_unfit(tokens, w).empty() && (!x.is_scaled() || rows_each(work) < 2048);
  for (const Matrix* m : {&x, &w}) {
    if (m->is_scaled()) continue;
    if (m->dtype == DType::float32) return refuse("it has no float32 operands");
    if (m->dtype == DType::float16 && (x.is_scaled() || w.is_scaled()) && !(in_registers && may_round_to_float16(work)))
      return refuse("it pairs block-scaled operands only with bfloat16, but for aligned weights that float16 can hold");
    const bool rows_do = !p.is_wgrad && is_mappable(*m),
               columns_do = (p.is_wgrad || m == &w) && is_mappable(transposed(*m));
    if (!rows_do && !columns_do) return refuse("TMA needs operands whose rows are contiguous and aligned to 16 bytes");
  }
  if (p.is_wgrad) {
    if (!is_mappable(work.epilogue.copy)) return refuse("TMA needs a result whose strides are from 0 to 2^40 bytes");
    return Choice{wgrad_16_bit(), x.is_scaled(), w.is_scaled()};
  }
  if (in_registers && rows_each(work) <= kFewRows) return Choice{mixed_inputs(), x.is_scaled(), false, true};
  if (in_registers) return Choice{w.encoding.packing() == 0 ? eight_bit_weights() : four_bit_weights(), x.is_scaled()};
  return Choice{w.is_scaled() || is_mappable(w) ? forward_16_bit() : transposed_16_bit(), x.is_scaled(), w.is_scaled()};
}

// Room for a block-scaled operand in bfloat16, laid out as a float operand would be.
Matrix room_for(WorkspaceAllocator& allocator, const Matrix& m, bool along_tokens) {
  const int64_t rows = along_tokens ? m.columns : m.rows, columns = along_tokens ? m.rows : m.columns;
  Matrix room = dense_matrix(nullptr, DType::bfloat16, m.batch, rows, columns);
  room.data = allocator.allocate<std::byte>(m.batch * rows * room.row_stride);
  return along_tokens ? transposed(room) : room;
}

// The tensor's constant is left to the epilogue.
void expand(Matrix source, const Matrix& room, bool along_tokens, const Call& call) {
  source.norms = nullptr;
  const Work work{.epilogue = {.dtype = room.dtype,
                               .batch = room.batch,
                               .rows = room.rows,
                               .width = room.columns,
                               .source = source,
                               .copy = room}};
  along_tokens ? launch_along_tokens(work, nullptr, call) : launch_along_features(work, nullptr, call);
}

Arguments arguments_for(const Work& given, const Choice& choice, WorkspaceAllocator& allocator) {
  const Work work = oriented(given);
  const Gemm& p = *work.gemm;
  const Tiling block = choice.variant.tiling;
  const Matrix w = choice.expands_w ? room_for(allocator, p.b, p.is_wgrad) : p.b;
  const Matrix x = choice.expands_x ? room_for(allocator, p.a, p.is_wgrad) : p.a;
  // Weights that are expanded in registers take several k-tiles for each cache line.
  const bool takes_whole_lines = x.is_scaled() || !w.is_scaled();
  Arguments args{
      .w = w,
      .x = x,
      .tokens = {p.a_tokens, p.is_wgrad ? p.a.columns : p.a.rows},
      .swapped = static_cast<bool>(given.gemm->b_tokens),
      .cluster = choice.cluster,
      .schedule = Schedule(allocator, work, {choice.cluster * block.most, choice.cluster * block.unit}, kColumns),
      .linear = Linear(p, unpacking_gain(w, x.dtype)),
      .epilogue = Epilogue(work, take_dprob_parts(allocator, work)),
      .has_scale_words = has_scale_words(w),
      .has_scale_vectors = has_scale_vectors(w),
      .streams_weights = rows_each(work) <= choice.cluster * block.most && takes_whole_lines};
  if (x.format == Format::fp8_block && p.is_wgrad) {
    const int64_t blocks = blocks_of(p.depth(), KTileScales::kTileK);
    args.scales_by_block[0] = allocator.allocate<float>(blocks * scales_pitch(w.rows));
    args.scales_by_block[1] = allocator.allocate<float>(blocks * scales_pitch(x.rows));
  } else if (x.format == Format::fp8_block) {
    args.x_scales = allocator.allocate<KTileScales>(args.schedule.most_row_tiles() * args.cluster *
                                                    blocks_of(p.depth(), KTileScales::kTileK));
  }
  return args;
}

// The mixed-input kernel stores one result: that of the GEMM, or of its GLU. No GEMM combines its rows.
bool needs_second_pass(const Work& work, const Choice& choice) {
  const EpilogueOps& s = work.epilogue;
  if (choice.is_combined) return true;
  return choice.is_mixed &&
         (s.hadamard != 0 || s.quantized || s.glu == GluPass::backward || (s.glu == GluPass::forward && s.copy));
}

// The GEMM alone, which leaves its result in memory.
Work first_pass(const Work& work, WorkspaceAllocator& allocator) {
  const EpilogueOps& s = work.epilogue;
  Matrix result = s.copy ? s.copy : dense_matrix(nullptr, s.dtype, 1, s.rows, work.gemm->b.rows);
  if (!s.copy) result.data = allocator.allocate<std::byte>(result.rows * result.row_stride);
  return {.gemm = work.gemm,
          .epilogue = {.dtype = s.dtype, .rows = s.rows, .width = result.columns, .copy = result},
          .offsets = work.offsets};
}

void launch_gemm(const Work& work, Arguments& args, const Choice& choice, int processors, const Call& call) {
  const Gemm p = *oriented(work).gemm;
  launch_before_epilogue(work, call);
  args.schedule.prepare_with_claims(work, call);
  if (args.x_scales != nullptr) launch_token_scales(args, call);
  if (args.scales_by_block[0] != nullptr) launch_scales_by_block(args, work, call);
  if (choice.expands_w) expand(p.b, args.w, p.is_wgrad, call);
  if (choice.expands_x) expand(p.a, args.x, p.is_wgrad, call);
  choice.variant.launch(args, processors, call);
  launch_after_epilogue(work, args.epilogue.dprob_parts, call);
}

void launch_second_pass(Work work, const Matrix& result, float* dprob_parts, const Call& call) {
  work.epilogue.source = result;
  work.epilogue.copy = {};
  launch_before_epilogue(work, call);
  launch_along_features(work, dprob_parts, call);
  launch_after_epilogue(work, dprob_parts, call);
}

void combine_and_discard(const Matrix& rows, const Call& call) {
  moe::launch_combine(rows, call.inputs<Combine>(1).rows, call.outputs<Combine>(1).y, call);
  launch_discard(rows.data, rows.rows * rows.row_stride, call);
}

// Everything that takes workspace.
struct Passes {
  bool has_second;
  Work first;
  Arguments args;
  float* second_dprob_parts;

  Passes(const Work& work, const Choice& choice, WorkspaceAllocator& allocator)
      : has_second(needs_second_pass(work, choice)),
        first(has_second ? first_pass(work, allocator) : work),
        args(arguments_for(first, choice, allocator)),
        second_dprob_parts(has_second ? take_dprob_parts(allocator, work) : nullptr) {}
};

Decision configure(const Problem& problem) {
  const Chain chain(problem);
  const Work& planned = chain.planned();
  auto chosen = choose_variant(planned);
  if (const auto* refusal = std::get_if<Refusal>(&chosen)) return *refusal;
  Choice choice = std::get<Choice>(chosen);
  choice.is_combined = problem.nodes.back().op.name() == Combine::kName;
  if (planned.gemm->b_tokens) std::swap(choice.expands_x, choice.expands_w);
  // A cluster of two multicasts the weights. That pays once an expert's rows often do not fit one block.
  const int most = choice.variant.tiling.most, fitting = planned.gemm->is_wgrad ? most : most - most / 16;
  choice.cluster = !choice.is_mixed && rows_each(oriented(planned)) > fitting && problem.device.processors > 1 ? 2 : 1;

  const auto run = [chain, choice, processors = problem.device.processors](const Call& call) {
    const Work work = chain.bind(call);
    WorkspaceAllocator allocator(call.workspace());
    Passes passes(work, choice, allocator);
    launch_gemm(passes.first, passes.args, choice, processors, call);
    if (choice.is_combined) return combine_and_discard(passes.first.epilogue.copy, call);
    if (passes.has_second) launch_second_pass(work, passes.first.epilogue.copy, passes.second_dprob_parts, call);
  };
  WorkspaceAllocator measure;
  const Passes measured(planned, choice, measure);
  const int expanded = int{choice.expands_x} + int{choice.expands_w};
  return Launch{
      run, measure.bytes(),
      concat(choice.variant.name, "; tiles of up to ", choice.cluster * choice.variant.tiling.most, " x ", kColumns,
             expanded == 0   ? ""
             : expanded == 1 ? "; one operand is expanded first"
                             : "; both operands are expanded first",
             measured.has_second ? "; a second kernel runs the epilogue" : ""),
      is_checked_by_tile_table(planned) && !measured.has_second};
}

// The rows stay in the L2 cache until they are summed, and are then dropped instead of being written to memory. With
// fewer bytes, that is not worth a launch.
Decision configure_with_combine(const Problem& problem) {
  constexpr int64_t kLeastBytes = 12 << 20, kMostBytes = 40 << 20;
  const Operand rows = problem.outputs<GroupedMatmul>().y;
  const auto combine = problem.inputs<Combine>(1);
  if (!same_value(combine.x, rows)) return refuse("combine's x is not the whole result of grouped_matmul");
  const auto& op = problem.op<GroupedMatmul>();
  if (op.x_format != op.w_format) return refuse("dequantising bounds this GEMM, so it gains nothing from less traffic");
  const int64_t bytes = rows.elements() * size_of(rows.dtype);
  if (bytes < kLeastBytes || bytes > kMostBytes) return refuse("it keeps 12 to 40 MiB of rows in the L2 cache");
  return configure(problem);
}

}  // namespace
}  // namespace verglas::hopper::gemm

void verglas::hopper::add_matmul(std::vector<Kernel>& kernels) {
  matmul::add_gemm_chains(kernels, gemm::configure);
  kernels.push_back({"grouped_matmul+combine", {GroupedMatmul::kName, Combine::kName}, gemm::configure_with_combine});
  matmul::add_standalone_kernels(kernels);
}
