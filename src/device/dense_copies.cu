#include "core/text.h"
#include "device/copy_rules.h"
#include "device/dense_copies.h"
#include "device/strided_copy.h"
#include "host/workspace_allocator.h"

namespace verglas::gpu {
namespace {

using Configure = std::function<Decision(const Problem&)>;

// Input number `input` of node number `node`.
struct Copy {
  size_t node, input;
  CopyRule rule;
};

// A kernel on copies sees them as operands of this buffer, which no graph has. Their offsets are in the workspace.
constexpr int kCopiesBuffer = -2;

bool is_made_within(const Operand& x, std::span<const Node> nodes) {
  return std::ranges::any_of(
      nodes, [&](const Node& node) { return std::ranges::count(node.outputs, x.buffer, &Operand::buffer) > 0; });
}

std::vector<Copy> possible_copies(std::span<const Node> nodes) {
  std::vector<Copy> copies;
  for (size_t n = 0; n < nodes.size(); ++n) {
    for (size_t i = 0; i < nodes[n].inputs.size(); ++i) {
      const std::optional<CopyRule> rule = copy_rule(nodes[n], nodes[n].inputs[i]);
      if (rule && !is_made_within(nodes[n].inputs[i], nodes)) copies.push_back({n, i, *rule});
    }
  }
  return copies;
}

std::vector<Copy> those_that_pay(std::vector<Copy> copies) {
  std::erase_if(copies, [](const Copy& copy) { return !copy.rule.pays; });
  return copies;
}

// Makes the copies at the start of the workspace, and runs a kernel that was configured for them.
struct RunOnCopies {
  std::vector<Node> nodes;
  std::vector<std::pair<Operand, Operand>> sources_and_copies{};
  int64_t copied_bytes = 0;
  std::function<void(const Call&)> run{};

  void operator()(const Call& call) const {
    const Call::Locate locate = [&call](const Operand& x) {
      return x.buffer == kCopiesBuffer ? TensorView(call.workspace() + x.offset, x) : call.view(x);
    };
    for (const auto& [source, copy] : sources_and_copies) strided_copy(call, locate(source), locate(copy));
    run(Call(nodes, locate, call.device(), call.workspace() + copied_bytes, call.stream()));
  }
};

Decision configure_on(const std::vector<Copy>& copies, const Problem& problem, const Configure& configure) {
  if (copies.empty()) return configure(problem);
  RunOnCopies on_copies{.nodes = {problem.nodes.begin(), problem.nodes.end()}};
  WorkspaceAllocator workspace;
  std::vector<std::string_view> names;
  for (const Copy& copy : copies) {
    Operand& input = on_copies.nodes[copy.node].inputs[copy.input];
    const Operand source = std::exchange(input, {copy.rule.dense, input.name, kCopiesBuffer, workspace.bytes()});
    workspace.allocate<std::byte>(input.elements() * size_of(input.dtype));
    on_copies.sources_and_copies.emplace_back(source, input);
    names.push_back(input.name);
  }
  Decision decision = configure({problem.device, on_copies.nodes, problem.is_chosen});
  if (auto* launch = std::get_if<Launch>(&decision)) {
    on_copies.copied_bytes = workspace.bytes();
    on_copies.run = std::move(launch->run);
    launch->run = std::move(on_copies);
    launch->workspace_bytes += workspace.bytes();
    launch->detail += concat(launch->detail.empty() ? "" : "; ", "on a dense copy of ", join(names));
  }
  return decision;
}

Decision configure_with_fewest_copies(const Problem& problem, const Configure& configure) {
  std::vector<Copy> copies = possible_copies(problem.nodes);
  const std::vector<Copy> paying = those_that_pay(copies);
  Decision best = configure_on(paying, problem, configure);
  if (std::holds_alternative<Launch>(best) || paying.size() == copies.size()) return best;

  // If the kernel refuses dense operands too, that reason is the one to report.
  best = configure_on(copies, problem, configure);
  for (auto i = std::ssize(copies) - 1; i >= 0 && std::holds_alternative<Launch>(best); --i) {
    if (copies[i].rule.pays) continue;
    std::vector<Copy> fewer = copies;
    fewer.erase(fewer.begin() + i);
    if (Decision decision = configure_on(fewer, problem, configure); std::holds_alternative<Launch>(decision)) {
      best = std::move(decision);
      copies = std::move(fewer);
    }
  }
  return best;
}

}  // namespace

void use_dense_copies(std::span<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.configure = [configure = std::move(kernel.configure)](const Problem& problem) {
      return configure_with_fewest_copies(problem, configure);
    };
  }
}

std::vector<Kernel> without_dense_copies(std::span<const Kernel> kernels) {
  std::vector<Kernel> plain;
  for (const Kernel& kernel : kernels) {
    if (kernel.chain.size() > 1) continue;
    const auto configure = [configure = kernel.configure](const Problem& problem) -> Decision {
      if (those_that_pay(possible_copies(problem.nodes)).empty()) return refuse("there is no copy to save");
      return configure(problem);
    };
    plain.push_back({.name = kernel.name + "_without_copies", .chain = kernel.chain, .configure = configure});
  }
  return plain;
}

}  // namespace verglas::gpu
