#include "recording.h"

namespace nb = nanobind;

namespace verglas::python {
namespace {

thread_local Recording* current_recording = nullptr;

// `tree` with `change` applied to all in it but tuples, lists, dicts and None.
template <class Change>
nb::object map_leaves(nb::handle tree, const Change& change) {
  if (tree.is_none()) return nb::none();
  if (PyDict_CheckExact(tree.ptr())) {
    nb::dict entries;
    for (const auto [name, value] : nb::borrow<nb::dict>(tree)) entries[name] = map_leaves(value, change);
    return entries;
  }
  if (!PyTuple_CheckExact(tree.ptr()) && !PyList_CheckExact(tree.ptr())) return change(tree);
  nb::list items;
  for (const nb::handle item : tree) items.append(map_leaves(item, change));
  return PyTuple_CheckExact(tree.ptr()) ? nb::object(nb::tuple(items)) : nb::object(items);
}

}  // namespace

nb::object CachedCall::repeat(Runtime& runtime, Tensors tensors, std::vector<void*> addresses) const {
  const auto& [runs, link, result] = *wiring;
  for (size_t position = 0; position < runs.size(); ++position) {
    const Run& run = runs[position];
    const std::span<const Port> ports = plans[position].ports();
    Tensors of_ports;
    std::vector<Binding> bindings;
    of_ports.reserve(ports.size());
    bindings.reserve(ports.size());
    for (const size_t source : run.sources) {
      const Port& port = ports[bindings.size()];
      bindings.push_back({port.name, {addresses[source], port.spec}});
      of_ports.push_back(tensors[source]);
    }
    runtime.run(plans[position], of_ports, bindings);
    for (size_t port = run.sources.size(); port < ports.size(); ++port) {
      tensors.push_back(std::move(of_ports[port]));
      addresses.push_back(bindings[port].view.data);
    }
    for (const size_t number : run.released) tensors[number].reset();
  }
  const auto tensor_of = [&](nb::handle number) { return tensors[nb::cast<size_t>(number)]; };
  // This changes the outputs in place. Had it made new tensors, the recording would not have known the result.
  if (link) link->function(link->node, *map_leaves(link->operands, tensor_of));
  return map_leaves(result, tensor_of);
}

std::shared_ptr<const CachedCall> CachedCall::planned_for(std::vector<TensorView> views) const {
  std::vector<Binding> inputs;
  inputs.reserve(views.size());
  auto other = std::make_shared<CachedCall>(CachedCall{wiring, {}});
  for (size_t position = 0; position < plans.size(); ++position) {
    const Run& run = wiring->runs[position];
    if (!run.request) return nullptr;
    const std::span<const Port> known = plans[position].ports();
    inputs.clear();
    for (const size_t source : run.sources) {
      const Port& port = known[inputs.size()];
      views[source].dtype = port.spec.dtype, views[source].device = port.spec.device;
      inputs.push_back({port.name, views[source]});
    }
    const std::span<const Port> ports = other->plans.emplace_back(run.request->plan(inputs)).ports();
    if (!std::ranges::equal(ports, known, {}, &Port::name, &Port::name)) return nullptr;
    for (const Port& output : ports.subspan(inputs.size())) views.emplace_back(nullptr, output.spec);
  }
  return other;
}

Recording::Recording(const Tensors& arguments) : arguments_(arguments.size()) {
  known_.reserve(2 * arguments_);
  for (const nb::handle tensor : arguments) known_.push_back({tensor, nb::weakref(tensor)});
  current_recording = this;
}

Recording::~Recording() { current_recording = nullptr; }

Recording* Recording::current() { return current_recording; }

// A tensor that is not known makes the call unrepeatable, and gets a number all the same.
size_t Recording::number_of(nb::handle tensor) {
  const auto found =
      std::ranges::find_if(known_, [&](const Known& x) { return x.tensor.is(tensor) && x.alive().is(tensor); });
  if (found != known_.end()) return found - known_.begin();
  is_repeatable_ = false;
  known_.emplace_back();
  return known_.size() - 1;
}

nb::object Recording::numbered(nb::handle tree) {
  return map_leaves(tree, [&](nb::handle leaf) {
    const size_t number = number_of(leaf);
    known_[number].is_returned = true;
    // Without a link, it was the dispatcher that gave an output its derivative.
    is_repeatable_ = is_repeatable_ && (call_.link || number < arguments_ || !requires_gradient(leaf));
    return nb::cast(number);
  });
}

void Recording::note_run(const Plan& plan, std::optional<OpRequest> request, const Tensors& tensors, size_t given) {
  const auto position = static_cast<int>(call_.runs.size());
  CachedCall::Run run{std::move(request)};
  plans_.push_back(plan);
  for (const nb::handle tensor : std::span(tensors).first(given)) {
    known_[run.sources.emplace_back(number_of(tensor))].last_run = position;
  }
  for (const nb::handle tensor : std::span(tensors).subspan(given))
    known_.push_back({tensor, nb::weakref(tensor), position});
  call_.runs.push_back(std::move(run));
}

void Recording::note_link(const Link& link) {
  is_repeatable_ = is_repeatable_ && !call_.link;
  call_.link = Link{link.function, link.node, numbered(link.operands)};
}

std::shared_ptr<const CachedCall> Recording::finish(nb::handle result, size_t most_runs) {
  call_.result = numbered(result);
  if (!is_repeatable_ || call_.runs.empty() || call_.runs.size() > most_runs) return nullptr;
  for (size_t number = 0; number < known_.size(); ++number) {
    // An argument that no plan reads may have been read on the host, as an option.
    if (known_[number].last_run < 0) return nullptr;
    if (!known_[number].is_returned) call_.runs[known_[number].last_run].released.push_back(number);
  }
  return std::make_shared<CachedCall>(
      CachedCall{std::make_shared<CachedCall::Wiring>(std::move(call_)), std::move(plans_)});
}

}  // namespace verglas::python
