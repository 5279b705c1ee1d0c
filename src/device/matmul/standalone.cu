// Offers the planner this family's kernels that have no product.
#include "device/matmul/kernels.h"
#include "device/moe/kernels.h"

namespace verglas::matmul {
namespace {

struct Scratch {
  float* dprob_parts;
  TileTable blocks;

  Scratch(Carver& carver, const Work& work)
      : dprob_parts(take_dprob_parts(carver, work)),
        blocks(work.padding > 0 ? TileTable(carver, {work.padding, work.padding}, work.stages.width / work.padding)
                                : TileTable()) {}
};

Decision configure_stages(const Problem& problem) {
  const Chain chain(problem);
  const auto run = [chain](const Call& call) {
    const Work work = chain.bind(call);
    Carver carver(call.workspace());
    const Scratch scratch(carver, work);
    launch_before_stages(work, call);
    if (work.padding > 0) launch_tile_table(scratch.blocks, work, work.stages.source.columns, call);
    if (work.axis == Axis::tokens) {
      launch_along_tokens(work, scratch.blocks.tiles, call);
    } else {
      launch_along_features(work, scratch.dprob_parts, call);
    }
    launch_after_stages(work, scratch.dprob_parts, call);
  };
  Carver measure;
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
  add_stage_chains(kernels, configure_stages);
  kernels.push_back({.name = "amax", .chain = {Amax::kName}, .configure = configure_amax});
  kernels.insert(kernels.end(),
                 {moe::route_kernel(), moe::combine_kernel(), moe::route_backward_kernel(), moe::scale_rows_kernel()});
}

}  // namespace verglas::matmul
