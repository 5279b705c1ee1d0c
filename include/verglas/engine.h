// Engines and their kernels. An engine says how to run an op, or why it cannot.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "verglas/op.h"

namespace verglas {

/// All that planning may know of a device. It is plain data, so a plan can be made for a device that is not there.
struct DeviceInfo {
  Device device{};
  std::string name{};
  /// 10 x major + minor, such as 90 for an H100; 0 for a CPU.
  int compute_capability = 0;
  /// Multiprocessors of a GPU, or threads of a CPU.
  int processors = 1;
  int64_t shared_memory_per_block = 0;
  int64_t l2_bytes = 0;
};

/// A `cudaStream_t`. Null is the default stream; CPU plans ignore it.
using Stream = void*;

/// One use of an op. The operands are in the order of the op's names, absent ones included.
struct Node {
  Op op;
  std::vector<Operand> inputs, outputs;
  /// For each input, whether an earlier op of the graph computes it. Only the caller's own indices are checked.
  std::vector<bool> is_computed{};
};

/// What a kernel is asked to serve: one node for each op of its chain.
struct Problem {
  const DeviceInfo& device;
  std::span<const Node> nodes;
  /// Whether a stored choice names this kernel. It must then not refuse only because another would be faster.
  bool is_chosen = false;

  template <OpDeclaration O>
  const O& op(int node = 0) const {
    return nodes[node].op.as<O>();
  }
  template <OpDeclaration O>
  auto inputs(int node = 0) const {
    return detail::make_fields<typename O::template Inputs<Operand>>([&](int i) { return nodes[node].inputs[i]; });
  }
  template <OpDeclaration O>
  auto outputs(int node = 0) const {
    return detail::make_fields<typename O::template Outputs<Operand>>([&](int i) { return nodes[node].outputs[i]; });
  }
};

/// One run of a kernel: the addresses of its problem's operands, its scratch memory and the stream.
class Call {
 public:
  /// Gives the memory of an operand.
  using Locate = std::function<TensorView(const Operand&)>;

  Call(std::span<const Node> nodes, const Locate& locate, Device device, std::byte* workspace, Stream stream)
      : nodes_(nodes), locate_(locate), device_(device), workspace_(workspace), stream_(stream) {}

  template <OpDeclaration O>
  auto inputs(int node = 0) const {
    return views<typename O::template Inputs<TensorView>>(nodes_[node].inputs);
  }
  template <OpDeclaration O>
  auto outputs(int node = 0) const {
    return views<typename O::template Outputs<TensorView>>(nodes_[node].outputs);
  }
  /// The memory of any operand of the problem.
  TensorView view(const Operand& operand) const { return locate_(operand); }
  std::span<const Node> nodes() const { return nodes_; }
  Device device() const { return device_; }
  /// The bytes that the kernel asked for, aligned to 256, holding garbage.
  std::byte* workspace() const { return workspace_; }
  Stream stream() const { return stream_; }

 private:
  template <class Struct>
  Struct views(const std::vector<Operand>& operands) const {
    return detail::make_fields<Struct>([&](int i) { return locate_(operands[i]); });
  }

  std::span<const Node> nodes_;
  const Locate& locate_;
  Device device_;
  std::byte* workspace_;
  Stream stream_;
};

/// A kernel configured for one problem.
struct Launch {
  /// Must not allocate, synchronise or read device memory on the host, and may be called from many threads at once.
  std::function<void(const Call&)> run;
  int64_t workspace_bytes = 0;
  /// The configuration in a few words, for `Plan::explain`.
  std::string detail{};
  /// In the built-in GPU engines: `run` itself checks the values of the index operands, and needs no added kernel.
  bool checks_indices = false;
};

struct Refusal {
  std::string reason;
};

template <class... Parts>
Refusal refuse(const Parts&... parts) {
  return {concat(parts...)};
}

using Decision = std::variant<Launch, Refusal>;

struct Kernel {
  std::string name;
  /// The ops it serves: consecutive nodes, each of which reads a result of an earlier one or prepares an operand of the
  /// next. The kernel checks which.
  std::vector<std::string_view> chain;
  /// Decides whether the kernel applies and, if so, how. It makes no call to the device.
  std::function<Decision(const Problem&)> configure;
  /// Whether it can write results of nodes before the last. If not, it is never asked to.
  bool stores_intermediates = false;
};

struct Engine {
  std::string name;
  DeviceType device_type = DeviceType::cpu;
  /// In order of preference.
  std::vector<Kernel> kernels{};
  /// If false, the engine runs only when it is named.
  bool automatic = true;
  /// Why the engine serves nothing on a device of its type, or an empty string.
  std::function<std::string(const DeviceInfo&)> unavailable{};
  /// Copies device memory to the host and waits. Lets VERGLAS_VALIDATE=1 check indices that are on a GPU.
  void (*read_back)(void* host, const void* source, int64_t bytes, Device device, Stream stream) = nullptr;
};

}  // namespace verglas
