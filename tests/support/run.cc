#include "support/run.h"

#include <cstring>

#include "device/runtime.h"
#include "support/gpu_run.h"

namespace verglas::test {
namespace {

TensorSpec on(Device device, TensorSpec spec) {
  spec.device = device;
  return spec;
}

// Builds and plans the graph, and collects an array for each of its ports.
Plan prepare(const Target& target, const Builder& build, const Arrays& inputs, const Arrays& into, Arrays& arrays,
             Arrays& outputs) {
  Graph graph;
  Values values;
  for (const auto& [name, array] : inputs) {
    if (!array) continue;
    values[name] = graph.input(name, on(target.device, array));
    arrays[name] = array;
  }
  for (const auto& [name, value] : build(graph, values)) {
    if (!value) continue;
    const TensorSpec spec = graph.spec(value);
    const auto given = into.find(name);
    const Array array =
        given != into.end() && given->second ? given->second : Array::empty(spec.dtype, spec.shape, spec.strides);
    graph.output(name, value, on(target.device, array));
    arrays[name] = outputs[name] = array;
  }
  return graph.plan({.engines = target.engines});
}

// A copy of all the storage behind a run's arrays.
class Snapshot {
 public:
  explicit Snapshot(const Arrays& arrays) {
    for (const auto& [name, array] : arrays) {
      const std::span<std::byte> bytes = array.storage->all();
      if (!array.storage->sparse())
        copies_.try_emplace(array.storage.get(), name, std::vector(bytes.begin(), bytes.end()));
    }
  }

  void accept_changes(const Array& array) {
    if (array.storage->sparse()) return;
    std::byte* copy =
        copies_[array.storage.get()].second.data() + (array.as<std::byte>() - array.storage->all().data());
    const int64_t size = size_of(array.dtype);
    for_each_offset(array, [&](int64_t at) { std::memcpy(copy + at, array.as<std::byte>() + at, size); });
  }

  void expect_no_other_change() const {
    for (const auto& [storage, copy] : copies_) {
      const auto& [name, bytes] = copy;
      const auto changed = std::ranges::mismatch(bytes, storage->all()).in1;
      EXPECT_TRUE(changed == bytes.end()) << "a stray write hit the storage of " << name << ", at byte "
                                          << (changed - bytes.begin()) - (storage->data() - storage->all().data());
    }
  }

 private:
  std::map<const Storage*, std::pair<std::string, std::vector<std::byte>>> copies_;
};

}  // namespace

struct Execution::Gpu : GpuRun {
  using GpuRun::GpuRun;
};

Execution::Execution(const Target& target, const Builder& build, const Arrays& inputs, const Arrays& into)
    : plan_(prepare(target, build, inputs, into, arrays_, outputs_)),
      workspace_(Array::empty(DType::uint8, {plan_.workspace_bytes()})) {
  expect_no_other_fallback(target, plan_);
  if (target.device.type == DeviceType::cuda) gpu_ = std::make_unique<Gpu>(plan_, arrays_, workspace_);
}

Execution::~Execution() = default;

void Execution::run_on_cpu() const {
  std::vector<Binding> bindings;
  for (const auto& [name, array] : arrays_) bindings.push_back({name, array});
  plan_.run(bindings, {workspace_.data, workspace_.elements()});
}

const Arrays& Execution::run() {
  const Snapshot around_workspace({{"the workspace", workspace_}});
  Snapshot before(arrays_);
  try {
    gpu_ ? gpu_->run() : run_on_cpu();
  } catch (...) {
    before.expect_no_other_change();
    throw;
  }
  for (const Port& port : plan_.ports()) {
    if (port.is_written) before.accept_changes(arrays_[port.name]);
  }
  before.expect_no_other_change();
  if (!workspace_.storage->sparse()) {
    std::memset(workspace_.data, 0xFF, workspace_.elements());
    around_workspace.expect_no_other_change();
  }
  if (gpu_) gpu::raise_earlier_fault(plan_.device());
  return outputs_;
}

std::unique_ptr<Execution> execute(const Target& target, const Op& op, const std::vector<Array>& inputs,
                                   const std::vector<Array>& into) {
  const auto by_name = []<class T>(std::span<const std::string_view> names, const std::vector<T>& items) {
    std::map<std::string, T, std::less<>> named;
    for (size_t i = 0; i < names.size(); ++i) named.emplace(names[i], items[i]);
    return named;
  };
  const auto build = [&](Graph& graph, Values& values) {
    std::vector<Value> operands;
    for (const std::string_view name : op.input_names()) operands.push_back(values[std::string(name)]);
    return by_name(op.output_names(), graph.add(op, operands));
  };
  return std::make_unique<Execution>(target, build, by_name(op.input_names(), inputs),
                                     by_name(op.output_names(), into));
}

}  // namespace verglas::test
