// A fused plan rounds where the unfused one does, so on one engine the two give the same bits.
#include "matmul/chains.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(Fusion);

Target unfused(Target target) {
  for (Engine& engine : target.engines)
    std::erase_if(engine.kernels, [](const Kernel& kernel) { return kernel.chain.size() > 1; });
  return target;
}

Arrays inputs_for(Random& random, const ChainOptions& options, int64_t n, DType dtype,
                  const std::vector<double>& counts, int64_t k = 64) {
  const Array offsets = offsets_of(counts);
  const int64_t rows = static_cast<int64_t>(offsets.values().back()), experts = std::ssize(counts);
  const auto x = encoded(spoil_rows(random.normal(dtype, {rows + 21, k}), rows), options.operands);
  const auto w = encoded(random.normal(dtype, {experts, n, k}, 0.3), options.operands);
  return {{"x", x.data},
          {"x_scales", x.scales},
          {"x_norm", x.norm},
          {"w", w.data},
          {"w_scales", w.scales},
          {"w_norm", w.norm},
          {"offsets", offsets},
          {"bias", random.normal(kF32, {experts, n})},
          {"prob", options.glu ? spoil_rows(random.uniform(kF32, {rows + 21}, 0, 1), rows) : Array{}},
          {"signs", options.hadamard > 16 ? random.normal(kF32, {options.hadamard}) : Array{}},
          {"norm", matmul::encoding_of(options.format).has_norm ? Array::of(kF32, {40}) : Array{}}};
}

void expect_same_as_unfused(const Target& target, const Builder& build, const Arrays& inputs, bool in_one_step) {
  Execution fused(target, build, inputs), apart(unfused(target), build, inputs);
  SCOPED_TRACE(fused.plan().explain());
  if (in_one_step) {
    EXPECT_EQ(fused.plan().steps().size(), 1);
    EXPECT_TRUE(target.is(fused.plan().steps()[0].engine));
  }
  const Arrays& expected = apart.run();
  for (const auto& [name, actual] : fused.run()) EXPECT_TRUE(same_bits(actual, expected.at(name))) << name;
}

const std::vector<double> kFew{37, 0, 2}, kMany{330, 0, 180};

TEST_P(Fusion, OfEveryGlu) {
  allow_fallback({kOddResult});
  Random random(1);
  int turn = 0;
  for (const Activation activation : kActivations) {
    for (const GluLayout layout : kGluLayouts) {
      Glu glu{activation, layout};
      if (activation == Activation::clamped_swiglu) glu.limit = 2;
      if (activation == Activation::clamped_swiglu && layout == GluLayout::interleaved) glu.lower_limit = -1;
      if (activation == Activation::srelu && layout == GluLayout::halves) glu.cap = 2;
      const ChainOptions options{.glu = glu, .keeps_intermediates = ++turn % 2 == 0};
      const Arrays inputs = inputs_for(random, options, layout == GluLayout::interleaved32 ? 320 : 336,
                                       turn % 4 == 3 ? kF16 : kBf16, turn <= 3 ? kMany : kFew);
      expect_same_as_unfused(target(), chain_of(options), inputs, target().device.type == DeviceType::cuda);
      if (layout != GluLayout::interleaved32)
        expect_same_as_unfused(target(), chain_of(options), inputs_for(random, options, 134, kF32, kFew),
                               target().is("cuda"));
    }
  }
}

TEST_P(Fusion, OfFp8BlocksWithManyRowsForEachExpert) {
  Random random(9);
  for (const Format format : {Format::none, Format::fp8_block}) {
    for (const GluLayout layout : {GluLayout::halves, GluLayout::interleaved}) {
      const ChainOptions options{.operands = Format::fp8_block, .glu = Glu{.glu_layout = layout}, .format = format};
      Arrays inputs = inputs_for(random, options, 384, kBf16, {830, 45});
      expect_same_as_unfused(target(), chain_of(options), inputs, target().is("hopper"));
      const Builder build = chain_of({.operands = options.operands, .glu = options.glu});
      EXPECT_LT(relative_error(Execution(target(), build, inputs).run().at("y"),
                               Execution(reference(), build, inputs).run().at("y")),
                tolerance(kBf16));
    }
  }
}

TEST_P(Fusion, OfEveryFormat) {
  Random random(2);
  int turn = 0;
  for (const Format format : kFormats) {
    for (const int64_t epilogue_ops : {0, 1, 16, 64}) {
      const ChainOptions options{
          .operands = turn % 3 == 0 ? Format::none : format,
          .glu = epilogue_ops > 0 ? std::optional(Glu{.glu_layout = kGluLayouts[turn % 3]}) : std::nullopt,
          .hadamard = epilogue_ops > 1 ? epilogue_ops : 0,
          .format = format,
          .scale_layout = turn % 2 == 0 ? ScaleLayout::row_major : ScaleLayout::swizzled,
          .keeps_intermediates = turn % 5 == 0};
      const bool fuses =
          target().is("hopper") || (target().is("cuda") && (format != Format::fp8_block || epilogue_ops == 0));
      expect_same_as_unfused(target(), chain_of(options),
                             inputs_for(random, options, 384, kBf16, ++turn % 4 == 3 ? kMany : kFew), fuses);
    }
  }
}

TEST_P(Fusion, OfTheUsualChains) {
  Random random(6);
  const Glu clamped{Activation::clamped_swiglu, GluLayout::interleaved, 2};
  for (const ChainOptions& options : {ChainOptions{.glu = Glu{}, .keeps_intermediates = true},
                                      {.glu = clamped, .keeps_intermediates = true},
                                      {Format::none, clamped},
                                      {Format::mxfp4, clamped},
                                      {Format::fp8_block, Glu{}},
                                      {Format::fp8_block, Glu{}, 0, Format::fp8_block},
                                      {Format::mxfp4, Glu{}},
                                      {Format::nvfp4, Glu{}, 16, Format::nvfp4},
                                      {Format::mxfp8, Glu{}, 16, Format::nvfp4}}) {
    expect_same_as_unfused(target(), chain_of(options), inputs_for(random, options, 384, kBf16, kMany),
                           target().is("hopper"));
  }
}

// Hopper ends a tile's epilogue during the next tile's k-tiles, of which there may be too few. So each block has
// several tiles here, of every height.
TEST_P(Fusion, OfSwigluOverManyTiles) {
  if (target().device.type != DeviceType::cuda) GTEST_SKIP() << "only a GPU has such tiles";
  Random random(11);
  std::vector<double> counts(90);
  for (size_t e = 0; e < counts.size(); ++e) counts[e] = static_cast<double>(e * 47 % 331);
  for (const int64_t k : {72, 392}) {
    const ChainOptions options{.glu = Glu{}, .keeps_intermediates = k == 72};
    Arrays inputs = inputs_for(random, options, 272, kBf16, counts, k);
    expect_same_as_unfused(target(), chain_of(options), inputs, true);
    inputs["bias"] = {};
    inputs["w"] = inputs["w"].with_strides({272 * k, 1, 272});
    expect_same_as_unfused(target(), chain_of(options), inputs, true);
    EXPECT_LT(relative_error(Execution(target(), chain_of(options), inputs).run().at("y"),
                             Execution(reference(), chain_of(options), inputs).run().at("y")),
              tolerance(kBf16));
  }
}

TEST_P(Fusion, OfTheNvfp4ChainWithThousandsOfRowsForEachExpert) {
  Random random(10);
  const ChainOptions options{Format::nvfp4, Glu{}, 16, Format::nvfp4};
  const Arrays inputs = inputs_for(random, options, 384, kBf16, {4100, 37});
  expect_same_as_unfused(target(), chain_of(options), inputs, target().is("hopper"));
  const std::string plan = Execution(target(), chain_of(options), inputs).plan().explain();
  EXPECT_EQ(plan.find("both operands are expanded first") != std::string::npos, target().is("hopper")) << plan;
}

TEST_P(Fusion, OfGluBackward) {
  Random random(3);
  for (const Activation activation : kActivations) {
    for (const GluLayout layout : kGluLayouts) {
      Arrays inputs = inputs_for(random, {.glu = Glu{}}, 288, kBf16, activation == Activation::swiglu ? kMany : kFew);
      const int64_t rows = inputs["x"].shape[0];
      inputs["c"] = spoil_rows(random.normal(kBf16, {rows, activation == Activation::srelu ? 288 : 576}, 3), rows - 21);
      const GluBackward op{.activation = activation, .glu_layout = layout, .output_d_bias = true, .output_y = true};
      expect_same_as_unfused(target(), backward_chain(op), inputs, target().device.type == DeviceType::cuda);
    }
  }
}

TEST_P(Fusion, OfHadamardAndQuantiseAlongTokens) {
  Random random(4);
  for (const Format format : kFormats) {
    const matmul::FormatTraits encoding = matmul::encoding_of(format);
    const auto build = [&](Graph& graph, Values& in) {
      const auto h = graph.add(Hadamard{16, Axis::tokens, encoding.block()}, {in["x"], in["signs"], in["offsets"]});
      const auto q = graph.add(Quantize{format, {}, Axis::tokens}, {h.y, in["norm"]});
      return Values{{"data", q.data}, {"scales", q.scales}, {"padded_offsets", h.padded_offsets}};
    };
    expect_same_as_unfused(target(), build,
                           {{"x", spoil_rows(random.normal(kBf16, {200, 72}), 190)},
                            {"signs", random.normal(kF32, {16})},
                            {"offsets", offsets_of({1, 0, 189})},
                            {"norm", encoding.has_norm ? Array::of(kF32, {500}) : Array{}}},
                           true);
  }
}

TEST_P(Fusion, IsCloseToTheReference) {
  Random random(5);
  const ChainOptions options{.glu = Glu{}, .hadamard = 32};
  const Arrays inputs = inputs_for(random, options, 256, kBf16, kMany);
  Arrays wide = inputs;
  for (const char* name : {"x", "w"}) wide[name] = wide[name].to(kF32);
  const Array expected = Execution(reference(), chain_of(options), wide).run().at("y");
  const auto error_on = [&](const Target& on) {
    return relative_error(Execution(on, chain_of(options), inputs).run().at("y"), expected);
  };
  EXPECT_LT(error_on(target()), 1.05 * error_on(reference()));
}

}  // namespace
}  // namespace verglas::test
