#include "verglas/graph.h"

#include <algorithm>
#include <atomic>

#include "core/extent.h"
#include "core/graph_data.h"

namespace verglas {
namespace {

using detail::Buffer;
using detail::GraphData;

constexpr Operand kAbsent{};

Operand make_operand(const TensorSpec& spec, int buffer, int64_t offset = 0) {
  Operand operand;
  static_cast<TensorSpec&>(operand) = spec;
  operand.buffer = buffer;
  operand.offset = offset;
  return operand;
}

// Appends a buffer and the value that spans it, and returns that value's index.
int add_buffer(GraphData& graph, const Buffer& buffer) {
  graph.values.push_back(make_operand(buffer.spec, static_cast<int>(graph.buffers.size())));
  graph.buffers.push_back(buffer);
  return static_cast<int>(graph.values.size()) - 1;
}

int add_port(GraphData& graph, std::string_view name, const TensorSpec& spec, bool is_output) {
  require(std::ranges::find(graph.ports, name, &Port::name) == graph.ports.end(),
          "the graph already has a tensor named ", name);
  graph.ports.push_back({.name = std::string(name), .spec = spec, .is_output = is_output, .is_written = is_output});
  return static_cast<int>(graph.ports.size()) - 1;
}

// Applies `change` to a buffer's operands, wherever it is used.
void update_operands(GraphData& graph, int buffer, const auto& change) {
  const auto update = [&](std::vector<Operand>& operands) {
    for (Operand& operand : operands) {
      if (operand.buffer == buffer) change(operand);
    }
  };
  update(graph.values);
  for (Node& node : graph.nodes) {
    update(node.inputs);
    update(node.outputs);
  }
}

// A run compares the addresses of the graph's tensors. Views of one tensor can only be compared here.
void check_written(const Node& node, const Operand& written, std::span<const std::string_view> windows) {
  require(std::ranges::count(windows, written.name) > 0 || !may_overlap_itself(written), node.op.label(), ": ",
          written.name, " is written in place, so its elements must not overlap, but its strides are ",
          written.strides);
  for (const Operand& other : node.inputs) {
    if (&other == &written || other.buffer != written.buffer) continue;
    require(!may_overlap(written, other, other.offset - written.offset), node.op.label(), ": ", written.name,
            " is written in place, so it must not overlap ", other.name);
  }
}

// The strides of a dense tensor once each `run` of its elements starts `pitch` after the one before. Absent if an axis
// crosses from one run to the next.
std::optional<Dims> spread(const Operand& x, int64_t run, int64_t pitch) {
  Dims strides = TensorSpec::contiguous(x.dtype, x.shape).strides;
  for (int axis = 0; axis < x.rank() && x.elements() > 0; ++axis) {
    if (strides[axis] % run == 0) {
      strides[axis] = strides[axis] / run * pitch;
    } else if (run % (strides[axis] * x.shape[axis]) != 0) {
      return {};
    }
  }
  return strides;
}

// The elements of a part that stay adjacent when it is joined along `axis`.
int64_t run_of(const TensorSpec& part, int axis) {
  return part.shape[axis] * TensorSpec::contiguous(part.dtype, part.shape).strides[axis];
}

bool can_be_joined(const GraphData& graph, const Operand& part, int axis) {
  const Buffer& buffer = graph.buffers[part.buffer];
  const auto is_reshaping = [&](const Operand& x) {
    return x.buffer != part.buffer ||
           (x.is_contiguous() && x.elements() == part.elements() && spread(x, run_of(part, axis), 0));
  };
  // The parts of an earlier concatenation are views of it, so it can be joined again only if it has one part.
  return buffer.producer >= 0 && buffer.port < 0 &&
         (!buffer.has_views || std::ranges::all_of(graph.values, is_reshaping));
}

// The dense tensor that `parts` make along `axis`.
TensorSpec joined_spec(std::span<const Operand> parts, int axis) {
  const Operand& first = parts.front();
  Dims shape = first.shape;
  for (const Operand& part : parts.subspan(1)) {
    require<InvalidDType>(part.dtype == first.dtype, "concatenate: the parts have dtypes ", first.dtype, " and ",
                          part.dtype);
    Dims expected = first.shape;
    if (part.rank() == first.rank()) expected[axis] = part.shape[axis];
    require(part.shape == expected, "concatenate: the parts have shapes ", first.shape, " and ", part.shape,
            ", which may differ only along axis ", axis);
    require(!__builtin_add_overflow(shape[axis], part.shape[axis], &shape[axis]),
            "concatenate: the result is too large");
  }
  return TensorSpec::contiguous(first.dtype, shape, first.device);
}

}  // namespace

Device GraphData::device() const {
  require(!nodes.empty() && !ports.empty(), "the graph has no ops");
  for (const Port& port : ports) {
    require(port.spec.device == ports[0].spec.device, port.name, " is on ", port.spec.device, ", but ", ports[0].name,
            " is on ", ports[0].spec.device, "; all tensors of a graph must be on one device");
  }
  return ports[0].spec.device;
}

Graph::Graph() : data_(std::make_unique<GraphData>()) {
  static std::atomic<uint64_t> count = 0;
  data_->id = ++count;
  // Enough for most single calls, whose graphs are built anew for each shape.
  constexpr int kUsualValues = 32;
  data_->ports.reserve(kUsualValues);
  data_->buffers.reserve(kUsualValues);
  data_->values.reserve(2 * kUsualValues);
  data_->nodes.reserve(kUsualValues / 4);
}

Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

int Graph::index_of(Value value) const {
  require(static_cast<bool>(value), "the value is absent");
  require(value.graph_ == data_->id, "the value belongs to another graph");
  return value.index_;
}

TensorSpec Graph::spec(Value value) const { return data_->values[index_of(value)]; }

Value Graph::input(std::string_view name, const TensorSpec& spec) {
  check_spec(name, spec);
  return {data_->id, add_buffer(*data_, {.spec = spec, .port = add_port(*data_, name, spec, false)})};
}

std::vector<Value> Graph::add(const Op& op, std::span<const Value> inputs) {
  require(inputs.size() == op.input_names().size(), op.label(), ": ", inputs.size(), " inputs were given, but it has ",
          op.input_names().size());
  const int input_count = static_cast<int>(inputs.size());
  Node node{.op = op, .inputs = {}, .outputs = {}};
  node.inputs.reserve(input_count);
  for (int i = 0; i < input_count; ++i) {
    Operand& input = node.inputs.emplace_back(inputs[i] ? data_->values[index_of(inputs[i])] : kAbsent);
    input.name = op.input_names()[i];
  }
  for (int i = 0; i < input_count; ++i) {
    if (inputs[i] && op.writes(i)) check_written(node, node.inputs[i], op.schema_->windows);
  }
  const std::vector<TensorSpec> specs = op.infer(node.inputs);
  if (op.schema_->expand != nullptr) {
    GraphData before = *data_;
    try {
      return op.schema_->expand(op.options_, *this, inputs.data());
    } catch (...) {
      *data_ = std::move(before);
      throw;
    }
  }

  const int position = static_cast<int>(data_->nodes.size());
  for (int i = 0; i < input_count; ++i) {
    if (!inputs[i]) continue;
    Buffer& buffer = data_->buffers[node.inputs[i].buffer];
    buffer.last_use = position;
    if (op.writes(i) && buffer.port >= 0) data_->ports[buffer.port].is_written = true;
  }
  std::vector<Value> results(specs.size());
  node.outputs.assign(specs.size(), kAbsent);
  for (size_t i = 0; i < specs.size(); ++i) {
    if (specs[i]) {
      results[i] = {data_->id, add_buffer(*data_, {.spec = specs[i], .producer = position, .last_use = position})};
      node.outputs[i] = data_->values.back();
    }
    node.outputs[i].name = op.output_names()[i];
  }
  data_->nodes.push_back(std::move(node));
  return results;
}

Value Graph::view(Value base, const Dims& shape, const Dims& strides, int64_t offset) {
  const Operand from = data_->values[index_of(base)];
  Buffer& buffer = data_->buffers[from.buffer];
  TensorSpec spec{.dtype = from.dtype, .shape = shape, .strides = strides, .device = from.device};
  check_spec("the view", spec);
  const Extent whole = extent_of(buffer.spec);
  const Extent part = extent_of(spec);
  if (part.bytes() == 0) offset = 0;
  const int64_t start = from.offset + std::clamp(offset, -whole.bytes(), whole.bytes()) * size_of(from.dtype);
  require(part.bytes() == 0 || (start + part.begin >= whole.begin && start + part.end <= whole.end), "a view of shape ",
          shape, ", strides ", strides, " and offset ", offset, " leaves its base, ", buffer.spec);
  spec.alignment = std::min(buffer.spec.alignment, alignment_of(start));
  buffer.has_views = true;
  data_->values.push_back(make_operand(spec, from.buffer, start));
  return {data_->id, static_cast<int>(data_->values.size()) - 1};
}

Value Graph::concatenate(std::span<const Value> parts, int axis) {
  require(!parts.empty(), "concatenate: there are no parts");
  Buffer whole{.spec = {}, .has_views = true, .is_joined = true};
  std::vector<Operand> operands;
  for (const Value part : parts) {
    const Operand& operand = data_->values[index_of(part)];
    require(-operand.rank() <= axis && axis < operand.rank(), "concatenate: axis is ", axis, ", but part ",
            operands.size(), " has ", operand.rank(), " axes");
    const bool is_repeated = std::ranges::count(operands, operand.buffer, &Operand::buffer) > 0;
    require(can_be_joined(*data_, operand, axis) && !is_repeated, "concatenate: part ", operands.size(),
            " must be the whole result of an op, not yet sliced, named as an output or concatenated");
    whole.producer = std::max(whole.producer, data_->buffers[operand.buffer].producer);
    whole.last_use = std::max(whole.last_use, data_->buffers[operand.buffer].last_use);
    operands.push_back(operand);
  }
  whole.spec = joined_spec(operands, axis);

  const int index = add_buffer(*data_, whole);
  int64_t offset = 0;
  for (const Operand& part : operands) {
    const int64_t run = run_of(part, axis), pitch = run_of(whole.spec, axis);
    update_operands(*data_, part.buffer, [&](Operand& x) {
      x.strides = spread(x, run, pitch).value_or(x.strides);
      x.buffer = data_->values[index].buffer;
      x.offset = x.elements() == 0 ? 0 : offset;
      x.alignment = alignment_of(x.offset);
    });
    offset += run * size_of(part.dtype);
  }
  return {data_->id, index};
}

void Graph::output(std::string_view name, Value value) { output(name, value, spec(value)); }

void Graph::output(std::string_view name, Value value, const TensorSpec& layout) {
  const Operand result = data_->values[index_of(value)];
  Buffer& buffer = data_->buffers[result.buffer];
  check_spec(name, layout);
  require(buffer.producer >= 0 && result.offset == 0 && same_layout(result, buffer.spec), "output ", name,
          " must be the whole result of an op, not an input or a view");
  require(buffer.port < 0, "output ", name, " is already an output under another name");
  require<InvalidDType>(layout.dtype == result.dtype, "output ", name, " has dtype ", layout.dtype,
                        ", but the op gives ", result.dtype);
  require(layout.shape == result.shape && layout.device == result.device, "output ", name, " is ", layout,
          ", but the op gives shape ", result.shape, " on ", result.device);
  require(!may_overlap_itself(layout), "output ", name, " has strides ", layout.strides,
          ", but its elements must not overlap");
  const bool as_inferred = same_layout(layout, result) && layout.alignment >= result.alignment;
  require(as_inferred || !buffer.has_views, "output ", name, " cannot change its layout once it has views");
  buffer.port = add_port(*data_, name, layout, true);
  if (as_inferred) return;
  buffer.spec = layout;
  update_operands(*data_, result.buffer, [&](TensorSpec& x) { x = layout; });
}

}  // namespace verglas
