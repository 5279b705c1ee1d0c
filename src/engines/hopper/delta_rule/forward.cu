// The forward pass: the records of a vector gate; the summaries and their fold, if sequences may be cut; the sweep.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/setup.cuh"
#include "engines/hopper/delta_rule/vector/feed.cuh"

namespace verglas::hopper::delta_rule {
namespace {

struct Scratch {
  Segments segments;
  Summaries summaries;
  ChunkRecord* records;

  Scratch(const Setup& setup, Carver& workspace, const TensorView& cu_seqlens)
      : segments(setup.schedule.carve(workspace, cu_seqlens, setup.has_vector_gate())),
        summaries(setup.carve_summaries(workspace)),
        records(workspace.take<ChunkRecord>(setup.has_vector_gate() ? setup.places() : 0)) {}
};

template <class T>
void run(const Setup& setup, const Call& call) {
  const gpu::DeviceGuard guard(call.device());
  const auto in = call.inputs<DeltaRule>();
  const auto out = call.outputs<DeltaRule>();
  Carver workspace(call.workspace());
  const Scratch scratch(setup, workspace, in.cu_seqlens);
  const KeyInputs keys = setup.bind(in, scratch.segments);
  const SweepArguments args{.values = ChunkMap(in.v),
                            .w = ChunkMap(in.w),
                            .results = ChunkMap(out.o),
                            .first_state = setup.state(in.initial_state),
                            .last_state = setup.state(out.final_state),
                            .summaries = scratch.summaries,
                            .chunk_states = nullptr,
                            .records = scratch.records};
  const auto sweep =
      setup.has_vector_gate() ? launch_forward_sweep<T, Gate::vector> : launch_forward_sweep<T, Gate::scalar>;

  setup.schedule.launch(scratch.segments, {out.o}, call);
  if (setup.has_vector_gate()) launch_records<T>(keys, scratch.records, setup.schedule.slots, call);
  if (setup.schedule.cuts > 0) {
    sweep(keys, args, setup.grid(true), setup.shape(true), call);
    launch_fold(scratch.segments, setup.schedule.cuts, false, args.summaries, args.first_state, call);
  }
  sweep(keys, args, setup.grid(false), setup.shape(false), call);
}

}  // namespace

Decision configure_forward(const Problem& problem) {
  const auto& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  const Operand o = problem.outputs<DeltaRule>().o;
  const delta::Sizes sizes = delta::sizes_of(in);
  const bool vector = delta::has_vector_gate(op.variant);
  if (in.state_pool || in.checkpoints) return refuse("it takes neither state_pool nor checkpoints");
  if (delta::is_decode(sizes) && !op.batch_invariant) return refuse("a decode call computes in float32");
  if (std::string reason = why_not(op, in); !reason.empty()) return Refusal{reason};
  if (std::string reason = why_unmapped({&o}); !reason.empty()) return Refusal{reason};
  if (vector && sizes.q_heads != sizes.k_heads)
    return refuse("q has more heads than k, which it takes with a scalar gate only");

  const Setup setup(op, sizes, static_cast<bool>(in.cu_seqlens), problem.device.processors, 1,
                    vector ? kHeadPanels : panels_for(sizes.key_size), panels_for(sizes.value_size));
  Carver workspace;
  [[maybe_unused]] const Scratch measured(setup, workspace, {});
  const auto typed = in.q.dtype == DType::bfloat16 ? run<gpu::bf16> : run<gpu::fp16>;
  return Launch{.run = std::bind_front(typed, setup), .workspace_bytes = workspace.bytes(), .detail = setup.detail()};
}

}  // namespace verglas::hopper::delta_rule
