// Which chains of ops one pass of `EpilogueOps` can run.
#include "core/text.h"
#include "ops/matmul/work.h"

namespace verglas::matmul {
namespace {

using Names = std::vector<std::string_view>;

const Operand& offsets_of(const Node& node) {
  static const Operand absent;
  const auto found = std::ranges::find(node.inputs, "offsets", &Operand::name);
  return found != node.inputs.end() ? *found : absent;
}

Axis axis_of(const Node& node) {
  if (node.op.name() == Hadamard::kName) return node.op.as<Hadamard>().axis;
  return node.op.name() == Quantize::kName ? node.op.as<Quantize>().axis : Axis::features;
}

bool made_within(const Operand& operand, std::span<const Node> nodes) {
  const auto makes = [&](const Node& node) {
    return std::ranges::count(node.outputs, operand.buffer, &Operand::buffer) > 0;
  };
  return operand && std::ranges::any_of(nodes, makes);
}

// Why the last of the nodes cannot join those before it, or an empty string.
std::string why_apart(std::span<const Node> nodes) {
  const Node &first = nodes.front(), &previous = nodes[nodes.size() - 2], &node = nodes.back();
  const std::string_view label = node.op.label();
  if (!same_value(node.inputs[0], previous.outputs[0])) {
    return concat(label, "'s ", node.inputs[0].name, " is not the whole result of ", previous.op.label());
  }
  for (const Operand& input : std::span(node.inputs).subspan(1)) {
    if (made_within(input, nodes)) return concat(label, "'s ", input.name, " is computed inside the chain");
  }
  if (axis_of(node) != axis_of(first)) return concat(label, " and ", first.op.label(), " run along different axes");

  const Operand& offsets = offsets_of(node);
  if (offsets && (axis_of(node) == Axis::tokens || !same_value(offsets, offsets_of(first)))) {
    return concat(label, " has other offsets than ", first.op.label());
  }
  if (node.op.name() == GluBackward::kName && !offsets && offsets_of(first)) {
    return concat(label, " lacks the offsets of ", first.op.label());
  }
  if (node.op.name() == Quantize::kName) {
    const FormatTraits encoding = encoding_of(node.op.as<Quantize>().format);
    if (encoding.has_norm && !node.inputs[1]) return "quantize has no norm, and finding it takes a pass over all of x";
    if (axis_of(node) == Axis::tokens && node.inputs[0].shape[0] % encoding.block() != 0) {
      return "hadamard's rows are not whole blocks of the format; set its pad_to";
    }
  }
  return {};
}

void add_chain(std::vector<Kernel>& kernels, const Names& chain, Configure configure) {
  const auto checked = [configure](const Problem& problem) -> Decision {
    for (size_t length = 2; length <= problem.nodes.size(); ++length) {
      if (std::string reason = why_apart(problem.nodes.first(length)); !reason.empty()) return Refusal{reason};
    }
    return configure(problem);
  };
  kernels.push_back({.name = join(chain, "+"), .chain = chain, .configure = checked, .stores_intermediates = true});
}

std::vector<Names> epilogue_chains() {
  constexpr std::string_view kGlu = Glu::kName, kHadamard = Hadamard::kName, kQuantize = Quantize::kName;
  return {{kGlu},
          {kHadamard},
          {kQuantize},
          {kGlu, kHadamard},
          {kGlu, kQuantize},
          {kHadamard, kQuantize},
          {kGlu, kHadamard, kQuantize},
          {GluBackward::kName}};
}

}  // namespace

void add_gemm_chains(std::vector<Kernel>& kernels, Configure configure) {
  add_chain(kernels, {GroupedMatmulWgrad::kName}, configure);
  for (const std::string_view gemm : {GroupedMatmul::kName, Matmul::kName}) {
    add_chain(kernels, {gemm}, configure);
    for (Names chain : epilogue_chains()) {
      chain.insert(chain.begin(), gemm);
      add_chain(kernels, chain, configure);
    }
  }
}

void add_epilogue_chains(std::vector<Kernel>& kernels, Configure configure) {
  add_chain(kernels, {Dequantize::kName}, configure);
  for (const Names& chain : epilogue_chains()) add_chain(kernels, chain, configure);
}

}  // namespace verglas::matmul
