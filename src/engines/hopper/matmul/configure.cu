// Chooses the form of the matmul kernel, and expands beforehand any operand that no form takes as it is.
#include "device/cp_async.cuh"
#include "device/matmul/tile_check.h"
#include "engines/hopper/engine.h"
#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/matmul/launch.h"

namespace verglas::hopper::gemm {
namespace {

struct Choice {
  Variant variant;
  bool expands_x = false, expands_w = false;
  int cluster = 1;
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

bool is_mappable(const Matrix& m) {
  const auto fits = [](int64_t stride) { return 0 <= stride && stride < int64_t{1} << 40; };
  return m.dense_rows && fits(m.row_stride) && fits(m.batch_stride);
}

bool expands_in_registers(const Matrix& w) {
  const int k_tile_bytes = 64 / w.encoding.block();
  return is_mappable(w) && w.columns % 64 == 0 && w.scale_strides[w.swizzled ? 3 : 2] == 1 &&
         w.scale_alignment >= k_tile_bytes;
}

std::variant<Choice, Refusal> choose_for_fp8_blocks(const Work& work) {
  const Matrix &x = work.gemm->a, &w = work.gemm->b;
  if (x.format != w.format || work.gemm->is_wgrad)
    return refuse("it takes fp8_block only for both x and w of a forward GEMM");
  if (!is_mappable(x) || !is_mappable(w))
    return refuse("TMA needs rows of x and w that are contiguous and aligned to 16 bytes");
  if (w.scale_row_shift == 0 || x.scale_row_shift != 0 || x.swizzled) {
    return refuse("it needs row-major 1 x 128 scales for x, and 128 x 128 scales for w");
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
  if (x.format == Format::fp8_block || w.format == Format::fp8_block) return choose_for_fp8_blocks(work);
  for (const Matrix* m : {&x, &w}) {
    if (m->is_scaled()) continue;
    if (m->dtype == DType::float32) return refuse("it has no float32 operands");
    if (m->dtype == DType::float16 && (x.is_scaled() || w.is_scaled()))
      return refuse("it pairs block-scaled operands only with bfloat16");
    const bool rows_do = !p.is_wgrad && is_mappable(*m),
               columns_do = (p.is_wgrad || m == &w) && is_mappable(transposed(*m));
    if (!rows_do && !columns_do) return refuse("TMA needs operands whose rows are contiguous and aligned to 16 bytes");
  }
  if (p.is_wgrad) {
    if (!is_mappable(work.epilogue.copy)) return refuse("TMA needs a result whose strides are from 0 to 2^40 bytes");
    return Choice{wgrad_16_bit(), x.is_scaled(), w.is_scaled()};
  }
  // In registers, the weights are dequantised again for each tile of rows. With many rows it costs less to dequantise
  // them once, into the workspace. That is done only if x is dequantised too, so that a layer with 16-bit activations
  // keeps its small workspace.
  const bool expands_both = x.is_scaled() && rows_each(work) >= 2048;
  if (w.is_scaled() && expands_in_registers(w) && !expands_both) {
    if (w.encoding.packing() == 0) return Choice{eight_bit_weights(), x.is_scaled()};
    const Variant decode = four_bit_decode();
    return Choice{rows_each(work) < decode.tiling.most ? decode : four_bit_weights(), x.is_scaled()};
  }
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
  Arguments args{
      .w = choice.expands_w ? room_for(allocator, p.b, p.is_wgrad) : p.b,
      .x = choice.expands_x ? room_for(allocator, p.a, p.is_wgrad) : p.a,
      .tokens = {p.a_tokens, p.is_wgrad ? p.a.columns : p.a.rows},
      .swapped = static_cast<bool>(given.gemm->b_tokens),
      .cluster = choice.cluster,
      .schedule = Schedule(allocator, work, {choice.cluster * block.most, choice.cluster * block.unit}, kColumns),
      .linear = Linear(p),
      .epilogue = Epilogue(work, take_dprob_parts(allocator, work))};
  if (p.a.format == Format::fp8_block) {
    args.x_scales = allocator.allocate<KTileScales>(args.schedule.most_row_tiles() * args.cluster *
                                                    blocks_of(p.depth(), KTileScales::kTileK));
  }
  return args;
}

Decision configure(const Problem& problem) {
  const Chain chain(problem);
  const Work& planned = chain.planned();
  auto chosen = choose_variant(planned);
  if (const auto* refusal = std::get_if<Refusal>(&chosen)) return *refusal;
  Choice choice = std::get<Choice>(chosen);
  if (planned.gemm->b_tokens) std::swap(choice.expands_x, choice.expands_w);
  // A cluster of two multicasts the weights. That pays once an expert's rows often do not fit one block.
  const int most = choice.variant.tiling.most, fitting = planned.gemm->is_wgrad ? most : most - most / 16;
  choice.cluster = rows_each(oriented(planned)) > fitting && problem.device.processors > 1 ? 2 : 1;

  const auto run = [chain, choice, clusters = problem.device.processors / choice.cluster](const Call& call) {
    const Work work = chain.bind(call);
    const Gemm p = *oriented(work).gemm;
    WorkspaceAllocator allocator(call.workspace());
    Arguments args = arguments_for(work, choice, allocator);
    launch_before_epilogue(work, call);
    args.schedule.prepare_with_claims(work, call);
    if (args.x_scales != nullptr) launch_token_scales(args, call);
    if (choice.expands_w) expand(p.b, args.w, p.is_wgrad, call);
    if (choice.expands_x) expand(p.a, args.x, p.is_wgrad, call);
    choice.variant.launch(
        args, static_cast<int>(std::min<int64_t>(clusters, args.schedule.most_tiles())) * choice.cluster, call);
    launch_after_epilogue(work, args.epilogue.dprob_parts, call);
  };
  WorkspaceAllocator measure;
  arguments_for(planned, choice, measure);
  const int expanded = int{choice.expands_x} + int{choice.expands_w};
  return Launch{
      run, measure.bytes(),
      concat(choice.variant.name, "; tiles of up to ", choice.cluster * choice.variant.tiling.most, " x ", kColumns,
             expanded == 0   ? ""
             : expanded == 1 ? "; one operand is expanded first"
                             : "; both operands are expanded first"),
      is_checked_by_tile_table(planned)};
}

}  // namespace
}  // namespace verglas::hopper::gemm

void verglas::hopper::add_matmul(std::vector<Kernel>& kernels) {
  matmul::add_gemm_chains(kernels, gemm::configure);
  matmul::add_standalone_kernels(kernels);
}
