// Serves requests that join and leave, with one linear-attention layer over a pool of states.
//
// A request's prompt is prefilled into a free slot. Then all the requests decode together, in a batch of a fixed size
// whose unused rows are padding. On a GPU that step is captured once as a CUDA graph. At the end each request's outputs
// are compared with those of `reference` on the request alone.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <random>

#include "memory.h"

namespace {

using namespace verglas;

constexpr int64_t kKeyHeads = 2, kValueHeads = 4, kHeadSize = 128, kWidth = 4;
constexpr int64_t kValues = kValueHeads * kHeadSize, kConvolved = 2 * kKeyHeads * kHeadSize + kValues;
// The channels of a projected token: q, k, v, the output gate, beta and the decay gate.
constexpr int64_t kProjected = kConvolved + kValues + 2 * kValueHeads;
constexpr int kBatch = 4, kRequests = 12;
// Slot 0 means padding, as in vLLM.
constexpr int kNullSlot = 0, kSlots = kBatch + 1;

using Floats = std::vector<float>;
using Buffers = std::map<std::string, Buffer, std::less<>>;

Floats random_floats(int64_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  std::ranges::generate(values, [&] { return normal(engine); });
  return values;
}

// Convolution -> delta rule -> gated norm, reading the projected tokens in place.
Plan plan_layer(int64_t batch, int64_t tokens, Device device, const std::string& engine) {
  Graph graph;
  const auto input = [&](std::string_view name, const Dims& shape, DType dtype = DType::float32) {
    return graph.input(name, TensorSpec::contiguous(dtype, shape, device));
  };
  const auto channels = [&](Value x, int64_t first, int64_t count) {
    return graph.view(x, {batch, tokens, count}, graph.spec(x).strides, first);
  };
  const auto heads = [&](Value x, int64_t first, int64_t count) {
    const Dims strides = graph.spec(x).strides;
    return graph.view(x, {batch, tokens, count, kHeadSize}, {strides[0], strides[1], kHeadSize, 1}, first);
  };
  const Value x = input("x", {batch, tokens, kProjected});
  const Value slots = input("slots", {batch}, DType::int32), resumes = input("resumes", {batch}, DType::boolean);
  const Value qkv = graph.add(CausalConv1d{.activation = ConvActivation::silu, .null_slot = kNullSlot},
                              {.x = channels(x, 0, kConvolved),
                               .weight = input("conv_weight", {kConvolved, kWidth}),
                               .state_pool = input("conv_pool", {kSlots, kConvolved, kWidth - 1}),
                               .state_indices = slots,
                               .has_initial_state = resumes});
  const Value o = graph.add(DeltaRule{.state_v_first = true,
                                      .use_qk_l2norm_in_kernel = true,
                                      .use_gate_in_kernel = true,
                                      .use_beta_sigmoid_in_kernel = true,
                                      .null_slot = kNullSlot},
                            {.q = heads(qkv, 0, kKeyHeads),
                             .k = heads(qkv, kKeyHeads * kHeadSize, kKeyHeads),
                             .v = heads(qkv, kConvolved - kValues, kValueHeads),
                             .g = channels(x, kProjected - kValueHeads, kValueHeads),
                             .beta = channels(x, kConvolved + kValues, kValueHeads),
                             .dt_bias = input("dt_bias", {kValueHeads}),
                             .state_pool = input("pool", {kSlots, kValueHeads, kHeadSize, kHeadSize}),
                             .state_indices = slots,
                             .has_initial_state = resumes});
  graph.output("y", graph.add(RmsNorm{}, {.x = o, .gate = heads(x, kConvolved, kValueHeads)}));
  return graph.plan({.engine = engine});
}

// The weights and the pools, which all calls share. The pools start as garbage.
Buffers make_model(Device device) {
  return {{"conv_weight", {random_floats(kConvolved * kWidth, 1), device}},
          {"dt_bias", {Floats(kValueHeads, -4), device}},
          {"conv_pool", {Floats(kSlots * kConvolved * (kWidth - 1), NAN), device}},
          {"pool", {Floats(kSlots * kValues * kHeadSize, NAN), device}}};
}

// A plan with the memory of its own tensors.
class LayerCall {
 public:
  LayerCall(Plan plan, Buffers model)
      : plan_(std::move(plan)), buffers_(std::move(model)), workspace_(plan_.workspace_bytes(), plan_.device()) {
    for (const Port& port : plan_.ports()) {
      const int64_t bytes = port.spec.elements() * size_of(port.spec.dtype);
      const Buffer& buffer = buffers_.try_emplace(port.name, bytes, plan_.device()).first->second;
      bindings_.push_back({port.name, {buffer.data(), port.spec}});
    }
  }

  // From now on a run replays what is enqueued here. Only the contents of the tensors change.
  void capture() {
#if WITH_CUDA
    if (plan_.device().type != DeviceType::cuda) return;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    enqueue(cudaStreamPerThread);
    check(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    check(cudaGraphInstantiate(&executable, graph));
    check(cudaGraphDestroy(graph));
    replay_ = [owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owner.get(), nullptr));
    };
#endif
  }

  Floats run(const Floats& x, const std::vector<int32_t>& slots, bool resume) const {
    buffers_.at("x").write(x);
    buffers_.at("slots").write(slots);
    buffers_.at("resumes").write(std::vector<uint8_t>(slots.size(), resume ? 1 : 0));
    replay_ ? replay_() : enqueue(nullptr);
    return buffers_.at("y").read<float>();
  }

 private:
  void enqueue(Stream stream) const { plan_.run(bindings_, {workspace_.data(), plan_.workspace_bytes()}, stream); }

  Plan plan_;
  Buffers buffers_;
  Buffer workspace_;
  std::vector<Binding> bindings_;
  std::function<void()> replay_;
};

struct Request {
  int64_t prompt, tokens;
  // A model would make each token from the output before it. Here they are known in advance.
  Floats x, y{};
  int32_t slot = kNullSlot;

  int64_t done() const { return std::ssize(y) / kValues; }
};

Floats prefill(const Request& request, int64_t tokens, const Buffers& model, Device device, const std::string& engine) {
  const Floats x(request.x.begin(), request.x.begin() + tokens * kProjected);
  return LayerCall(plan_layer(1, tokens, device, engine), model).run(x, {request.slot}, false);
}

void decode(const LayerCall& step, const std::vector<Request*>& running) {
  Floats x(kBatch * kProjected);
  std::vector<int32_t> slots(kBatch, kNullSlot);
  for (int64_t row = 0; const Request* request : running) {
    std::copy_n(request->x.begin() + request->done() * kProjected, kProjected, x.begin() + row * kProjected);
    slots[row++] = request->slot;
  }
  const Floats y = step.run(x, slots, true);
  for (auto row = y.begin(); Request* request : running) {
    request->y.insert(request->y.end(), row, row + kValues);
    row += kValues;
  }
}

// Returns the number of decode steps.
int serve(std::vector<Request>& requests, Device device) {
  const Buffers model = make_model(device);
  const Plan plan = plan_layer(kBatch, 1, device, "");
  std::cout << plan.explain() << '\n';
  LayerCall step(plan, model);
  step.capture();

  std::vector<int32_t> free_slots(kBatch);
  std::iota(free_slots.begin(), free_slots.end(), kNullSlot + 1);
  std::vector<Request*> running;
  int steps = 0;
  for (auto waiting = requests.begin(); waiting != requests.end() || !running.empty(); ++steps) {
    if (waiting != requests.end() && !free_slots.empty()) {
      waiting->slot = free_slots.back();
      free_slots.pop_back();
      waiting->y = prefill(*waiting, waiting->prompt, model, device, "");
      running.push_back(&*waiting++);
    }
    decode(step, running);
    const auto leaves = [](const Request* request) { return request->done() == request->tokens; };
    for (const Request* request : running) {
      if (leaves(request)) free_slots.push_back(request->slot);
    }
    std::erase_if(running, leaves);
  }
  return steps;
}

}  // namespace

int main() try {
  std::vector<Request> requests;
  for (int i = 0; i < kRequests; ++i) {
    const int64_t prompt = 1 + i * 37 % 100, tokens = prompt + 1 + i * 7 % 20;
    requests.push_back({prompt, tokens, random_floats(tokens * kProjected, 100 + i)});
  }
  const int steps = serve(requests, best_device());

  const Buffers model = make_model(Device::cpu());
  double difference = 0, size = 0;
  for (const Request& request : requests) {
    const Floats alone = prefill(request, request.tokens, model, Device::cpu(), "reference");
    for (size_t i = 0; i < alone.size(); ++i) {
      difference += std::pow(request.y[i] - alone[i], 2);
      size += std::pow(alone[i], 2);
    }
  }
  const double error = std::sqrt(difference / size);
  std::cout << kRequests << " requests in " << steps << " decode steps; error against reference: " << error << '\n';
  return error < 1e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
