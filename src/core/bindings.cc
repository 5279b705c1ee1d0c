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

// A tensor with its range of addresses, which tells most pairs apart at once.
class Footprint {
 public:
  explicit Footprint(const TensorView& view) : view_(&view) {
    const Extent extent = extent_of(view);
    begin_ = reinterpret_cast<intptr_t>(view.data) + extent.begin;
    end_ = begin_ + extent.bytes();
  }

  bool may_overlap(const Footprint& other) const {
    return begin_ < other.end_ && other.begin_ < end_ && verglas::may_overlap(*view_, *other.view_);
  }

 private:
  const TensorView* view_;
  intptr_t begin_, end_;
};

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
  std::vector<Footprint> tensors;
  tensors.reserve(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const TensorView& view = bound_view(ports, bindings, i);
    check_match(ports[i], view);
    tensors.emplace_back(view);
  }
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
  const Footprint of_scratch(scratch);

  for (size_t i = 0; i < ports.size(); ++i) {
    require(!tensors[i].may_overlap(of_scratch), "the workspace overlaps ", ports[i].name, " in memory");
    if (!ports[i].is_written) continue;
    for (size_t j = 0; j < ports.size(); ++j) {
      require(j == i || !tensors[i].may_overlap(tensors[j]), ports[i].name, " is written, so it must not overlap ",
              ports[j].name, " in memory");
    }
  }
}

}  // namespace verglas::detail
