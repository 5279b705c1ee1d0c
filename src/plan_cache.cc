#include "verglas/plan_cache.h"

#include "verglas/builtin.h"

namespace verglas {
namespace {

using NamedValues = PlanCache::NamedValues;

// The bytes of all that tells one call's plan from another's.
class Key {
 public:
  explicit Key(const OpCall& call) {
    bytes.reserve(1024);
    put(call.op);
    put(call.engine);
    put(call.threads);
    put(call.options);
    put(call.inputs);
    put(call.outputs);
  }

  std::string bytes;

 private:
  template <class T>
    requires std::is_scalar_v<T>
  void put(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void put(std::monostate /*nothing*/) {}
  void put(std::string_view text) {
    put(text.size());
    bytes += text;
  }
  void put(const Dims& dims) { put({reinterpret_cast<const char*>(dims.begin()), dims.size() * sizeof(int64_t)}); }
  void put(const NamedOption& option) {
    put(option.name);
    put(static_cast<uint8_t>(option.value.index()));
    std::visit([this](const auto& value) { put(value); }, option.value);
  }
  void put(const Binding& binding) {
    const TensorSpec& x = binding.view;
    put(binding.name);
    put(x.dtype);
    put(x.device.type);
    put(x.device.index);
    put(x.alignment);
    put(x.shape);
    put(x.strides);
  }
  template <class T>
  void put(std::span<const T> items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
};

NamedValues add_op(Graph& graph, const OpCall& call, const NamedValues& given) {
  Op op = builtin_op(call.op);
  for (const NamedOption& option : call.options) op.set_option(option.name, option.value);
  const std::span<const std::string_view> names = op.input_names();
  std::vector<Value> inputs(names.size());
  for (const auto& [name, value] : given) {
    const auto found = std::ranges::find(names, name);
    require(found != names.end(), op.label(), ": there is no input ", name);
    inputs[found - names.begin()] = value;
  }
  const std::vector<Value> outputs = graph.add(op, inputs);
  NamedValues results;
  results.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) results.emplace_back(op.output_names()[i], outputs[i]);
  }
  return results;
}

}  // namespace

Plan PlanCache::plan_anew(const OpCall& call, const Build& build) {
  Graph graph;
  NamedValues inputs;
  inputs.reserve(call.inputs.size());
  for (const auto& [name, view] : call.inputs) inputs.emplace_back(name, graph.input(name, view));
  NamedValues results = build ? build(graph, inputs) : add_op(graph, call, inputs);
  for (const auto& [name, view] : call.outputs) {
    const auto found = std::ranges::find(results, name, &NamedValues::value_type::first);
    require(found != results.end(), call.op, ": this call has no output ", name);
    graph.output(name, found->second, view);
    results.erase(found);
  }
  for (const auto& [name, value] : results) graph.output(name, value);

  PlanOptions options{.engine = std::string(call.engine)};
  if (call.threads > 0 && !call.inputs.empty() && call.inputs[0].view.device.type == DeviceType::cpu) {
    options.device = DeviceInfo{.name = "the caller's threads", .processors = call.threads};
  }
  return std::move(graph).plan(options);
}

std::optional<Plan> PlanCache::find(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return {};
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->second;
}

void PlanCache::insert(std::string key, const Plan& plan) {
  const std::scoped_lock lock(mutex_);
  entries_.emplace_front(std::move(key), plan);
  // Another thread may have made the same plan meanwhile.
  if (!by_key_.emplace(entries_.front().first, entries_.begin()).second) entries_.pop_front();
  if (entries_.size() <= capacity_) return;
  by_key_.erase(entries_.back().first);
  entries_.pop_back();
}

Plan PlanCache::plan(const OpCall& call, const Build& build) {
  Key key(call);
  if (std::optional<Plan> known = find(key.bytes)) return *std::move(known);
  Plan made = plan_anew(call, build);
  insert(std::move(key.bytes), made);
  return made;
}

}  // namespace verglas
