// The summaries of segments, for context parallelism. They are the last states of the usual scans: N from zero, M from
// the identity with values of zero, and the gradient's from zero in reverse.
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/reverse_scan.cuh"
#include "engines/hopper/delta_rule/updates.cuh"
#include "host/workspace_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

class Summary {
 public:
  Summary(const Setup& setup, const Call& call, WorkspaceAllocator& workspace)
      : setup_(setup),
        call_(call),
        in_(delta::shared_inputs(call.inputs<DeltaRuleSummary>())),
        updates_(setup.op, workspace),
        scans_(setup, workspace, updates_.replace_offsets(in_.cu_seqlens), false) {
    updates_.replace_q_and_g(in_, Updates::Filler::any);
  }

  static std::string detail() { return {}; }

  void run() const {
    const auto out = call_.outputs<DeltaRuleSummary>();
    const KeyInputs keys = setup_.bind(in_, scans_.segments());
    updates_.scatter(call_);
    setup_.schedule.launch(scans_.segments(), {}, call_);
    scans_.prepare(keys, false, call_);
    ScanArguments args{.values = ChunkMap(in_.v), .w = ChunkMap(in_.w), .results = {}, .writes_results = false};
    args.ends.last = setup_.state(out.state);
    scans_.run(keys, args, false, call_);
    args.first_value = DeltaRule::kMaxValueSize;
    args.ends = {.last = setup_.state(out.transition), .starts_from_identity = true};
    scans_.run(keys, args, false, call_);
  }

 private:
  const Setup& setup_;
  const Call& call_;
  DeltaRule::Inputs<TensorView> in_;
  Updates updates_;
  Scans scans_;
};

class SummaryBackward {
 public:
  SummaryBackward(const Setup& setup, const Call& call, WorkspaceAllocator& workspace)
      : setup_(setup),
        call_(call),
        in_(delta::shared_inputs(call.inputs<DeltaRuleSummaryBackward>())),
        updates_(setup.op, workspace),
        scans_(setup, workspace, updates_.replace_offsets(in_.cu_seqlens), false),
        reverse_{call.inputs<DeltaRuleSummaryBackward>().d_o, {}, call.outputs<DeltaRuleSummaryBackward>().d_state} {
    updates_.replace_q_and_g(in_, Updates::Filler::zero);
    updates_.replace_input(reverse_.d_o, Updates::Row::last, Updates::Filler::zero);
    if (setup.dtype != DType::float16) return;
    reverse_.d_z = allocate_tensor(workspace, setup.dtype, reverse_.d_o.shape);
    reverse_.saved = SavedChunks(workspace, workspace, setup.sizes, setup.schedule, setup.dtype, true, false);
  }

  static std::string detail() { return {}; }

  void run() const {
    const KeyInputs keys = setup_.bind(in_, scans_.segments());
    updates_.scatter(call_);
    setup_.schedule.launch(scans_.segments(), {}, call_);
    scans_.prepare(keys, true, call_);
    reverse_.run(setup_, scans_, keys, in_, call_);
  }

 private:
  const Setup& setup_;
  const Call& call_;
  DeltaRule::Inputs<TensorView> in_;
  Updates updates_;
  Scans scans_;
  ReverseScan reverse_;
};

std::string why_no_summary(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in) {
  const delta::Sizes sizes = delta::sizes_of(in);
  if (sizes.q_heads != sizes.k_heads) return "q has more heads than k";
  if (sizes.value_size % 8 != 0) return concat("V is ", sizes.value_size, ", and it takes multiples of 8");
  return why_not(op, in);
}

}  // namespace

Decision configure_summary(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleSummary>();
  const auto in = delta::shared_inputs(problem.inputs<DeltaRuleSummary>());
  if (std::string reason = why_no_summary(op, in); !reason.empty()) return Refusal{reason};
  // Both scans have one schedule, so that they share the prepared chunks.
  delta::Sizes sizes = as_updates(op, delta::sizes_of(in));
  sizes.value_size = std::max(sizes.value_size, sizes.key_size);
  return launch_of<Summary>(problem, Setup(op, sizes, in.q.dtype, in.cu_seqlens, problem.device.processors));
}

Decision configure_summary_backward(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleSummaryBackward>();
  const auto in = problem.inputs<DeltaRuleSummaryBackward>();
  for (const std::string& reason : {why_no_summary(op, delta::shared_inputs(in)), why_unmapped({&in.d_o})}) {
    if (!reason.empty()) return Refusal{reason};
  }
  return launch_of<SummaryBackward>(problem, Setup(op, in, problem.device.processors));
}

}  // namespace verglas::hopper::delta_rule
