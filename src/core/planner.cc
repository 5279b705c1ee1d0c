#include "core/planner.h"

#include <algorithm>

#include "core/program.h"
#include "core/text.h"

namespace verglas::detail {
namespace {

struct Offer {
  const Engine* engine;
  const Kernel* kernel;
};

// A depth-first search over the kernels that may start at each node.
class Planner {
 public:
  Planner(const GraphData& graph, const DeviceInfo& device, std::vector<const Engine*> engines, size_t limit)
      : graph_(graph), engines_(std::move(engines)), limit_(limit), dead_end_(graph.nodes.size()) {
    draft_.device = device;
    draft_.ports = graph.ports;
  }

  Planned run() && {
    cover_from(0);
    return std::move(result_);
  }

 private:
  int node_count() const { return static_cast<int>(graph_.nodes.size()); }

  bool reads_result_since(const Node& node, int first) const {
    return std::ranges::any_of(node.inputs,
                               [&](const Operand& in) { return in && graph_.buffers[in.buffer].producer >= first; });
  }

  bool matches(const Kernel& kernel, int first) const {
    const int length = static_cast<int>(kernel.chain.size());
    if (length == 0 || first + length > node_count()) return false;
    for (int i = 0; i < length; ++i) {
      const Node& node = graph_.nodes[first + i];
      if (node.op.name() != kernel.chain[i] || (i > 0 && !reads_result_since(node, first))) return false;
    }
    return true;
  }

  std::vector<Offer> offers_at(int first) const {
    std::vector<Offer> offers;
    for (const Engine* engine : engines_) {
      for (const Kernel& kernel : engine->kernels) {
        if (matches(kernel, first)) offers.push_back({engine, &kernel});
      }
    }
    std::ranges::stable_sort(offers, std::greater{}, [](const Offer& offer) { return offer.kernel->chain.size(); });
    return offers;
  }

  // Copies the nodes `first` to `last`, marking the values that live and die among them.
  std::vector<Node> chain_nodes(int first, int last) const {
    std::vector<Node> nodes(graph_.nodes.begin() + first, graph_.nodes.begin() + last + 1);
    const auto mark = [&](Operand& operand) {
      if (!operand) return;
      const Buffer& buffer = graph_.buffers[operand.buffer];
      operand.stored = buffer.port >= 0 || buffer.producer < first || buffer.producer == last || buffer.last_use > last;
    };
    for (Node& node : nodes) {
      std::ranges::for_each(node.inputs, mark);
      std::ranges::for_each(node.outputs, mark);
    }
    return nodes;
  }

  Decision ask(const Offer& offer, std::span<const Node> nodes) const {
    if (std::string reason = why_unavailable(*offer.engine, draft_.device); !reason.empty()) return Refusal{reason};
    for (const Node& node : nodes.first(nodes.size() - 1)) {
      for (const Operand& output : node.outputs) {
        if (output && output.stored && !offer.kernel->stores_intermediates) {
          return refuse(node.op.label(), "'s ", output.name, " is needed outside the fused kernel");
        }
      }
    }
    return offer.kernel->configure({.device = draft_.device, .nodes = nodes});
  }

  void note_failure(int node, std::span<const Offer> offers, std::vector<std::string> reasons) {
    for (const Engine* engine : engines_) {
      if (std::ranges::find(offers, engine, &Offer::engine) != offers.end()) continue;
      const std::string reason = why_unavailable(*engine, draft_.device);
      reasons.push_back(concat(engine->name, ": ", reason.empty() ? "it has no kernel for this op" : reason));
    }
    result_.failure = concat(graph_.nodes[node].op.label(), ": no engine can run this on ", draft_.device.device,
                             "\n  ", join(reasons, "\n  "));
  }

  void cover_from(int first) {
    if (first == node_count()) {
      auto program = std::make_shared<Program>(draft_);
      lay_out_workspace(graph_, *program);
      result_.plans.emplace_back(std::move(program));
      return;
    }
    if (dead_end_[first]) return;
    const size_t found_before = result_.plans.size();
    const std::vector<Offer> offers = offers_at(first);
    std::vector<std::string> declined;
    for (const Offer& offer : offers) {
      const int next = first + static_cast<int>(offer.kernel->chain.size());
      std::vector<Node> nodes = chain_nodes(first, next - 1);
      Decision decision = ask(offer, nodes);
      if (const auto* refusal = std::get_if<Refusal>(&decision)) {
        declined.push_back(concat(offer.engine->name, "/", offer.kernel->name, ": ", refusal->reason));
        continue;
      }
      auto& launch = std::get<Launch>(decision);
      Step step{offer.engine->name, offer.kernel->name, launch.detail, {}, declined};
      for (const Node& node : nodes) step.ops.emplace_back(node.op.label());
      draft_.steps.push_back(std::move(step));
      draft_.stages.push_back({first, std::move(nodes), std::move(launch), offer.engine->read_back});
      cover_from(next);
      draft_.steps.pop_back();
      draft_.stages.pop_back();
      if (result_.plans.size() >= limit_) return;
    }
    dead_end_[first] = result_.plans.size() == found_before;
    if (declined.size() == offers.size()) note_failure(first, offers, std::move(declined));
  }

  const GraphData& graph_;
  std::vector<const Engine*> engines_;
  size_t limit_;
  std::vector<bool> dead_end_;
  Program draft_;
  Planned result_;
};

std::vector<const Engine*> engines_to_ask(std::span<const Engine> engines, std::string_view pinned, Device device) {
  std::vector<const Engine*> chosen;
  std::vector<std::string_view> names;
  for (const Engine& engine : engines) {
    names.emplace_back(engine.name);
    if (pinned.empty() ? engine.automatic && engine.device_type == device.type : engine.name == pinned) {
      chosen.push_back(&engine);
    }
  }
  if (!pinned.empty() && chosen.empty()) {
    throw InvalidArgument(concat("engine is \"", pinned, "\", but it must be one of ", join(names)));
  }
  return chosen;
}

}  // namespace

std::string why_unavailable(const Engine& engine, const DeviceInfo& device) {
  if (engine.device_type != device.device.type) {
    return concat("it runs on ", engine.device_type == DeviceType::cpu ? "the CPU" : "a GPU",
                  ", and the tensors are on ", device.device);
  }
  return engine.unavailable ? engine.unavailable(device) : std::string();
}

Planned find_plans(const GraphData& graph, const DeviceInfo& device, std::span<const Engine> engines,
                   std::string_view pinned, int limit) {
  require(limit >= 1, "limit is ", limit, ", but it must be at least 1");
  require(device.device == graph.device(), "the plan is for ", device.device, ", but the tensors are on ",
          graph.device());
  require(std::ranges::any_of(graph.ports, &Port::is_written), "the graph has no outputs");
  return Planner(graph, device, engines_to_ask(engines, pinned, device.device), limit).run();
}

}  // namespace verglas::detail
