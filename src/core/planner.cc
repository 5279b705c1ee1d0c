#include "core/planner.h"

#include <algorithm>
#include <utility>

#include "core/program.h"
#include "core/text.h"

namespace verglas::detail {
namespace {

// What a profiler calls a step.
std::string range_name(std::span<const std::string> ops, const Offer& offer) {
  std::string name = concat(ops.back(), ": ", offer.name);
  for (auto op = ops.rbegin() + 1; op != ops.rend(); ++op) name = concat(*op, " -> ", name);
  return name;
}

// A depth-first search over the kernels that may start at each node.
class Planner {
 public:
  Planner(GraphData graph, const Request& request, std::vector<const Engine*> engines)
      : graph_(std::move(graph)),
        request_(request),
        engines_(std::move(engines)),
        chosen_(split_names(request.options.choice)),
        dead_end_(graph_.nodes.size()) {
    draft_.device = request.device;
    draft_.ports = graph_.ports;
    draft_.nodes = std::move(graph_.nodes);
    for (Node& node : draft_.nodes) {
      node.is_computed.resize(node.inputs.size());
      for (size_t i = 0; const Operand& x : node.inputs)
        node.is_computed[i++] = x && graph_.buffers[x.buffer].producer >= 0;
    }
    draft_.steps.reserve(draft_.nodes.size());
    draft_.runnable_steps.reserve(draft_.nodes.size());
    draft_.run_in_range = request.run_in_range;
    if (request.device.device.type == DeviceType::cuda) draft_.raise_earlier_fault = request.raise_earlier_fault;
  }

  Planned run() && {
    cover_from(0);
    return std::move(result_);
  }

 private:
  int node_count() const { return static_cast<int>(draft_.nodes.size()); }

  bool reads_result_since(const Node& node, int first) const {
    return std::ranges::any_of(node.inputs,
                               [&](const Operand& in) { return in && graph_.buffers[in.buffer].producer >= first; });
  }

  bool reads_result_of(const Node& node, int producer) const {
    return std::ranges::any_of(node.inputs,
                               [&](const Operand& in) { return in && graph_.buffers[in.buffer].producer == producer; });
  }

  bool matches(const Kernel& kernel, int first) const {
    const int length = static_cast<int>(kernel.chain.size());
    if (first + length > node_count()) return false;
    for (int i = 0; i < length; ++i) {
      const Node& node = draft_.nodes[first + i];
      if (node.op.name() != kernel.chain[i]) return false;
      // A node in the middle may instead prepare an operand for the next.
      const bool feeds_next = i + 1 < length && reads_result_of(draft_.nodes[first + i + 1], first + i);
      if (i > 0 && !reads_result_since(node, first) && !feeds_next) return false;
    }
    return true;
  }

  // Marks the values that live and die among the nodes of a chain.
  std::span<const Node> mark_chain(int first, int length) {
    const int last = first + length - 1;
    const auto mark = [&](Operand& operand) {
      if (!operand) return;
      const Buffer& buffer = graph_.buffers[operand.buffer];
      operand.stored = buffer.port >= 0 || buffer.is_joined || buffer.producer < first || buffer.producer == last ||
                       buffer.last_use > last;
    };
    const std::span<Node> nodes = std::span(draft_.nodes).subspan(first, length);
    for (Node& node : nodes) {
      std::ranges::for_each(node.inputs, mark);
      std::ranges::for_each(node.outputs, mark);
    }
    return nodes;
  }

  // Why an earlier choice rules the offer out as the next step, or an empty string.
  std::string why_not_chosen(const Offer& offer, bool is_last) const {
    const size_t step = draft_.steps.size();
    if (chosen_.empty()) return {};
    if (step >= chosen_.size() || (is_last && step + 1 < chosen_.size())) {
      return concat("the choice has ", chosen_.size(), " steps, which is not this graph's number");
    }
    return offer.name == chosen_[step] ? std::string() : concat("the choice is ", chosen_[step]);
  }

  // Why the draft passes the workspace ceiling, or an empty string. Later steps can only add to its workspace.
  std::string why_too_large() {
    const std::optional<int64_t> ceiling = request_.options.max_workspace_bytes;
    if (!ceiling) return {};
    lay_out_workspace(graph_, draft_);
    if (draft_.workspace_bytes <= *ceiling) return {};
    return concat("it takes the workspace to ", draft_.workspace_bytes, " bytes, and the ceiling is ", *ceiling);
  }

  Decision ask(const Offer& offer, std::span<const Node> nodes, bool is_last) const {
    if (std::string reason = why_not_chosen(offer, is_last); !reason.empty()) return Refusal{reason};
    if (std::string reason = why_unavailable(*offer.engine, draft_.device); !reason.empty()) return Refusal{reason};
    for (const Node& node : nodes.first(nodes.size() - 1)) {
      for (const Operand& output : node.outputs) {
        if (output && output.stored && !offer.kernel->stores_intermediates) {
          return Refusal{concat(node.op.label(), "'s ", output.name, " is needed outside the fused kernel")};
        }
      }
    }
    return offer.kernel->configure({.device = draft_.device, .nodes = nodes, .is_chosen = !chosen_.empty()});
  }

  void note_failure(int node, std::span<const Offer> offers, std::vector<std::string> reasons) {
    for (const Engine* engine : engines_) {
      if (std::ranges::any_of(offers, [&](const Offer& x) { return x.engine == engine && matches(*x.kernel, node); }))
        continue;
      const std::string reason = why_unavailable(*engine, draft_.device);
      reasons.push_back(concat(engine->name, ": ", reason.empty() ? "it has no kernel for this op" : reason));
    }
    result_.failure = concat(draft_.nodes[node].op.label(), ": no engine can run this on ", draft_.device.device,
                             "\n  ", join(reasons, "\n  "));
  }

  void push_step(const Offer& offer, int first, Launch launch, std::vector<std::string> declined) {
    Step step{offer.engine->name, offer.kernel->name, std::move(launch.detail), {}, std::move(declined)};
    step.ops.reserve(offer.length());
    for (int i = 0; i < offer.length(); ++i) step.ops.emplace_back(draft_.nodes[first + i].op.label());
    draft_.runnable_steps.push_back(
        {first, offer.length(), std::move(launch), offer.engine->read_back, range_name(step.ops, offer)});
    draft_.steps.push_back(std::move(step));
  }

  bool has_enough() const { return std::ssize(result_.plans) >= request_.limit; }

  // Finds the plans whose next step is the offer. If it cannot be that step, this adds the reason to `declined`.
  void try_offer(const Offer& offer, int first, std::vector<std::string>& declined) {
    const int next = first + offer.length();
    Decision decision = ask(offer, mark_chain(first, offer.length()), next == node_count());
    if (const auto* refusal = std::get_if<Refusal>(&decision)) {
      declined.push_back(concat(offer.name, ": ", refusal->reason));
      return;
    }
    push_step(offer, first, std::get<Launch>(std::move(decision)), std::move(declined));
    const std::string excess = why_too_large();
    if (excess.empty()) cover_from(next);
    if (has_enough()) return;
    declined = std::move(draft_.steps.back().declined);
    if (!excess.empty()) declined.push_back(concat(offer.name, ": ", excess));
    draft_.steps.pop_back();
    draft_.runnable_steps.pop_back();
  }

  void cover_from(int first) {
    if (first == node_count()) {
      lay_out_workspace(graph_, draft_);
      // The search ends with the last plan, so that one can take the draft.
      const bool is_last = std::ssize(result_.plans) + 1 == request_.limit;
      result_.plans.emplace_back(std::make_shared<Program>(is_last ? std::move(draft_) : Program(draft_)));
      return;
    }
    if (dead_end_[first]) return;
    const size_t found_before = result_.plans.size();
    const std::span<const Offer> offers = request_.catalog.starting_at(draft_.nodes[first].op.name());
    std::vector<std::string> declined;
    size_t tried = 0;
    for (const Engine* engine : engines_) {
      for (const Offer& offer : offers) {
        if (offer.engine != engine || !matches(*offer.kernel, first)) continue;
        ++tried;
        try_offer(offer, first, declined);
        if (has_enough()) return;
      }
    }
    // However a node is reached, the same values are live there, so it is not tried again.
    dead_end_[first] = result_.plans.size() == found_before;
    if (declined.size() == tried) note_failure(first, offers, std::move(declined));
  }

  // Its nodes have moved to the draft.
  GraphData graph_;
  const Request& request_;
  std::vector<const Engine*> engines_;
  std::vector<std::string_view> chosen_;
  std::vector<bool> dead_end_;
  Program draft_;
  Planned result_;
};

const Engine& engine_named(std::string_view name, std::span<const Engine> engines) {
  const auto found = std::ranges::find(engines, name, &Engine::name);
  if (found != engines.end()) return *found;
  std::vector<std::string_view> names;
  for (const Engine& engine : engines) names.emplace_back(engine.name);
  throw InvalidArgument(concat("engine is \"", name, "\", but it must be one of ", join(names)));
}

std::vector<const Engine*> engines_to_ask(const Request& request) {
  std::vector<const Engine*> asked;
  asked.reserve(request.catalog.engines().size());
  for (const std::string_view name : split_names(request.options.engine)) {
    const Engine* engine = &engine_named(name, request.catalog.engines());
    if (std::ranges::count(asked, engine) == 0) asked.push_back(engine);
  }
  if (!asked.empty()) return asked;
  for (const Engine& engine : request.catalog.engines()) {
    const bool may_run = engine.automatic || !split_names(request.options.choice).empty();
    if (may_run && engine.device_type == request.device.device.type) asked.push_back(&engine);
  }
  return asked;
}

}  // namespace

std::string why_unavailable(const Engine& engine, const DeviceInfo& device) {
  if (engine.device_type != device.device.type) {
    return concat("it runs on ", engine.device_type == DeviceType::cpu ? "the CPU" : "a GPU",
                  ", and the tensors are on ", device.device);
  }
  return engine.unavailable ? engine.unavailable(device) : std::string();
}

Planned find_plans(GraphData graph, const Request& request) {
  const int64_t ceiling = request.options.max_workspace_bytes.value_or(0);
  require(request.limit >= 1, "limit is ", request.limit, ", but it must be at least 1");
  require(ceiling >= 0, "max_workspace_bytes is ", ceiling, ", but it must not be negative");
  require(request.device.processors >= 1, "the device has ", request.device.processors, " processors, but it needs 1");
  require(request.device.device == graph.device(), "the plan is for ", request.device.device,
          ", but the tensors are on ", graph.device());
  require(std::ranges::any_of(graph.ports, &Port::is_written), "the graph has no outputs");
  return Planner(std::move(graph), request, engines_to_ask(request)).run();
}

}  // namespace verglas::detail
