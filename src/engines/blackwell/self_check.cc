// Tries a kernel on small cases before it is trusted. This catches wrong values and a refused launch, but it cannot
// survive a hang or a fault.
#include <cmath>
#include <iostream>
#include <map>
#include <mutex>
#include <random>

#include "device/launch.cuh"
#include "device/runtime.h"
#include "engines/blackwell/engine.h"
#include "engines/blackwell/passes.h"
#include "ops/matmul/codes.h"
#include "verglas/graph.h"
#include "verglas/ops/matmul.h"

namespace verglas::blackwell {
namespace {

using matmul::Number;

// Ragged experts, an empty one, and rows of none. N ends inside a tile.
constexpr std::array<int32_t, 4> kOffsets{130, 130, 131, 208};
constexpr std::array<float, 4> kAlphas{1, 2, -0.5, 0.25};
constexpr int64_t kExperts = kOffsets.size(), kRows = 220, kColumns = 136;

struct Case {
  int64_t depth;
  ScaleLayout w_scales;
};

// In the first, K ends inside a tile and an atom of scales. In the second, the kernel reads w's scales where they are.
constexpr std::array<Case, 2> kCases{{{352, ScaleLayout::row_major}, {384, ScaleLayout::swizzled}}};

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

DeviceMemory allocate(int64_t bytes) {
  void* memory = nullptr;
  gpu::check(cudaMalloc(&memory, bytes), "allocating the blackwell engine's self-check");
  return {memory, cudaFree};
}

class Trial {
 public:
  Trial(Format format, Case sizes, const Call& call) : device_(call.device()), stream_(call.stream()) {
    const matmul::Encoding encoding = matmul::encoding_of(format);
    const int64_t bytes = sizes.depth >> encoding.packing(), blocks = sizes.depth / encoding.block();
    const Dims w_scales = sizes.w_scales == ScaleLayout::swizzled
                              ? Dims{kExperts, matmul::blocks_of(kColumns, kTileRows), blocks / kAtomBlocks, kAtomBytes}
                              : Dims{kExperts, kColumns, blocks};
    const GroupedMatmul::Inputs<Value> in{.x = codes("x", encoding.data, {kRows, bytes}, false),
                                          .w = codes("w", encoding.data, {kExperts, kColumns, bytes}, false),
                                          .offsets = input("offsets", DType::int32, {kExperts}, kOffsets.data()),
                                          .x_scales = codes("x_scales", encoding.scale, {kRows, blocks}, true),
                                          .w_scales = codes("w_scales", encoding.scale, w_scales, true),
                                          .alpha = input("alpha", DType::float32, {kExperts}, kAlphas.data())};
    const Value y = graph_.add(GroupedMatmul{format, format}, in);
    graph_.output("y", y);
    y_ = bind("y", graph_.spec(y));
  }

  /// The codes of the result, in bfloat16.
  std::vector<uint16_t> run(const Engine& engine) const {
    // On two multiprocessors, each block must move on from one expert to another.
    DeviceInfo info = gpu::query_device(device_.index);
    info.processors = 2;
    const Plan plan = graph_.plan({.engines = std::span(&engine, 1), .device = info});
    const DeviceMemory workspace = allocate(plan.workspace_bytes());
    std::vector<uint16_t> y(kRows * kColumns, 0xFFFF);
    gpu::write(y_, y.data(), 2 * std::ssize(y), device_, stream_);
    plan.run(bindings_, {workspace.get(), plan.workspace_bytes()}, stream_);
    gpu::read_back(y.data(), y_, 2 * std::ssize(y), device_, stream_);
    return y;
  }

 private:
  void* bind(std::string_view name, const TensorSpec& spec) {
    void* memory = memory_.emplace_back(allocate(spec.elements() * size_of(spec.dtype))).get();
    bindings_.push_back({name, TensorView(memory, spec)});
    return memory;
  }

  Value input(std::string_view name, DType dtype, const Dims& shape, const void* values) {
    const TensorSpec spec = TensorSpec::contiguous(dtype, shape, device_);
    gpu::write(bind(name, spec), values, spec.elements() * size_of(dtype), device_, stream_);
    return graph_.input(name, spec);
  }

  // Any E2M1, and other numbers from 0.5 to under 4, so that every term counts in its sum.
  Value codes(std::string_view name, Number number, const Dims& shape, bool are_scales) {
    std::vector<uint8_t> bytes(TensorSpec::contiguous(DType::uint8, shape).elements());
    for (uint8_t& byte : bytes) {
      const auto bits = static_cast<uint32_t>(random_());
      const uint32_t sign = are_scales ? 0 : bits & 0x80;
      byte = number == Number::e2m1 ? bits : number == Number::e8m0 ? 126 + bits % 3 : sign | (0x30 + (bits >> 8) % 24);
    }
    return input(name, matmul::dtype_of(number), shape, bytes.data());
  }

  Device device_;
  Stream stream_;
  std::mt19937 random_{};
  Graph graph_;
  std::vector<DeviceMemory> memory_;
  std::vector<Binding> bindings_;
  void* y_ = nullptr;
};

// Empty if the two agree.
std::string why_wrong(const Engine& tried, const Engine& trusted, const Trial& trial) {
  const std::vector<uint16_t> expected = trial.run(trusted);
  std::vector<uint16_t> actual;
  try {
    actual = trial.run(tried);
  } catch (const DeviceError& error) {
    return error.what();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const float a = matmul::decode(Number::bfloat16, actual[i]), b = matmul::decode(Number::bfloat16, expected[i]);
    // One step of bfloat16, and room for another order of summation. A typical result is over 100.
    const bool is_close = std::abs(a - b) <= std::abs(b) / 128 + 0.125F;
    if (!is_close) return concat("y[", i / kColumns, ", ", i % kColumns, "] is ", a, " instead of ", b);
  }
  return {};
}

bool is_captured(const Call& call) {
  cudaStreamCaptureStatus status{};
  gpu::check(cudaStreamIsCapturing(static_cast<cudaStream_t>(call.stream()), &status),
             "asking whether the stream is captured");
  return status != cudaStreamCaptureStatusNone;
}

class SelfCheck {
 public:
  SelfCheck(Kernel kernel, Engine trusted)
      : tried_{.name = "blackwell", .device_type = DeviceType::cuda, .kernels = {std::move(kernel)}},
        trusted_(std::move(trusted)) {
    tried_.read_back = trusted_.read_back;
  }

  const Kernel& kernel() const { return tried_.kernels[0]; }

  /// The same problem on the trusted engine.
  Decision fallback(const Problem& problem) const {
    Decision decision = refuse(trusted_.name, " has no kernel to check it against");
    for (const Kernel& other : trusted_.kernels) {
      if (other.chain == kernel().chain && std::holds_alternative<Refusal>(decision))
        decision = other.configure(problem);
    }
    return decision;
  }

  bool has_passed(Format format, const Call& call) {
    const std::scoped_lock lock(mutex_);
    const std::pair key{call.device().index, format};
    if (const auto known = verdicts_.find(key); known != verdicts_.end()) return known->second;
    const gpu::DeviceGuard guard(call.device());
    if (is_captured(call)) return false;
    std::string reason;
    for (const Case sizes : kCases) {
      if (reason.empty()) reason = why_wrong(tried_, trusted_, Trial(format, sizes, call));
    }
    if (!reason.empty()) {
      std::cerr << concat("verglas: blackwell failed its self-check in ", format_name(format), " on ", call.device(),
                          ": ", reason, ". The ", trusted_.name, " engine runs in its place.\n");
    }
    return verdicts_[key] = reason.empty();
  }

 private:
  Engine tried_, trusted_;
  std::mutex mutex_;
  std::map<std::pair<int, Format>, bool> verdicts_;
};

}  // namespace

Kernel with_self_check(Kernel kernel, const Engine& trusted) {
  kernel.configure = [check = std::make_shared<SelfCheck>(kernel, trusted)](const Problem& problem) -> Decision {
    Decision decision = check->kernel().configure(problem);
    Launch* launch = std::get_if<Launch>(&decision);
    if (launch == nullptr) return decision;
    Decision other = check->fallback(problem);
    const Launch* fallback = std::get_if<Launch>(&other);
    if (fallback == nullptr) return other;
    launch->workspace_bytes = std::max(launch->workspace_bytes, fallback->workspace_bytes);
    launch->run = [check, format = problem.op<GroupedMatmul>().x_format, own = std::move(launch->run),
                   instead = fallback->run](const Call& call) {
      (check->has_passed(format, call) ? own : instead)(call);
    };
    return decision;
  };
  return kernel;
}

}  // namespace verglas::blackwell
