// Offers the planner this family's kernels that have no GEMM.
#include "device/matmul/flip_signs.h"
#include "device/matmul/kernels.h"
#include "device/moe/kernels.h"
#include "verglas/ops/route.h"

namespace verglas::matmul {
namespace {

struct Scratch {
  float* dprob_parts;
  TileTable blocks;

  Scratch(WorkspaceAllocator& allocator, const Work& work)
      : dprob_parts(take_dprob_parts(allocator, work)),
        blocks(work.padding > 0 ? TileTable(allocator, {work.padding, work.padding}, work.epilogue.width / work.padding)
                                : TileTable()) {}
};

Decision configure_epilogue(const Problem& problem) {
  const Chain chain(problem);
  const auto run = [chain](const Call& call) {
    const Work work = chain.bind(call);
    WorkspaceAllocator allocator(call.workspace());
    const Scratch scratch(allocator, work);
    launch_before_epilogue(work, call);
    if (work.padding > 0) launch_tile_table(scratch.blocks, work, work.source_tokens(), call);
    if (work.axis == Axis::tokens) {
      launch_along_tokens(work, scratch.blocks.tiles, call);
    } else {
      launch_along_features(work, scratch.dprob_parts, call);
    }
    launch_after_epilogue(work, scratch.dprob_parts, call);
  };
  WorkspaceAllocator measure;
  const Scratch measured(measure, chain.planned());
  return Launch{run, measure.bytes(), chain.planned().found_norm ? "a first pass finds the norm" : ""};
}

// `Combine` with one row for each token is a gather, which the quantiser along tokens can do in its loads.
Decision configure_gathered_quantize(const Problem& problem) {
  const auto in = problem.inputs<Quantize>(1);
  const Operand gathered = problem.outputs<Combine>().y;
  if (problem.inputs<Combine>().rows.shape[1] != 1) return refuse("combine sums several rows, and it only gathers");
  if (!same_value(in.x, gathered) || in.norm.buffer == gathered.buffer)
    return refuse("quantize's x is not the whole result of combine, or not all that it reads of it");
  if (problem.op<Quantize>(1).axis != Axis::tokens) return refuse("it gathers only for blocks along tokens");
  if (problem.outputs<Quantize>(1).norm)
    return refuse("quantize has no norm, and finding it takes a pass over all of x");
  // Only the indices of a chain's first op are checked.
  const Node& quantize = problem.nodes[1];
  const auto offsets = std::ranges::find(quantize.inputs, "offsets", &Operand::name) - quantize.inputs.begin();
  if (in.offsets && !quantize.is_computed[offsets]) return refuse("it cannot check offsets that the caller supplies");
  return configure_epilogue(problem);
}

Decision configure_amax(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<Amax>();
    launch_amax(matrix_of({in.x}), in.offsets, call.outputs<Amax>().amax, call);
  }};
}

}  // namespace

void add_standalone_kernels(std::vector<Kernel>& kernels) {
  add_epilogue_chains(kernels, configure_epilogue);
  kernels.push_back({.name = "combine+quantize",
                     .chain = {Combine::kName, Quantize::kName},
                     .configure = configure_gathered_quantize});
  kernels.push_back({.name = "amax", .chain = {Amax::kName}, .configure = configure_amax});
  kernels.insert(kernels.end(),
                 {moe::route_kernel(), moe::combine_kernel(), moe::route_backward_kernel(), moe::scale_rows_kernel(),
                  moe::factors_backward_kernel(), moe::normalize_prob_kernel(), flip_signs_kernel()});
}

}  // namespace verglas::matmul
