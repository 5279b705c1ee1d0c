#include "ops/matmul/work.h"

#include <cmath>

#include "verglas/ops/route.h"

namespace verglas::matmul {
namespace {

TensorView view_of(const TensorView& view) { return view; }

TensorView view_of(const Operand& operand) {
  TensorView view;
  if (operand.stored) static_cast<TensorSpec&>(view) = operand;
  return view;
}

// Adds one node after another to a `Work`. `Source` is a `Problem` or a `Call`.
template <class Source>
class Reader {
 public:
  explicit Reader(const Source& source) : source_(source) {}

  Work read(std::span<const Op> ops) && {
    for (const Op& op : ops) {
      try_as<GroupedMatmul, Matmul, GroupedMatmulWgrad, Glu, GluBackward, Hadamard, Quantize, Dequantize, Combine>(op);
      ++node_;
    }
    return work_;
  }

 private:
  template <class O>
  using In = typename O::template Inputs<TensorView>;
  template <class O>
  using Out = typename O::template Outputs<TensorView>;

  template <class Views, class Operands>
  static Views views(const Operands& operands) {
    return std::apply([](const auto&... operand) { return Views{view_of(operand)...}; }, operands.fields());
  }

  template <class... O>
  void try_as(const Op& op) {
    ((op.name() == O::kName ? add(op.as<O>(), views<In<O>>(source_.template inputs<O>(node_)),
                                  views<Out<O>>(source_.template outputs<O>(node_)))
                            : void()),
     ...);
  }

  bool is_first() const { return node_ == (gathered_ ? 1 : 0); }

  void start(const Matrix& source, const TensorView& offsets, Axis axis = Axis::features) {
    if (!is_first()) return;
    epilogue_ = {
        .dtype = source.dtype, .batch = source.batch, .rows = source.rows, .width = source.columns, .source = source};
    work_.offsets = offsets;
    work_.axis = axis;
  }

  void start(const Gemm& gemm, const TensorView& offsets, const TensorView& y) {
    work_.gemm = gemm;
    work_.offsets = offsets;
    epilogue_ = {.dtype = y.dtype,
                 .batch = gemm.is_wgrad ? gemm.experts : 1,
                 .rows = gemm.rows(),
                 .width = gemm.b.rows,
                 .copy = matrix_of({y})};
  }

  void pad(int block, const TensorView& padded_offsets) {
    if (!is_first() || work_.axis != Axis::tokens) return;
    work_.padding = block;
    work_.padded_offsets = padded_offsets;
    epilogue_.width = padded_rows(work_.source_tokens(), work_.offsets ? work_.experts() : 0, block);
  }

  template <class O>
  void add_gemm(const O& op, const In<O>& in, const Parts& w, const TensorView& offsets, const TensorView& x_rows,
                const TensorView& y) {
    const Matrix b = matrix_of(w, op.w_format);
    TensorView bias = in.bias;
    if (bias.rank() == 1) {
      bias.shape = {1, bias.shape[0]};
      bias.strides = {0, bias.strides[0]};
    }
    const Gemm gemm{.a = matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format),
                    .b = b,
                    .a_tokens = x_rows,
                    .experts = b.batch,
                    .prob = in.prob,
                    .alpha = in.alpha,
                    .row_scale = in.row_scale,
                    .bias = bias,
                    .bias_scale = in.bias_scale};
    start(gemm, offsets, y);
  }

  void add(const GroupedMatmul& op, const In<GroupedMatmul>& in, const Out<GroupedMatmul>& out) {
    add_gemm(op, in, {in.w, in.w_scales, in.w_norm, in.w_zeros, in.w_pointers, in.w_scale_pointers}, in.offsets,
             in.x_rows, out.y);
  }

  void add(const Matmul& op, const In<Matmul>& in, const Out<Matmul>& out) {
    add_gemm(op, in, {in.w, in.w_scales, in.w_norm, in.w_zeros}, {}, {}, out.y);
  }

  void add(const GroupedMatmulWgrad& op, const In<GroupedMatmulWgrad>& in, const Out<GroupedMatmulWgrad>& out) {
    const TensorView& dw = in.accumulator ? in.accumulator : out.dw;
    start({.a = matrix_of({in.dy, in.dy_scales, in.dy_norm}, op.dy_format, Axis::tokens),
           .b = matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format, Axis::tokens),
           .a_tokens = in.dy_rows,
           .b_tokens = in.x_rows,
           .experts = in.offsets ? in.offsets.shape[0] : 1,
           .is_wgrad = true,
           .accumulates = static_cast<bool>(in.accumulator),
           .alpha = in.alpha},
          in.offsets, dw);
  }

  void add(const Glu& op, const In<Glu>& in, const Out<Glu>& out) {
    start(matrix_of({in.c}), in.offsets);
    epilogue_.glu = GluPass::forward;
    epilogue_.options = glu_options(op);
    if (epilogue_.halves_width()) epilogue_.width /= 2;
    epilogue_.activated = matrix_of({out.y});
    work_.prob = in.prob;
  }

  void add(const GluBackward& op, const In<GluBackward>& in, const Out<GluBackward>& out) {
    start(matrix_of({in.d_y}), in.offsets);
    epilogue_.glu = GluPass::backward;
    epilogue_.options = glu_options(op);
    epilogue_.activated = matrix_of({out.y});
    epilogue_.c = matrix_of({in.c});
    epilogue_.dc = matrix_of({out.d_c});
    work_.prob = in.prob;
    work_.dprob = out.d_prob;
    work_.dbias = out.d_bias;
  }

  void add(const Hadamard& op, const In<Hadamard>& in, const Out<Hadamard>& out) {
    start(matrix_of({in.x}, Format::none, op.axis), in.offsets, op.axis);
    pad(static_cast<int>(std::max(op.size, op.pad_to.value_or(0))), out.padded_offsets);
    epilogue_.hadamard = static_cast<int>(op.size);
    epilogue_.hadamard_factor = static_cast<float>(1 / std::sqrt(op.size));
    epilogue_.rotated = matrix_of({out.y}, Format::none, op.axis);
    work_.signs = in.signs;
  }

  void add(const Quantize& op, const In<Quantize>& in, const Out<Quantize>& out) {
    start(matrix_of({gathered_ ? gathered_ : in.x}, Format::none, op.axis), in.offsets, op.axis);
    pad(encoding_of(op.format).block(), out.padded_offsets);
    epilogue_.quantized = matrix_of({out.data, out.scales, out.norm ? out.norm : in.norm}, op.format, op.axis);
    work_.scales = out.scales;
    work_.found_norm = out.norm;
  }

  void add(const Dequantize& op, const In<Dequantize>& in, const Out<Dequantize>& out) {
    start(matrix_of({in.data, in.scales, in.norm, in.zeros}, op.format, op.axis), {}, op.axis);
    epilogue_.dtype = op.out_dtype;
    epilogue_.copy = matrix_of({out.y}, Format::none, op.axis);
  }

  // Only as the gather before `Quantize` along tokens.
  void add(const Combine& /*op*/, const In<Combine>& in, const Out<Combine>& /*out*/) {
    work_.source_rows = in.rows;
    gathered_ = in.x;
  }

  const Source& source_;
  TensorView gathered_;
  int node_ = 0;
  Work work_;
  EpilogueOps& epilogue_ = work_.epilogue;
};

}  // namespace

Chain::Chain(const Problem& problem) {
  for (const Node& node : problem.nodes) ops_.push_back(node.op);
  planned_ = Reader(problem).read(ops_);
  // A GEMM that is not stored has no view to tell its dtype.
  if (planned_.epilogue.dtype == DType::none) planned_.epilogue.dtype = problem.nodes[0].outputs[0].dtype;
}

Work Chain::bind(const Call& call) const {
  Work work = Reader(call).read(ops_);
  work.epilogue.dtype = planned_.epilogue.dtype;
  return work;
}

}  // namespace verglas::matmul
