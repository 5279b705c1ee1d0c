// A whole mixture-of-experts layer for few tokens, in two launches of the mixed-input GEMM kernel. Both sort the
// choices themselves. The first applies the activation, and the second ends with the weighted sum.
#include "core/text.h"
#include "engines/hopper/engine.h"
#include "engines/hopper/matmul/mixed_input/params.cuh"
#include "verglas/ops/route.h"

namespace verglas::hopper {
namespace {

using namespace mixed_input;

// The positions of the ops in the chain that `Moe` expands into. A GEMM may follow the quantisation of its x.
struct LayerChain {
  bool quantizes_x, quantizes_h;

  int up() const { return 1 + quantizes_x; }
  int glu() const { return up() + 1; }
  int down() const { return glu() + 1 + quantizes_h; }
  int combine() const { return down() + 1; }

  // With more, separate kernels are faster. They have larger tiles, and quantise each row only once.
  int64_t most_choices(int64_t experts) const {
    return std::clamp<int64_t>(quantizes_x || quantizes_h ? experts / 2 : 2 * experts, 32, kMostChoices);
  }

  std::vector<std::string_view> ops() const {
    std::vector ops{Route::kName, GroupedMatmul::kName, Glu::kName, GroupedMatmul::kName, Combine::kName};
    if (quantizes_h) ops.insert(ops.begin() + 3, Quantize::kName);
    if (quantizes_x) ops.insert(ops.begin() + 1, Quantize::kName);
    return ops;
  }
};

bool is_same_or_both_absent(const Operand& a, const Operand& b) { return a ? b && same_value(a, b) : !b; }

// The float tensor that the GEMM at `node` multiplies, or an absent one if it is not quantised as `Moe` does it.
Operand float_x(const Problem& problem, int node, bool is_quantized) {
  const auto in = problem.inputs<GroupedMatmul>(node);
  const Format format = problem.op<GroupedMatmul>(node).x_format;
  if (!is_quantized) return format == Format::none ? in.x : Operand{};
  const auto source = problem.inputs<Quantize>(node - 1);
  const auto result = problem.outputs<Quantize>(node - 1);
  const Quantize& op = problem.op<Quantize>(node - 1);
  const bool is_fp8 = format == Format::fp8_block && op.format == format && op.axis == Axis::features &&
                      problem.op<GroupedMatmul>(node).w_format == format;
  return is_fp8 && !source.offsets && same_value(in.x, result.data) && same_value(in.x_scales, result.scales)
             ? source.x
             : Operand{};
}

// Whether the nodes are connected as `Moe` connects them, and have no operands that it lacks.
bool is_layer(const Problem& problem, const LayerChain& chain) {
  const auto routed = problem.outputs<Route>();
  const auto up = problem.inputs<GroupedMatmul>(chain.up()), down = problem.inputs<GroupedMatmul>(chain.down());
  const auto glu = problem.inputs<Glu>(chain.glu());
  const auto combine = problem.inputs<Combine>(chain.combine());
  const Operand x = float_x(problem, chain.up(), chain.quantizes_x), absent;
  const Operand c = problem.outputs<GroupedMatmul>(chain.up()).y, rows = problem.outputs<GroupedMatmul>(chain.down()).y;
  const std::pair<Operand, Operand> links[] = {
      {up.x_rows, routed.tokens},
      {up.bias_scale, absent},
      {glu.c, c},
      {glu.prob, routed.prob},
      {glu.offsets, routed.offsets},
      {float_x(problem, chain.down(), chain.quantizes_h), problem.outputs<Glu>(chain.glu()).y},
      {down.x_rows, absent},
      {down.bias_scale, down.bias ? routed.prob : absent},
      {combine.x, rows},
      {combine.rows, routed.rows}};
  const auto is_plain = [&](const GroupedMatmul::Inputs<Operand>& in) {
    const auto is_given = [](const Operand& operand) { return !operand || operand.stored; };
    return same_value(in.offsets, routed.offsets) && !in.w_pointers && !in.prob && !in.alpha && !in.row_scale &&
           std::ranges::all_of(std::array{in.w, in.w_scales, in.w_norm, in.w_zeros, in.bias}, is_given);
  };
  return x && x.stored && routed.prob && x.shape[0] == routed.rows.shape[0] && c.dtype == x.dtype &&
         rows.dtype == x.dtype && is_plain(up) && is_plain(down) &&
         std::ranges::all_of(links, [](const auto& link) { return is_same_or_both_absent(link.first, link.second); });
}

// The arguments of both launches. `Source` is a `Problem`, whose addresses are null, or a `Call`.
class Passes {
 public:
  Passes(const Problem& problem, const LayerChain& chain)
      : chain_(chain),
        formats_{problem.op<GroupedMatmul>(chain.up()).w_format, problem.op<GroupedMatmul>(chain.down()).w_format},
        options_(glu_options(problem.op<Glu>(chain.glu()))),
        processors_(problem.device.processors) {}

  template <class Source>
  std::array<Params, 2> params(const Source& source, WorkspaceAllocator& allocator) const {
    const auto choices = source.template inputs<Route>(0);
    const Matrix x = matrix_of({view(chain_.quantizes_x ? source.template inputs<Quantize>(1).x
                                                        : source.template inputs<GroupedMatmul>(1).x)});
    const Gemm up = gemm_at(source, chain_.up(), formats_[0]), down = gemm_at(source, chain_.down(), formats_[1]);
    const int64_t rows = choices.topk_indices.elements();
    const auto scratch = [&](int64_t columns) {
      Matrix m = dense_matrix(nullptr, x.dtype, 1, rows, columns);
      m.data = allocator.allocate<std::byte>(rows * m.row_stride);
      return m;
    };
    const Matrix h = scratch(down.b.columns), by_row = scratch(down.b.rows);
    const auto linear = [&](const Gemm& p) { return Linear(p, gemm::unpacking_gain(p.b, x.dtype)); };
    std::array passes{Params{x, up.b, h, linear(up), true, options_, chain_.quantizes_x, Pass::up},
                      Params{h, down.b, by_row, linear(down), false, {}, chain_.quantizes_h, Pass::down}};
    Layer layer{.experts = {view(choices.topk_indices), up.b.batch},
                .weights = gpu::Tensor<2>(view(choices.topk_weights)),
                .tokens = static_cast<int>(x.rows),
                .top_k = static_cast<int>(choices.topk_indices.shape[1]),
                .y = matrix_of({view(source.template outputs<Combine>(chain_.combine()).y)})};
    layer.top_k_reciprocal = blocks_of(1 << 20, layer.top_k);
    for (Params& pass : passes) pass.partition = partition_of(pass, rows, processors_);
    layer.arrival_count = layer.tokens * passes[1].partition.column_tiles;
    layer.arrivals = allocator.allocate<int>(layer.arrival_count * 2);
    passes[0].layer = passes[1].layer = layer;
    return passes;
  }

 private:
  static TensorView view(const TensorView& x) { return x; }
  static TensorView view(const Operand& x) {
    TensorView planned;
    static_cast<TensorSpec&>(planned) = x;
    return planned;
  }

  template <class Source>
  static Gemm gemm_at(const Source& source, int node, Format format) {
    const auto in = source.template inputs<GroupedMatmul>(node);
    return {.b = matrix_of({view(in.w), view(in.w_scales), view(in.w_norm), view(in.w_zeros)}, format),
            .bias = view(in.bias)};
  }

  LayerChain chain_;
  std::array<Format, 2> formats_;
  GluOptions options_;
  int processors_;
};

Decision configure(const Problem& problem, const LayerChain& chain) {
  const int64_t rows = problem.inputs<Route>().topk_indices.elements();
  const int64_t most = chain.most_choices(problem.op<Route>().experts);
  if (rows == 0 || rows > most) return refuse("it takes 1 to ", most, " choices, and there are ", rows);
  if (!is_layer(problem, chain)) return refuse("the ops are not connected as those of moe are");
  const Passes passes(problem, chain);
  WorkspaceAllocator measure;
  for (const Params& pass : passes.params(problem, measure)) {
    if (std::string reason = why_unfit(pass.x, pass.w); !reason.empty()) return Refusal{reason};
    if (pass.y.columns % 8 != 0 || !pass.layer.y.dense_rows)
      return refuse("it needs results whose rows are contiguous, aligned to 16 bytes and a multiple of 8 long");
  }
  const auto run = [passes](const Call& call) {
    WorkspaceAllocator allocator(call.workspace());
    for (const Params& pass : passes.params(call, allocator)) launch(pass, call);
  };
  return Launch{run, measure.bytes(), "two launches for few tokens"};
}

}  // namespace

void add_moe(std::vector<Kernel>& kernels) {
  for (const LayerChain chain :
       {LayerChain{false, false}, LayerChain{true, false}, LayerChain{false, true}, LayerChain{true, true}}) {
    kernels.push_back(
        {join(chain.ops(), "+"), chain.ops(), [chain](const Problem& problem) { return configure(problem, chain); }});
  }
}

}  // namespace verglas::hopper
