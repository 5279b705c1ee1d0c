// A whole mixture-of-experts layer for few tokens, as one step of a plan. kernel.cuh describes its two launches.
#include "core/text.h"
#include "engines/hopper/engine.h"
#include "engines/hopper/moe/params.cuh"
#include "host/workspace_allocator.h"
#include "verglas/ops/route.h"

namespace verglas::hopper {
namespace {

using namespace few_tokens;

// The positions of the ops in the chain that `Moe` expands into. A GEMM may follow the quantisation of its x.
struct LayerChain {
  bool quantizes_x, quantizes_h;

  int up() const { return 1 + quantizes_x; }
  int glu() const { return up() + 1; }
  int down() const { return glu() + 1 + quantizes_h; }
  int combine() const { return down() + 1; }

  std::vector<std::string_view> ops() const {
    std::vector ops{Route::kName, GroupedMatmul::kName, Glu::kName, GroupedMatmul::kName, Combine::kName};
    if (quantizes_h) ops.insert(ops.begin() + 3, Quantize::kName);
    if (quantizes_x) ops.insert(ops.begin() + 1, Quantize::kName);
    return ops;
  }
};

// With more, separate kernels are faster. They have larger tiles, but take longer to dequantise four bits.
int64_t most_choices(int64_t experts, Format format) {
  return std::clamp<int64_t>((encoding_of(format).packing() == 0 ? 3 : 4) * experts, 32, kMostChoices);
}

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
class LayerReader {
 public:
  LayerReader(const Problem& problem, const LayerChain& chain)
      : chain_(chain),
        formats_{problem.op<GroupedMatmul>(chain.up()).w_format, problem.op<GroupedMatmul>(chain.down()).w_format},
        options_(glu_options(problem.op<Glu>(chain.glu()))) {}

  template <class Source>
  Passes passes(const Source& source, WorkspaceAllocator& allocator) const {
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
    const Layer layer{.experts = {view(choices.topk_indices), up.b.batch},
                      .weights = gpu::Tensor<2>(view(choices.topk_weights)),
                      .tokens = static_cast<int>(x.rows),
                      .top_k = static_cast<int>(choices.topk_indices.shape[1]),
                      .top_k_reciprocal = static_cast<uint32_t>(blocks_of(1 << 20, choices.topk_indices.shape[1])),
                      .y = matrix_of({view(source.template outputs<Combine>(chain_.combine()).y)}),
                      .arrivals = allocator.allocate<int>(x.rows * down.b.rows / kSegmentColumns),
                      .segments = static_cast<int>(down.b.rows / kSegmentColumns)};
    const auto pass = [&](const Matrix& from, const Gemm& p, const Matrix& to, bool is_up, bool quantizes) {
      return Params{from,      p.b,      to,   gpu::Tensor<2>(p.bias), gemm::unpacking_gain(p.b, x.dtype), is_up,
                    quantizes, options_, layer};
    };
    return {pass(x, up, h, true, chain_.quantizes_x), pass(h, down, by_row, false, chain_.quantizes_h)};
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
};

std::string why_unfit(const Params& pass) {
  if (std::string reason = gemm::why_unfit(pass.x, pass.w); !reason.empty()) return reason;
  if (gemm::row_bytes(pass.w) % 16 != 0) return "it needs rows of w that are a multiple of 16 bytes long";
  if (pass.w.rows * pass.w.row_stride > UINT32_MAX) return "it needs experts that span under 4 GiB";
  if (pass.quantizes_x && pass.w.encoding.block() != 128)
    return "beside a quantised x it needs blocks that are 128 long";
  if (pass.y.columns % 8 != 0 || !pass.layer.y.dense_rows)
    return "it needs results whose rows are contiguous, aligned to 16 bytes and a multiple of 8 long";
  return {};
}

Decision configure(const Problem& problem, const LayerChain& chain) {
  const int64_t rows = problem.inputs<Route>().topk_indices.elements();
  const int64_t most = most_choices(problem.op<Route>().experts, problem.op<GroupedMatmul>(chain.up()).w_format);
  if (rows == 0 || rows > most) return refuse("it takes 1 to ", most, " choices, and there are ", rows);
  if (!is_layer(problem, chain)) return refuse("the ops are not connected as those of moe are");
  const LayerReader reader(problem, chain);
  WorkspaceAllocator measure;
  Passes planned = reader.passes(problem, measure);
  for (const Params& pass : planned) {
    if (std::string reason = why_unfit(pass); !reason.empty()) return Refusal{reason};
  }
  if (std::string reason = partition(planned, problem.device.processors); !reason.empty()) return Refusal{reason};
  const auto run = [reader, up = planned[0].partition, down = planned[1].partition](const Call& call) {
    WorkspaceAllocator allocator(call.workspace());
    for (Params& pass : reader.passes(call, allocator)) {
      pass.partition = pass.is_up ? up : down;
      launch(pass, call);
    }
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
