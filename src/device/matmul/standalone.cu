// Offers the planner this family's kernels that have no GEMM.
#include "device/matmul/kernels.h"
#include "device/moe/kernels.h"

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
    if (work.padding > 0) launch_tile_table(scratch.blocks, work, work.epilogue.source.columns, call);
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

Decision configure_amax(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<Amax>();
    launch_amax(matrix_of({in.x}), in.offsets, call.outputs<Amax>().amax, call);
  }};
}

}  // namespace

void add_standalone_kernels(std::vector<Kernel>& kernels) {
  add_epilogue_chains(kernels, configure_epilogue);
  kernels.push_back({.name = "amax", .chain = {Amax::kName}, .configure = configure_amax});
  kernels.insert(kernels.end(),
                 {moe::route_kernel(), moe::combine_kernel(), moe::route_backward_kernel(), moe::scale_rows_kernel(),
                  moe::factors_backward_kernel(), moe::normalize_prob_kernel(), moe::scale_experts_kernel()});
}

}  // namespace verglas::matmul
