#include "verglas/plan.h"

#include <list>

#include "core/bindings.h"
#include "core/environment.h"
#include "core/extent.h"
#include "core/program.h"
#include "core/text.h"

namespace verglas {
namespace {

using detail::Program;
using detail::RunnableStep;

// The memory of one run.
class Memory {
 public:
  Memory(const Program& program, std::span<const Binding> bindings, Workspace workspace)
      : program_(program), bindings_(bindings), workspace_(static_cast<std::byte*>(workspace.data)) {
    if (program.workspace_bytes > 0) workspace_ += -reinterpret_cast<intptr_t>(workspace_) & (Program::kAlignment - 1);
  }

  std::byte* workspace(int64_t offset) const { return workspace_ + offset; }

  TensorView locate(const Operand& operand) const {
    if (!operand || !operand.stored) return {};
    const detail::Placement& place = program_.placements[operand.buffer];
    std::byte* base = place.port >= 0 ? detail::bound_view(program_.ports, bindings_, place.port).as<std::byte>()
                                      : workspace(place.workspace_offset);
    return {base + operand.offset, operand};
  }

  // Absent unless the caller supplied the contents.
  TensorView supplied(const Operand& operand) const {
    const int port = operand ? program_.placements[operand.buffer].port : -1;
    return port >= 0 && !program_.ports[port].is_output ? locate(operand) : TensorView(nullptr, operand);
  }

 private:
  const Program& program_;
  std::span<const Binding> bindings_;
  std::byte* workspace_;
};

void check_indices(const Program& program, const RunnableStep& runnable, const Memory& memory, Stream stream) {
  std::list<std::vector<std::byte>> copies;
  const auto read = [&](const TensorView& view) -> TensorView {
    if (view.data == nullptr) return {};
    if (view.device.type == DeviceType::cpu) return view;
    if (runnable.read_back == nullptr) return {};
    const Extent extent = extent_of(view);
    std::byte* copy = copies.emplace_back(extent.bytes()).data();
    runnable.read_back(copy, view.as<std::byte>() + extent.begin, extent.bytes(), view.device, stream);
    return {copy - extent.begin, view};
  };
  for (const Node& node : program.nodes_of(runnable)) {
    node.op.check_indices([&](int input) { return memory.supplied(node.inputs[input]); }, std::cref(read));
  }
}

}  // namespace

Device Plan::device() const { return program_->device.device; }

std::span<const Port> Plan::ports() const { return program_->ports; }

std::span<const Step> Plan::steps() const { return program_->steps; }

int64_t Plan::workspace_bytes() const { return program_->workspace_bytes; }

std::string Plan::explain() const {
  std::ostringstream text;
  text << "plan for " << device() << " (" << program_->device.name << "), workspace " << workspace_bytes() << " bytes";
  int number = 0;
  for (const Step& step : steps()) {
    text << "\n" << ++number << ". " << join(step.ops, " -> ") << ": " << step.engine << "/" << step.kernel;
    if (!step.detail.empty()) text << " (" << step.detail << ")";
    for (const std::string& reason : step.declined) text << "\n   declined by " << reason;
  }
  return text.str();
}

std::string Plan::choice() const {
  std::vector<std::string> kernels;
  for (const Step& step : steps()) kernels.push_back(concat(step.engine, "/", step.kernel));
  return join(kernels);
}

void Plan::run(std::span<const Binding> bindings, Workspace workspace, Stream stream) const {
  if (program_->raise_earlier_fault != nullptr) program_->raise_earlier_fault(device());
  detail::check_bindings(*this, bindings, workspace);
  const Memory memory(*program_, bindings, workspace);
  if (device().type == DeviceType::cpu || is_switched_on("VERGLAS_VALIDATE")) {
    for (const RunnableStep& runnable : program_->runnable_steps) check_indices(*program_, runnable, memory, stream);
  }
  const Call::Locate locate = [&memory](const Operand& operand) { return memory.locate(operand); };
  for (const RunnableStep& runnable : program_->runnable_steps) {
    const Call call(program_->nodes_of(runnable), locate, device(), memory.workspace(runnable.workspace_offset),
                    stream);
    program_->run_in_range(runnable.launch, call, runnable.range_name);
  }
}

}  // namespace verglas
