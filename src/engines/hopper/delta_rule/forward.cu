// The forward pass: one scan, which gives O and the states that the caller asked for. Start reading at scan/kernel.cuh.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/scans.cuh"
#include "host/workspace_tensor.h"
#include "ops/serving.h"

namespace verglas::hopper::delta_rule {
namespace {

struct Scratch {
  Segments segments;
  Summaries summaries;
  void* prepared_chunks;
  TensorView copies;

  Scratch(const Setup& setup, WorkspaceAllocator& workspace, const TensorView& cu_seqlens, bool in_place)
      : segments(setup.schedule.allocate(workspace, cu_seqlens, setup.producer != ProducerKind::preparing)),
        summaries(setup.allocate_summaries(workspace)),
        prepared_chunks(setup.allocate_prepared_chunks(workspace)) {
    if (!in_place || setup.schedule.split_points == 0) return;
    const delta::Sizes& s = setup.sizes;
    copies =
        allocate_tensor(workspace, DType::float32, {setup.schedule.split_points, s.v_heads, s.key_size, s.value_size});
  }
};

Ends ends_of(const Setup& setup, const DeltaRule::Inputs<TensorView>& in, const TensorView& final_state,
             const Scratch& scratch) {
  // An interval beyond the last token is never reached.
  const int64_t interval = std::min(setup.op.checkpoint_every_n_tokens.value_or(0), setup.sizes.tokens + kChunk);
  return {.first = setup.state(in.state_pool ? in.state_pool : in.initial_state),
          .last = setup.state(in.state_pool ? in.state_pool : final_state),
          .slots = gpu::Slots(serving_of(setup.op, in)),
          .copies = StateTensor(scratch.copies),
          .checkpoints = setup.state(in.checkpoints),
          .checkpoint_chunks = static_cast<int>(interval / kChunk),
          .checkpoint_count = in.checkpoints ? in.checkpoints.shape[0] : 0};
}

void run(const Setup& setup, const Call& call) {
  const gpu::DeviceGuard guard(call.device());
  const auto in = call.inputs<DeltaRule>();
  const auto out = call.outputs<DeltaRule>();
  WorkspaceAllocator workspace(call.workspace());
  const Scratch scratch(setup, workspace, in.cu_seqlens, static_cast<bool>(in.state_pool));
  const KeyInputs keys = setup.bind(in, scratch.segments);
  const ScanArguments args{.values = ChunkMap(in.v),
                           .w = ChunkMap(in.w),
                           .results = ChunkMap(out.o),
                           .ends = ends_of(setup, in, out.final_state, scratch),
                           .summaries = scratch.summaries,
                           .chunk_states = nullptr,
                           .chunk_scales = nullptr,
                           .prepared_chunks = scratch.prepared_chunks};
  setup.schedule.launch(scratch.segments, PerTokenOutputs(in.cu_seqlens, {out.o}), call);
  run_scans(setup, in.q.dtype, keys, args, nullptr, call);
}

}  // namespace

Decision configure_forward(const Problem& problem) {
  const auto& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  const Operand o = problem.outputs<DeltaRule>().o;
  const delta::Sizes sizes = delta::sizes_of(in);
  const bool vector = delta::has_vector_gate(op.variant);
  if (in.num_accepted_tokens) return refuse("it has no state after each speculative token");
  if (in.state_pool && sizes.q_heads > sizes.v_heads)
    return refuse("several heads of q would update one slot of state_pool");
  if (delta::is_decode(sizes) && !op.batch_invariant) return refuse("a decode call computes in float32");
  if (std::string reason = why_not(op, in); !reason.empty()) return Refusal{reason};
  if (std::string reason = why_unmapped({&o}); !reason.empty()) return Refusal{reason};
  if (vector && sizes.q_heads != sizes.k_heads)
    return refuse("q has more heads than k, which it takes with a scalar gate only");

  const Setup setup(op, sizes, static_cast<bool>(in.cu_seqlens), problem.device.processors, 1);
  WorkspaceAllocator workspace;
  [[maybe_unused]] const Scratch measured(setup, workspace, {}, static_cast<bool>(in.state_pool));
  return Launch{.run = std::bind_front(run, setup), .workspace_bytes = workspace.bytes(), .detail = setup.detail()};
}

}  // namespace verglas::hopper::delta_rule
