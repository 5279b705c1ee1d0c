// Decides whether the Mamba-2 kernels take a problem, and builds their arguments.
#include "device/aligned_rows.h"
#include "engines/hopper/engine.h"
#include "engines/hopper/mamba2/launch.cuh"
#include "host/workspace_allocator.h"

namespace verglas::hopper {
namespace mamba2 {
namespace {

bool is_among(std::string_view name, std::string_view names) {
  return std::ranges::count(verglas::detail::split_names(names), name) > 0;
}

std::string why_not(const Operand& x) {
  if (!x) return {};
  if (is_among(x.name, "x, B, C, z, d_y, y, d_x, d_B, d_C, d_z")) return ChunkMap::why_not(x);
  const bool is_states = is_among(
      x.name, "initial_state, final_state, state_pool, checkpoints, d_final_state, d_initial_state, state, d_state");
  if (is_states && !gpu::has_aligned_rows(x, 2))
    return concat(x.name, " has strides ", x.strides, ", and it needs rows of aligned pairs");
  return {};
}

std::optional<Refusal> find_refusal(const Problem& problem) {
  if (const auto refusal = refuse_large(problem)) return refusal;
  const auto in = forward_inputs(problem);
  const mamba::Sizes s = mamba::sizes_of(in);
  if (in.x.dtype == DType::float32) return refuse("it has no float32 operands");
  if (is_decode(problem)) return refuse("a decode call computes in float32");
  if (s.tokens == 0 || s.sequences == 0) return refuse("there are no tokens");
  if (s.head_size % 8 != 0 || s.state_size % 8 != 0)
    return refuse("P is ", s.head_size, " and N is ", s.state_size, ", and it needs multiples of 8");
  for (const auto* operands : {&problem.nodes[0].inputs, &problem.nodes[0].outputs}) {
    for (const Operand& x : *operands) {
      if (const std::string reason = why_not(x); !reason.empty()) return refuse(reason);
    }
  }
  return {};
}

struct Scratch {
  RawScores* raw_scores;
  float4* subsplits;
  float* subsplit_log2_decays;

  Scratch(WorkspaceAllocator& workspace, const Extents& sizes, const Splits& splits)
      : raw_scores(workspace.allocate<RawScores>(int64_t{sizes.spans} * 2 * sizes.groups)),
        subsplits(workspace.allocate<float4>(int64_t{splits.states()} * sizes.heads * sizes.row_tiles *
                                             scan_tiles(sizes) * kTile * kTile / 4)),
        subsplit_log2_decays(workspace.allocate<float>(int64_t{splits.states()} * sizes.heads)) {}
};

void run_scan(const Call& call, const Prepared& prepared, const Scan& scan, const Splits& splits, std::byte* memory) {
  using States = gpu::Tensor<4>;
  const gpu::DeviceGuard guard(call.device());
  WorkspaceAllocator workspace(memory);
  const Scratch scratch(workspace, prepared.sizes, splits);
  const ScanParams params{.values = ChunkMap(scan.values),
                          .keys = ChunkMap(scan.keys),
                          .queries = ChunkMap(scan.queries),
                          .result = ChunkMap(scan.result),
                          .gate = ChunkMap(scan.gate),
                          .prepared = prepared,
                          .raw_scores = scratch.raw_scores,
                          .splits = splits,
                          .slots = scan.slots,
                          .skip = gpu::Tensor<2>(scan.skip),
                          .states = {States(scan.initial), States(scan.final), States(scan.checkpoints)},
                          .subsplits = scratch.subsplits,
                          .subsplit_log2_decays = scratch.subsplit_log2_decays,
                          .saved = scan.saved.as<gpu::bf16>(),
                          .has_gate = static_cast<bool>(scan.gate),
                          .activates_gate = scan.activates_gate,
                          .reverse = scan.reverse};
  const bool is_bf16 = scan.values.dtype == DType::bfloat16;
  (is_bf16 ? launch_first_pass<gpu::bf16> : launch_first_pass<gpu::fp16>)(call, params);
  if (scan.result) (is_bf16 ? launch_raw_scores<gpu::bf16> : launch_raw_scores<gpu::fp16>)(call, params);
  (is_bf16 ? launch_scan<gpu::bf16> : launch_scan<gpu::fp16>)(call, params, static_cast<bool>(scan.result));
}

void differentiate(const Call& call, const Prepared& prepared, const std::array<SideOperands, 2>& sides,
                   const AllStepTerms& terms, int processors) {
  const gpu::DeviceGuard guard(call.device());
  const auto mapped = [](const SideOperands& x) -> GradientParams::Operands {
    return {ChunkMap(x.rows),  ChunkMap(x.columns), ChunkMap(x.own),
            ChunkMap(x.other), ChunkMap(x.result),  x.states.as<gpu::bf16>()};
  };
  const auto launch =
      sides[0].rows.dtype == DType::bfloat16 ? launch_gradients<gpu::bf16> : launch_gradients<gpu::fp16>;
  launch(call, {{mapped(sides[0]), mapped(sides[1])}, prepared, terms}, processors);
}

Decision configure(const Problem& problem) {
  if (const auto refusal = find_refusal(problem)) return *refusal;
  const mamba::Sizes s = mamba::sizes_of(forward_inputs(problem));
  const Extents sizes(s);
  const int processors = problem.device.processors;
  // Of a mixed batch's sequences, most are likely to have no spans.
  Extents likely = sizes;
  if (is_mixed_batch(problem)) likely.spans = sizes.full_spans();
  const Splits splits = choose_splits(likely, s.packed, !options_of(problem).batch_invariant, processors);
  WorkspaceAllocator scratch;
  const Scratch measured(scratch, sizes, splits);
  return configure_passes(
      problem, {.scan = [splits](const Call& call, const Prepared& prepared, const Scan& scan,
                                 std::byte* memory) { run_scan(call, prepared, scan, splits, memory); },
                .scan_bytes = scratch.bytes(),
                .differentiate = [processors](const auto&... arguments) { differentiate(arguments..., processors); },
                .column_parts = sizes.column_tiles / gradient_tiles(sizes),
                .detail = concat(splits.count, " splits of ", splits.length * kSpan, " tokens",
                                 splits.subsplits_each > 0 ? ", after a first pass" : "")});
}

}  // namespace
}  // namespace mamba2

void add_mamba2(std::vector<Kernel>& kernels) { gpu::mamba2::add_kernels(kernels, mamba2::configure); }

}  // namespace verglas::hopper
