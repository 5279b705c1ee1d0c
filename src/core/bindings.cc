#include "core/bindings.h"

#include <algorithm>

#include "core/extent.h"

namespace verglas::detail {
namespace {

void check_match(const Port& port, const TensorView& view) {
  const TensorSpec& spec = port.spec;
  require<InvalidDType>(view.dtype == spec.dtype, port.name, " has dtype ", view.dtype, ", but the plan was made for ",
                        spec.dtype);
  require(view.device == spec.device && same_layout(view, spec), port.name, " is ", view,
          ", but the plan was made for ", spec);
  if (spec.elements() == 0) return;
  require(view.data != nullptr, port.name, " has a null address");
  const int alignment = alignment_of(reinterpret_cast<intptr_t>(view.data));
  require(alignment >= std::min(spec.alignment, TensorSpec::kFullAlignment), port.name, " is aligned to ", alignment,
          " bytes, but the plan was made for ", spec.alignment);
}

}  // namespace

const TensorView& bound_view(std::span<const Port> ports, std::span<const Binding> bindings, size_t port) {
  const std::string_view name = ports[port].name;
  if (port < bindings.size() && bindings[port].name == name) return bindings[port].view;
  const auto found = std::ranges::find(bindings, name, &Binding::name);
  require(found != bindings.end(), "no tensor is bound to ", name);
  return found->view;
}

void check_bindings(const Plan& plan, std::span<const Binding> bindings, Workspace workspace) {
  const std::span<const Port> ports = plan.ports();
  for (size_t i = 0; i < ports.size(); ++i) check_match(ports[i], bound_view(ports, bindings, i));
  if (bindings.size() != ports.size()) {
    for (const Binding& binding : bindings) {
      require(std::ranges::count(ports, binding.name, &Port::name) == 1, "the graph has no tensor named ",
              binding.name);
      require(std::ranges::count(bindings, binding.name, &Binding::name) == 1, binding.name, " is bound twice");
    }
  }

  const int64_t needed = plan.workspace_bytes();
  const int64_t given = workspace.data != nullptr ? workspace.bytes : 0;
  require(given >= needed, "the workspace has ", given, " bytes, but the plan needs ", needed);
  const TensorView scratch(workspace.data, {.dtype = DType::uint8, .shape = {needed}, .strides = {1}});

  for (size_t i = 0; i < ports.size(); ++i) {
    const TensorView& view = bound_view(ports, bindings, i);
    require(needed == 0 || !may_overlap(view, scratch), "the workspace overlaps ", ports[i].name, " in memory");
    if (!ports[i].is_written) continue;
    for (size_t j = 0; j < ports.size(); ++j) {
      require(j == i || !may_overlap(view, bound_view(ports, bindings, j)), ports[i].name,
              " is written, so it must not overlap ", ports[j].name, " in memory");
    }
  }
}

}  // namespace verglas::detail
