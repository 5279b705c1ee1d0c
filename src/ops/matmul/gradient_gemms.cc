#include "ops/matmul/gradient_gemms.h"

#include "ops/matmul/formats.h"
#include "ops/views.h"
#include "verglas/ops/route.h"

namespace verglas::matmul {
namespace {

// Blocks along tokens follow the order of the GEMM's rows, so the gather cannot be left to its loads.
Results<Quantize> quantize_tokens(Graph& graph, Value x, Value rows, Value offsets, Format format) {
  const Value gathered = rows ? graph.add(Combine{}, {x, as_column(graph, rows)}).y : x;
  return graph.add(Quantize{.format = format, .axis = Axis::tokens}, {.x = gathered, .offsets = offsets});
}

}  // namespace

TensorSpec if_asked(bool asked, DType dtype, const Dims& shape, const Operand& beside) {
  return asked ? TensorSpec::contiguous(dtype, shape, beside.device) : TensorSpec{};
}

void check_dgrad_format(Format format, const Operand& d_y) {
  require(encoding_of(format).packing() == 0 || d_y.shape[1] % 2 == 0, d_y.name, " has ", d_y.shape[1],
          " columns, but a 4-bit dgrad_format needs an even number");
}

Value values_of(Graph& graph, const Encoded<Value>& x, DType dtype) {
  return x.format == Format::none ? x.data
                                  : graph.add(Dequantize{x.format, dtype}, {x.data, x.scales, x.norm, x.zeros}).y;
}

Value add_dgrad(Graph& graph, GroupedMatmul::Inputs<Value> in, Format format, DType out_dtype) {
  in.w = transposed(graph, in.w);
  if (format != Format::none) {
    // The offsets keep the rows past the last one out of the norm. They do not apply before a gather.
    const auto w = graph.add(Quantize{.format = format}, in.w);
    const auto d_y = graph.add(Quantize{.format = format}, {.x = in.x, .offsets = in.x_rows ? Value{} : in.offsets});
    std::tie(in.w, in.w_scales, in.w_norm) = std::tie(w.data, w.scales, w.norm);
    std::tie(in.x, in.x_scales, in.x_norm) = std::tie(d_y.data, d_y.scales, d_y.norm);
  }
  return graph.add(GroupedMatmul{format, format, out_dtype}, in);
}

Value add_wgrad(Graph& graph, const GroupedMatmulWgrad::Inputs<Value>& in, Format format, DType out_dtype) {
  const GroupedMatmulWgrad gemm{format, format, out_dtype};
  if (format == Format::none) return graph.add(gemm, in);
  const auto dy = quantize_tokens(graph, in.dy, in.dy_rows, in.offsets, format);
  const auto x = quantize_tokens(graph, in.x, in.x_rows, in.offsets, format);
  return graph.add(gemm,
                   {dy.data, x.data, x.padded_offsets, dy.scales, dy.norm, x.scales, x.norm, {}, {}, {}, in.alpha});
}

Value as_column(Graph& graph, Value x) {
  const TensorSpec spec = graph.spec(x);
  return graph.view(x, {spec.shape[0], 1}, {spec.strides[0], 1});
}

}  // namespace verglas::matmul
