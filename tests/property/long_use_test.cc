// A plan in long use: on many threads at once, and very many times.
#include <malloc.h>

#include <thread>

#include "property/cases.h"

namespace verglas::test {
namespace {

// A call's tensors and workspace on the CPU, for a plan that others may share.
class Memory {
 public:
  Memory(const Plan& plan, const Case& call)
      : plan_(plan), workspace_(Array::empty(DType::uint8, {plan.workspace_bytes()})) {
    const auto names = call.op.input_names();
    for (const Port& port : plan.ports()) {
      const auto given = port.is_output ? names.end() : std::ranges::find(names, port.name);
      arrays.push_back(given != names.end() ? call.inputs[given - names.begin()].with_strides(port.spec.strides)
                                            : Array::empty(port.spec.dtype, port.spec.shape, port.spec.strides));
      bindings_.push_back({port.name, arrays.back()});
    }
  }

  void run(int times) const {
    for (int i = 0; i < times; ++i) plan_.run(bindings_, {workspace_.data, workspace_.elements()});
  }

  std::vector<Array> arrays;

 private:
  const Plan& plan_;
  Array workspace_;
  std::vector<Binding> bindings_;
};

Plan plan_of(const Case& call, int threads) {
  Graph graph;
  std::vector<Value> inputs;
  inputs.reserve(call.inputs.size());
  for (const Array& x : call.inputs)
    inputs.push_back(x ? graph.input(call.op.input_names()[inputs.size()], x) : Value());
  for (size_t i = 0; const Value output : graph.add(call.op, inputs)) {
    if (output) graph.output(concat("output ", i++), output);
  }
  return graph.plan({.device = DeviceInfo{.processors = threads}});
}

TEST(LongUse, EightThreadsShareAPlan) {
  constexpr int kThreads = 8, kRuns = 5;
  for (const Op& op : builtin_ops()) {
    for (const uint64_t seed : {1, 2, 3}) {
      Draw draw(seed);
      const Case call = make_case(op.name(), draw);
      const Plan plan = plan_of(call, 2);
      const Memory alone(plan, call);
      alone.run(kRuns);
      std::vector<Memory> shared;
      shared.reserve(kThreads);
      for (int i = 0; i < kThreads; ++i) shared.emplace_back(plan, call);
      {
        std::vector<std::jthread> threads;
        threads.reserve(kThreads);
        for (const Memory& memory : shared) threads.emplace_back([&memory] { memory.run(kRuns); });
      }
      for (const Memory& memory : shared)
        EXPECT_TRUE(std::ranges::equal(memory.arrays, alone.arrays, same_bits)) << op.name() << ", seed " << seed;
    }
  }
}

// A sanitizer's allocator reports nothing here, but finds leaks itself.
int64_t bytes_in_use() { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); }

// The first of an op's calls that is small and not empty.
Case small_case(std::string_view op) {
  for (uint64_t seed = 0;; ++seed) {
    Draw draw(seed);
    Case call = make_case(op, draw);
    const auto is_small = [](const Array& x) { return !x || (x.elements() > 0 && x.elements() <= 600); };
    if (std::ranges::all_of(call.inputs, is_small)) return call;
  }
}

TEST(LongUse, AHundredThousandCallsLeakNothing) {
  const int64_t runs = 100'000 / std::ssize(builtin_ops()) + 1;
  for (const Op& op : builtin_ops()) {
    const Case call = small_case(op.name());
    const Plan plan = plan_of(call, 1);
    const Memory memory(plan, call);
    const auto work = [&](int64_t times) {
      for (int64_t i = 0; i < times; ++i) {
        memory.run(1);
        if (i % 16 == 0) plan_of(call, 1);
      }
    };
    work(200);
    const int64_t before = bytes_in_use();
    work(runs);
    EXPECT_LE(bytes_in_use() - before, runs) << op.name() << " keeps more than a byte for each call";
  }
}

}  // namespace
}  // namespace verglas::test
