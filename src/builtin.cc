// Ties the core to the ops, engines and devices that come with it.
#include "verglas/builtin.h"

#include <iostream>

#include "core/environment.h"
#include "core/planner.h"
#include "core/text.h"
#include "device/runtime.h"
#include "engines/blackwell/engine.h"
#include "engines/cpu/engine.h"
#include "engines/cuda/engine.h"
#include "engines/hopper/engine.h"
#include "engines/reference/engine.h"
#include "verglas/verglas.h"

namespace verglas {
namespace {

detail::Planned find_plans(detail::GraphData graph, const PlanOptions& options, int limit) {
  static const detail::Catalog builtin(builtin_engines());
  const auto given = options.engines ? std::make_optional<detail::Catalog>(*options.engines) : std::nullopt;
  const DeviceInfo device = options.device ? *options.device : query_device(graph.device());
  detail::Planned planned = detail::find_plans(std::move(graph), {.device = device,
                                                                  .catalog = given ? *given : builtin,
                                                                  .options = options,
                                                                  .limit = limit,
                                                                  .run_in_range = gpu::run_in_range,
                                                                  .raise_earlier_fault = gpu::raise_earlier_fault});
  if (is_switched_on("VERGLAS_LOG")) {
    for (const Plan& plan : planned.plans) std::cerr << concat("verglas: ", plan.explain(), '\n');
    if (planned.plans.empty()) std::cerr << concat("verglas: ", planned.failure, '\n');
  }
  return planned;
}

Plan preferred_of(detail::Planned planned) {
  require<NotSupported>(!planned.plans.empty(), planned.failure);
  return std::move(planned.plans.front());
}

}  // namespace

std::string_view version() { return VERGLAS_VERSION; }

std::span<const Op> builtin_ops() {
  static const std::vector<Op> ops{
      Op(CausalConv1d{}),
      Op(CausalConv1dBackward{}),
      Op(B2bCausalConv1d{}),
      Op(B2bCausalConv1dBackward{}),
      Op(RmsNorm{}),
      Op(RmsNormBackward{}),
      Op(DeltaRule{}),
      Op(DeltaRuleBackward{}),
      Op(DeltaRuleSummary{}),
      Op(DeltaRuleSummaryBackward{}),
      Op(DeltaMixer{}),
      Op(DeltaMixerBackward{}),
      Op(DeltaLayer{}),
      Op(DeltaLayerBackward{}),
      Op(GroupedMatmul{}),
      Op(Matmul{}),
      Op(GroupedMatmulWgrad{}),
      Op(Glu{}),
      Op(GluBackward{}),
      Op(Hadamard{}),
      Op(Quantize{}),
      Op(Dequantize{}),
      Op(Amax{}),
      Op(Route{}),
      Op(Combine{}),
      Op(RouteBackward{}),
      Op(Moe{}),
      Op(MoeDownBackward{}),
      Op(MoeUpBackward{}),
      Op(ScaleRows{}),
      Op(GroupedMatmulBackward{}),
      Op(MatmulFactorsBackward{}),
      Op(NormalizeProb{}),
      Op(Mamba2{}),
      Op(Mamba2Backward{}),
      Op(Mamba2Summary{}),
      Op(Mamba2SummaryBackward{}),
      Op(Mamba2Mixer{}),
      Op(Mamba2MixerBackward{}),
      Op(FusedMatmul{}),
      Op(FusedMatmulBackward{}),
      Op(HadamardBackward{}),
      Op(FlipSigns{}),
  };
  return ops;
}

const Op& builtin_op(std::string_view name) {
  const std::span<const Op> ops = builtin_ops();
  if (const auto found = std::ranges::find(ops, name, &Op::name); found != ops.end()) return *found;
  std::vector<std::string_view> names;
  for (const Op& op : ops) names.push_back(op.name());
  throw InvalidArgument(concat("there is no op ", name, "; the ops are ", join(names)));
}

std::span<const Engine> builtin_engines() {
  static const std::vector<Engine> engines = []() -> std::vector<Engine> {
    const Engine cuda = gpu::with_index_checks(cuda_engine::engine());
    return {blackwell::engine(cuda), gpu::with_index_checks(hopper::engine()), cuda, cpu::engines().front(),
            reference::engine()};
  }();
  return engines;
}

DeviceInfo query_device(Device device) {
  return device.type == DeviceType::cpu ? cpu::query_device() : gpu::query_device(device.index);
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found;
  found.reserve(gpu::census().count + 1);
  for (int index = 0; index < gpu::census().count; ++index) found.push_back(gpu::query_device(index));
  found.push_back(cpu::query_device());
  return found;
}

std::vector<EngineStatus> engine_status() {
  const std::vector<DeviceInfo> present = devices();
  std::vector<EngineStatus> statuses;
  for (const Engine& engine : builtin_engines()) {
    EngineStatus status{.name = engine.name, .devices = {}, .reason = {}};
    std::vector<std::string> reasons;
    for (const DeviceInfo& info : present) {
      if (info.device.type != engine.device_type) continue;
      const std::string reason = detail::why_unavailable(engine, info);
      reason.empty() ? status.devices.push_back(info.device) : reasons.push_back(reason);
    }
    if (status.devices.empty()) status.reason = reasons.empty() ? gpu::census().reason : join(reasons, "; ");
    statuses.push_back(std::move(status));
  }
  return statuses;
}

Plan Graph::plan(const PlanOptions& options) const& { return preferred_of(find_plans(*data_, options, 1)); }

Plan Graph::plan(const PlanOptions& options) && { return preferred_of(find_plans(std::move(*data_), options, 1)); }

std::vector<Plan> Graph::candidates(const PlanOptions& options, int limit) const {
  return find_plans(*data_, options, limit).plans;
}

std::string Graph::why_unsupported(const PlanOptions& options) const {
  const detail::Planned planned = find_plans(*data_, options, 1);
  return planned.plans.empty() ? planned.failure : std::string();
}

}  // namespace verglas
