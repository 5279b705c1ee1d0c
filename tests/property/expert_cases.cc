// Calls of the matmuls, the formats and the mixture of experts.
#include "matmul/support.h"
#include "property/cases.h"

namespace verglas::test {
namespace {

Format maybe_format(Draw& draw) { return draw.chance() ? Format::none : draw.enumerator<Format>(1); }

ScaleLayout layout_for(Draw& draw, Format format) {
  return format == Format::int4 ? ScaleLayout::row_major : draw.enumerator<ScaleLayout>();
}

// A size along the blocks of any format, if there is one.
int64_t depth(Draw& draw, bool blocked) { return blocked ? 128 * draw.integer(1, 2) : draw.size(72); }

template <class O>
Case product(Draw& draw) {
  constexpr bool kGrouped = std::is_same_v<O, GroupedMatmul>;
  const O op{.x_format = maybe_format(draw), .w_format = maybe_format(draw), .out_dtype = draw.floating()};
  const int64_t m = draw.count(40), n = draw.size(40), experts = kGrouped ? draw.integer(1, 4) : 1;
  const int64_t k = depth(draw, op.x_format != Format::none || op.w_format != Format::none);
  const DType dtype = draw.floating();
  const auto x = encoded(draw.normal(dtype, {m, k}), op.x_format, layout_for(draw, op.x_format));
  const auto w = encoded(draw.normal(dtype, kGrouped ? Dims{experts, n, k} : Dims{n, k}, 0.2), op.w_format);
  InputArrays<O> in{.x = x.data,
                    .w = w.data,
                    .x_scales = x.scales,
                    .x_norm = x.norm,
                    .w_scales = w.scales,
                    .w_norm = w.norm,
                    .prob = draw.maybe(draw.floats({m})),
                    .alpha = draw.maybe(draw.floats({experts})),
                    .row_scale = draw.maybe(draw.floats({m})),
                    .bias = draw.maybe(draw.floats(kGrouped ? Dims{experts, n} : Dims{n}))};
  if (in.bias) in.bias_scale = draw.maybe(draw.floats({m}));
  if constexpr (kGrouped) {
    in.offsets = draw.offsets(experts, m);
    if (op.x_format == Format::none) in.x_rows = draw.maybe(draw.indices({m}, -1, m));
  }
  return {op, in};
}

Case weight_gradient(Draw& draw) {
  const int64_t m = draw.count(80), n = draw.size(40), k = draw.size(40), experts = draw.integer(1, 4);
  const DType dtype = draw.floating();
  InputArrays<GroupedMatmulWgrad> in{.dy = draw.normal(dtype, {m, n}),
                                     .x = draw.normal(dtype, {m, k}),
                                     .offsets = draw.maybe(draw.offsets(experts, m))};
  in.accumulator = draw.maybe(draw.normal(kF32, in.offsets ? Dims{experts, n, k} : Dims{n, k}));
  const Format format = in.offsets ? maybe_format(draw) : Format::none;
  in.alpha = draw.maybe(draw.floats({in.offsets ? experts : 1}));
  if (format == Format::none) {
    (draw.chance() ? in.dy_rows : in.x_rows) = draw.maybe(draw.indices({m}, -1, m));
    return {GroupedMatmulWgrad{}, in};
  }
  const Quantize along_tokens{.format = format, .axis = Axis::tokens};
  const auto dy = run(reference(), along_tokens, {.x = in.dy, .offsets = in.offsets});
  const auto x = run(reference(), along_tokens, {.x = in.x, .offsets = in.offsets});
  return {GroupedMatmulWgrad{format, format},
          {dy.data, x.data, x.padded_offsets, dy.scales, dy.norm, x.scales, x.norm, in.accumulator, {}, {}, in.alpha}};
}

Case product_backward(Draw& draw) {
  GroupedMatmulBackward op{.x_format = maybe_format(draw), .w_format = maybe_format(draw), .output_d_x = draw.chance()};
  const int64_t m = draw.count(40), n = draw.size(40), experts = draw.integer(1, 4);
  const bool blocked = op.x_format != Format::none || op.w_format != Format::none;
  const int64_t k = depth(draw, blocked);
  const DType dtype = draw.floating();
  const auto x = encoded(draw.normal(dtype, {m, k}), op.x_format, layout_for(draw, op.x_format));
  const auto w = encoded(draw.normal(dtype, {experts, n, k}, 0.2), op.w_format);
  InputArrays<GroupedMatmulBackward> in{
      draw.floats({m, n}), x.data, w.data, draw.offsets(experts, m), x.scales, x.norm, w.scales, w.norm};
  const auto maybe_differentiate = [&](Array& operand, bool& asked, const Dims& shape) {
    operand = draw.maybe(draw.floats(shape));
    asked = operand && draw.chance();
  };
  maybe_differentiate(in.prob, op.output_d_prob, {m});
  maybe_differentiate(in.alpha, op.output_d_alpha, {experts});
  maybe_differentiate(in.row_scale, op.output_d_row_scale, {m});
  maybe_differentiate(in.bias, op.output_d_bias, {experts, n});
  if (in.bias) maybe_differentiate(in.bias_scale, op.output_d_bias_scale, {m});
  // Engines may round a dequantised value differently, which would move it by a whole step of the next format.
  if (!blocked && n % 2 == 0) op.dgrad_format = maybe_format(draw);
  if (!blocked) op.wgrad_format = maybe_format(draw);
  return {op, in};
}

Case factors_backward(Draw& draw) {
  const int64_t m = draw.count(80), n = draw.size(40), k = draw.size(40), experts = draw.integer(1, 4);
  const bool has_bias = draw.chance(), has_dgrad = !has_bias || draw.chance();
  const auto maybe = [&](bool present, const Dims& shape) { return present ? draw.floats(shape) : Array{}; };
  return {MatmulFactorsBackward{has_dgrad && draw.chance(), has_dgrad, has_dgrad && draw.chance(),
                                has_dgrad && draw.chance(), has_bias, has_bias && draw.chance()},
          {draw.offsets(experts, m), maybe(has_dgrad, {m, k}), maybe(has_dgrad, {m, k}), maybe(has_bias, {m, n}),
           maybe(has_bias, {experts, n}), maybe(draw.chance(), {m}), maybe(draw.chance(), {experts}),
           maybe(draw.chance(), {m}), maybe(has_bias && draw.chance(), {m})}};
}

Case normalize_prob(Draw& draw) {
  const int64_t m = draw.count(600), experts = draw.integer(1, 4);
  return {NormalizeProb{},
          {draw.floats({m}), draw.offsets(experts, m), draw.chance() ? draw.floats({experts}) : Array{}}};
}

// An op with the options of `Glu`, and the widths of y and c.
template <class O>
std::tuple<O, int64_t, int64_t> gated(Draw& draw, bool blocked = false) {
  const O op{.activation = draw.enumerator<Activation>(), .glu_layout = draw.enumerator<GluLayout>()};
  const int64_t width = op.glu_layout == GluLayout::interleaved32 && !blocked ? 32 : depth(draw, blocked);
  return {op, width, op.activation == Activation::srelu ? width : 2 * width};
}

template <class O>
Case glu(Draw& draw) {
  auto [op, width, columns] = gated<O>(draw);
  const int64_t m = draw.count(20);
  InputArrays<O> in{
      .c = draw.floats({m, columns}), .prob = draw.maybe(draw.floats({m})), .offsets = draw.maybe(draw.offsets(3, m))};
  if constexpr (requires { in.d_y; }) {
    in.d_y = draw.normal(in.c.dtype, {m, width});
    op.output_d_bias = draw.chance(), op.output_y = draw.chance();
  }
  return {op, in};
}

Case hadamard(Draw& draw) {
  const Hadamard op{.size = 16 << draw.integer(0, 3), .axis = draw.enumerator<Axis>()};
  const int64_t m = draw.count(40), k = op.axis == Axis::features ? op.size * draw.integer(1, 2) : draw.size(24);
  return {op, {draw.floats({m, k}), draw.maybe(draw.floats({op.size})), draw.maybe(draw.offsets(2, m))}};
}

template <class O>
Case with_signs(Draw& draw) {
  const int64_t size = 16 << draw.integer(0, 3);
  const Array x = draw.floats({draw.count(40), size * draw.integer(1, 5)}), signs = draw.floats({size});
  if constexpr (std::is_same_v<O, FlipSigns>) {
    return {O{}, {x, signs}};
  } else {
    return {O{size}, {x, draw.maybe(signs)}};
  }
}

// Nothing is quantised, since one rounding's difference would move a value by a whole step.
template <class O>
Case fused_matmul(Draw& draw) {
  const int64_t m = draw.count(40), k = draw.size(40), width = 32 * draw.integer(1, 2), experts = draw.integer(1, 4);
  O op;
  if (draw.chance()) op.activation = draw.enumerator<Activation>(), op.glu_layout = draw.enumerator<GluLayout>();
  if (draw.chance()) op.hadamard = 16 << draw.integer(0, 1);
  const int64_t n = op.activation.value_or(Activation::srelu) == Activation::srelu ? width : 2 * width;
  const DType dtype = draw.floating();
  InputArrays<O> in{.x = draw.normal(dtype, {m, k}),
                    .w = draw.normal(dtype, {experts, n, k}, 0.2),
                    .offsets = draw.offsets(experts, m),
                    .prob = draw.maybe(draw.floats({m})),
                    .bias = draw.maybe(draw.floats({experts, n}))};
  if (op.hadamard) in.signs = draw.maybe(draw.floats({*op.hadamard}));
  if constexpr (std::is_same_v<O, FusedMatmul>) {
    op.output_c = op.activation && draw.chance();
  } else {
    in.d_y = draw.normal(dtype, {m, width});
    if (op.activation) in.c = draw.normal(dtype, {m, n});
    op.output_d_prob = in.prob && draw.chance(), op.output_d_bias = in.bias && draw.chance();
    op.output_d_x = op.output_d_w = !op.output_d_prob || draw.chance();
  }
  return {op, in};
}

Quantize quantizer(Draw& draw) {
  const auto format = draw.enumerator<Format>(1);
  return {format, layout_for(draw, format), draw.enumerator<Axis>()};
}

InputArrays<Quantize> unquantized(Draw& draw, Axis axis) {
  const int64_t m = draw.count(20), k = depth(draw, axis == Axis::features);
  if (axis == Axis::features && draw.chance()) return {draw.floats({2, m, k})};
  return {.x = draw.floats({m, k}), .offsets = draw.maybe(draw.offsets(2, m))};
}

Case quantize(Draw& draw) {
  const Quantize op = quantizer(draw);
  return {op, unquantized(draw, op.axis)};
}

Case dequantize(Draw& draw) {
  const Quantize op = quantizer(draw);
  const auto x = run(reference(), op, {unquantized(draw, op.axis).x});
  return {Dequantize{op.format, draw.floating(), op.axis}, {x.data, x.scales, x.norm}};
}

Case amax(Draw& draw) {
  const auto in = unquantized(draw, draw.enumerator<Axis>());
  return {Amax{}, {in.x, in.offsets}};
}

struct Routing {
  explicit Routing(Draw& draw)
      : tokens(draw.count(20)),
        experts(draw.integer(1, 5)),
        indices(draw.indices({tokens, draw.integer(1, 3)}, -1, experts)),
        weights(draw.uniform(draw.floating(), indices.shape, 0, 1)) {}

  int64_t tokens, experts;
  Array indices, weights;
};

Case route(Draw& draw) {
  const Routing r(draw);
  return {Route{r.experts}, {r.indices, draw.maybe(r.weights)}};
}

Case combine(Draw& draw) {
  const int64_t m = draw.count(20);
  return {Combine{}, {draw.floats({m, draw.size(80)}), draw.indices({draw.count(9), draw.integer(1, 4)}, -1, m)}};
}

Case route_backward(Draw& draw) {
  const Routing r(draw);
  const auto routed = run(reference(), Route{r.experts}, {r.indices, r.weights});
  const Array dprob = draw.floats(routed.prob.shape);
  const int64_t hidden = draw.size(40);
  if (draw.chance()) return {RouteBackward{}, {dprob, routed.rows}};
  return {RouteBackward{},
          {dprob, routed.rows, draw.floats({r.experts, hidden}), draw.floats({r.tokens, hidden}), r.indices,
           routed.offsets, routed.tokens, routed.prob}};
}

Case scale_rows(Draw& draw) {
  const int64_t m = draw.count(20), n = draw.size(80), r = draw.count(5);
  const ScaleRows op{draw.floating()};
  const Array x = draw.floats({m, n}), scale = draw.floats({m});
  if (draw.chance()) return {op, {x, scale, draw.maybe(draw.floats({m, n}))}};
  return {op, {x, draw.maybe(scale), draw.floats({r, n}), draw.indices({m}, -1, r)}};
}

template <class O>
Case mixture(Draw& draw) {
  const Routing r(draw);
  // `fp8_block` would quantise the activations too, where one rounding's difference moves a value by a whole step.
  const Format format = draw.among({Format::none, Format::none, Format::nvfp4, Format::mxfp4, Format::mxfp8});
  const auto [glu, width, columns] = gated<Glu>(draw, format != Format::none);
  const int64_t hidden = depth(draw, format != Format::none);
  const DType dtype = draw.floating();
  const Array x = draw.normal(dtype, {r.tokens, hidden}), c = draw.normal(dtype, {r.indices.elements(), columns});
  const auto up = encoded(draw.normal(dtype, {r.experts, columns, hidden}, 0.1), format);
  const auto down = encoded(draw.normal(dtype, {r.experts, hidden, width}, 0.1), format);
  const Array down_bias = draw.maybe(draw.floats({r.experts, hidden}));
  const bool trains = format == Format::none && draw.chance();
  if constexpr (std::is_same_v<O, Moe>) {
    return {Moe{.activation = glu.activation,
                .glu_layout = glu.glu_layout,
                .gate_up_format = format,
                .down_format = format,
                .output_c = trains},
            {x, r.indices, r.weights, up.data, down.data, draw.maybe(draw.floats({r.experts, columns})), down_bias,
             up.scales, up.norm, down.scales, down.norm}};
  } else if constexpr (std::is_same_v<O, MoeDownBackward>) {
    return {O{.activation = glu.activation,
              .glu_layout = glu.glu_layout,
              .down_format = format,
              .output_d_down = trains,
              .output_d_gate_up_bias = draw.chance()},
            {x, c, r.indices, r.weights, down.data, down_bias, down.scales, down.norm}};
  } else {
    return {O{.gate_up_format = format, .output_d_gate_up = trains}, {c, x, r.indices, up.data, up.scales, up.norm}};
  }
}

}  // namespace

Makers expert_makers() {
  return {{GroupedMatmul::kName, product<GroupedMatmul>},
          {Matmul::kName, product<Matmul>},
          {GroupedMatmulWgrad::kName, weight_gradient},
          {GroupedMatmulBackward::kName, product_backward},
          {MatmulFactorsBackward::kName, factors_backward},
          {NormalizeProb::kName, normalize_prob},
          {Glu::kName, glu<Glu>},
          {GluBackward::kName, glu<GluBackward>},
          {Hadamard::kName, hadamard},
          {HadamardBackward::kName, with_signs<HadamardBackward>},
          {FlipSigns::kName, with_signs<FlipSigns>},
          {FusedMatmul::kName, fused_matmul<FusedMatmul>},
          {FusedMatmulBackward::kName, fused_matmul<FusedMatmulBackward>},
          {Quantize::kName, quantize},
          {Dequantize::kName, dequantize},
          {Amax::kName, amax},
          {Route::kName, route},
          {Combine::kName, combine},
          {RouteBackward::kName, route_backward},
          {ScaleRows::kName, scale_rows},
          {Moe::kName, mixture<Moe>},
          {MoeDownBackward::kName, mixture<MoeDownBackward>},
          {MoeUpBackward::kName, mixture<MoeUpBackward>}};
}

}  // namespace verglas::test
