// A graph of ops, run in the order they were added.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "verglas/plan.h"

namespace verglas {

/// A tensor in a graph. A default-constructed value is an absent operand.
class Value {
 public:
  Value() = default;
  explicit operator bool() const { return index_ >= 0; }

 private:
  friend class Graph;
  Value(uint64_t graph, int index) : graph_(graph), index_(index) {}

  uint64_t graph_ = 0;
  int index_ = -1;
};

/// The outputs of a node, by name. Where one value is wanted, it stands for the first.
template <OpDeclaration O>
struct Results : O::template Outputs<Value> {
  operator Value() const { return std::get<0>(this->fields()); }
};

struct PlanOptions {
  /// Use this engine alone, or these in this order, as in "hopper, cuda".
  std::string engine{};
  /// Choose among these, in order, instead of `builtin_engines()`.
  std::optional<std::span<const Engine>> engines{};
  /// Plan for this device instead of asking the one that holds the tensors.
  std::optional<DeviceInfo> device{};
  /// Leave out the plans that need more workspace than this.
  std::optional<int64_t> max_workspace_bytes{};
  /// Use the kernels that an earlier plan's `choice()` names.
  std::string choice{};
};

namespace detail {
struct GraphData;
}

class Graph {
 public:
  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  /// A tensor that the caller binds under `name`. All inputs are on one device.
  Value input(std::string_view name, const TensorSpec& spec);

  /// Checks the inputs and appends a node. If it throws, the graph is unchanged.
  template <OpDeclaration O>
  Results<O> add(const O& op, const typename O::template Inputs<Value>& inputs) {
    const std::vector<Value> outputs = add(Op(op), detail::list_fields<Value>(inputs));
    return detail::make_fields<Results<O>>([&](int i) { return outputs[i]; });
  }
  /// The same, given only the op's first input.
  template <OpDeclaration O, std::convertible_to<Value> First>
  Results<O> add(const O& op, const First& first) {
    return add(op, typename O::template Inputs<Value>{static_cast<Value>(first)});
  }
  /// The same for an op chosen at run time: one value for each of its input names, and one back for each output name.
  std::vector<Value> add(const Op& op, std::span<const Value> inputs);

  /// Other elements of the tensor that `base` is part of, with no copy. `offset` is in elements from base's first.
  Value view(Value base, const Dims& shape, const Dims& strides, int64_t offset = 0);

  /// Joins results along an axis with no copy: their ops write straight into their parts of it. Each part is the whole
  /// result of an op, as it is or reshaped by a view, and has no other view and no output name yet.
  Value concatenate(std::span<const Value> parts, int axis);
  Value concatenate(std::initializer_list<Value> parts, int axis) {
    return concatenate(std::span(parts.begin(), parts.size()), axis);
  }

  /// Has an op's result written to memory that the caller binds under `name`. Other results may never reach memory.
  void output(std::string_view name, Value value);
  /// The same, with the strides and alignment of `layout`.
  void output(std::string_view name, Value value, const TensorSpec& layout);

  TensorSpec spec(Value value) const;

  /// The preferred plan. Throws `NotSupported`, with every engine's reason, if there is none.
  Plan plan(const PlanOptions& options = {}) const&;
  /// The same, but faster, since it takes the graph's ops instead of copying them.
  Plan plan(const PlanOptions& options = {}) &&;
  /// Up to `limit` plans, the preferred one first. Empty if there is none.
  std::vector<Plan> candidates(const PlanOptions& options = {}, int limit = 32) const;
  /// What `plan` would throw as `NotSupported`, or an empty string if it would succeed.
  std::string why_unsupported(const PlanOptions& options = {}) const;

 private:
  int index_of(Value value) const;

  std::unique_ptr<detail::GraphData> data_;
};

}  // namespace verglas
