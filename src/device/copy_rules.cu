#include "core/extent.h"
#include "core/text.h"
#include "device/copy_rules.h"
#include "device/vector.cuh"
#include "ops/conv/sizes.h"
#include "verglas/ops/delta_rule.h"
#include "verglas/ops/glu.h"
#include "verglas/ops/hadamard.h"
#include "verglas/ops/mamba2.h"
#include "verglas/ops/matmul.h"
#include "verglas/ops/matmul_backward.h"
#include "verglas/ops/rms_norm.h"
#include "verglas/ops/route.h"

namespace verglas::gpu {
namespace {

// A smaller tensor is read in any layout in about the time that one more launch takes.
constexpr int64_t kLeastPayingElements = 1 << 16;

// What the kernels of an op need for their full speed. Each includes those before it.
enum class Wants : uint8_t {
  // A stride of 1, or 0, along a row.
  adjacent_elements,
  // A stride of 1, and rows that start on multiples of 16 bytes.
  aligned_rows,
  // Rows that do not share memory. A GEMM reads each many times, which would queue at a few slices of the L2 cache.
  distinct_rows,
};

struct Activations {
  std::string_view op, names;
  Wants wants = Wants::aligned_rows;
};

constexpr std::string_view kDeltaNames = "q, k, v, g, b, w, d_o", kMambaNames = "x, B, C, z, d_y";

constexpr Activations kActivations[] = {{DeltaRule::kName, kDeltaNames},
                                        {DeltaRuleBackward::kName, kDeltaNames},
                                        {DeltaRuleSummary::kName, kDeltaNames},
                                        {DeltaRuleSummaryBackward::kName, kDeltaNames},
                                        {Mamba2::kName, kMambaNames},
                                        {Mamba2Backward::kName, kMambaNames},
                                        {Mamba2Summary::kName, kMambaNames},
                                        {Mamba2SummaryBackward::kName, kMambaNames},
                                        {CausalConv1d::kName, "x"},
                                        {CausalConv1dBackward::kName, "x, d_y"},
                                        {B2bCausalConv1d::kName, "x", Wants::adjacent_elements},
                                        {B2bCausalConv1dBackward::kName, "x, d_y", Wants::adjacent_elements},
                                        {RmsNorm::kName, "x, gate, residual"},
                                        {RmsNormBackward::kName, "x, gate, d_y, d_sum"},
                                        {GroupedMatmul::kName, "x", Wants::distinct_rows},
                                        {Matmul::kName, "x", Wants::distinct_rows},
                                        {GroupedMatmulWgrad::kName, "dy, x", Wants::distinct_rows},
                                        {Glu::kName, "c", Wants::adjacent_elements},
                                        {GluBackward::kName, "d_y, c", Wants::adjacent_elements},
                                        {Hadamard::kName, "x", Wants::adjacent_elements},
                                        {Combine::kName, "x", Wants::adjacent_elements},
                                        {RouteBackward::kName, "d_y", Wants::adjacent_elements},
                                        {ScaleRows::kName, "x, other", Wants::adjacent_elements},
                                        {MatmulFactorsBackward::kName, "dgrad, x, d_y", Wants::adjacent_elements}};

const Activations* activations_with(const Node& node, const Operand& input) {
  const auto* found = std::ranges::find(kActivations, node.op.name(), &Activations::op);
  if (found == std::end(kActivations)) return nullptr;
  return has_name(found->names, input.name) ? found : nullptr;
}

// Every kernel reads a gate with one value for each head by element. Block-scaled data has bytes for elements.
bool has_float_rows(const Operand& input) {
  return size_of(input.dtype) > 1 && (input.name != "g" || input.rank() == 4);
}

// Whether the op gathers fewer rows than the input has. It may then be a table far larger than the work.
bool is_sparsely_gathered(const Node& node, const Operand& input) {
  const auto rows = std::ranges::find(node.inputs, std::string(input.name) + "_rows", &Operand::name);
  return rows != node.inputs.end() && *rows && rows->shape[0] < input.shape[0];
}

// A convolution runs in the memory order of its result.
bool runs_along_time(const Node& node) {
  const std::string_view op = node.op.name();
  return (op == CausalConv1d::kName || op == CausalConv1dBackward::kName) && conv::is_time_contiguous(node.outputs[0]);
}

TensorSpec dense_along(int axis, const TensorSpec& x) {
  Dims shape = x.shape;
  std::swap(shape[axis], shape[-1]);
  TensorSpec dense = TensorSpec::contiguous(x.dtype, shape, x.device);
  dense.shape = x.shape;
  std::swap(dense.strides[axis], dense.strides[-1]);
  return dense;
}

bool lacks(Wants wants, const TensorSpec& x, const TensorSpec& dense) {
  const int last = x.rank() - 1;
  if (x.shape[last] > 1 && x.strides[last] != 0 && x.strides[last] != 1) return true;
  if (wants >= Wants::aligned_rows && starts_on_vectors(dense, last) && !starts_on_vectors(x, last)) return true;
  return wants == Wants::distinct_rows && x.strides[0] == 0;
}

}  // namespace

std::optional<CopyRule> copy_rule(const Node& node, const Operand& input) {
  if (!input || input.rank() == 0 || input.elements() == 0) return {};
  const bool along_time = input.rank() == 3 && runs_along_time(node);
  if (!along_time && input.is_contiguous() && input.alignment >= kVectorBytes) return {};
  const int axis = along_time ? 1 : input.rank() - 1;
  const TensorSpec dense = dense_along(axis, input);
  if (same_layout(input, dense) && input.alignment >= kVectorBytes) return {};
  const Activations* activations = activations_with(node, input);
  if (activations == nullptr || !has_float_rows(input) || is_sparsely_gathered(node, input)) return {};

  // Along time, the convolution's kernels find the aligned part of each line themselves.
  const bool is_slow = along_time ? input.strides[axis] != 1 : lacks(activations->wants, input, dense);
  return CopyRule{dense, is_slow && input.elements() >= kLeastPayingElements};
}

}  // namespace verglas::gpu
