// Bad expert offsets make every result NaN that can be. Four-bit codes cannot, so their scales are.
#include "indices/faults.h"

namespace verglas::test {
namespace {

constexpr DType kBf16 = DType::bfloat16;

class Experts : public TargetTest {
 protected:
  void expect_fault(const std::unique_ptr<Execution>& execution, const std::string& op) {
    SCOPED_TRACE(execution->plan().explain());
    const std::pair<std::vector<double>, std::string> faults[] = {
        {{150, 20, 180, 200}, ": offsets[1] is 20, but offsets must not fall, and the one before is 150"},
        {{0, 0, 0, 201}, ": offsets[3] is 201, but it must be from 0 to 200"}};
    for (const auto& [values, message] : faults) {
      offsets.assign(Array::of(offsets.dtype, values));
      EXPECT_EQ(error_of(*execution), op + message);
      for (const auto& [name, result] : execution->outputs()) {
        if (result.dtype == DType::float4_e2m1fn_x2 || name == "padded_offsets") continue;
        EXPECT_EQ(is_all_nan(result), is_gpu(target())) << name;
      }
    }
    offsets.assign(Array::of(offsets.dtype, {20, 20, 150, 190}));
    EXPECT_EQ(error_of(*execution), "");
  }

  Random random{6};
  Array x = random.normal(kBf16, {200, 128}), w = random.normal(kBf16, {4, 128, 128});
  Array prob = random.normal(DType::float32, {200}), offsets = Array::full(DType::int32, {4}, 0);
};

TEST_P(Experts, Products) {
  expect_fault(execute(target(), GroupedMatmul{}, {x, w, offsets}), "grouped_matmul");
  expect_fault(execute(target(), GroupedMatmul{}, {x, w, offsets}, {Array::empty(kBf16, {200, 128}, {136, 1})}),
               "grouped_matmul");
  expect_fault(execute(target(), GroupedMatmulWgrad{}, {x, x, offsets}), "grouped_matmul_wgrad");

  const Quantize blocks{Format::fp8_block};
  const auto xq = run(reference(), blocks, {x}), wq = run(reference(), blocks, {w});
  expect_fault(execute(target(), GroupedMatmul{blocks.format, blocks.format},
                       {.x = xq.data, .w = wq.data, .offsets = offsets, .x_scales = xq.scales, .w_scales = wq.scales}),
               "grouped_matmul");
}

TEST_P(Experts, AnAccumulator) {
  const Array sums = Array::full(DType::float32, {4, 128, 128}, 1);
  const auto execution =
      execute(target(), GroupedMatmulWgrad{}, {.dy = x, .x = x, .offsets = offsets, .accumulator = sums});
  offsets.put(-1, 2);
  EXPECT_EQ(error_of(*execution), "grouped_matmul_wgrad: offsets[2] is -1, but it must be from 0 to 200");
  EXPECT_EQ(is_all_nan(sums), is_gpu(target()));
}

TEST_P(Experts, FusedChains) {
  const auto chain = [&](const std::function<Values(Graph&, Values&, Value)>& after) {
    const auto build = [&](Graph& graph, Values& in) {
      return after(graph, in, graph.add(GroupedMatmul{}, {in["x"], in["w"], in["offsets"]}));
    };
    const Arrays inputs{
        {"x", x}, {"w", w}, {"offsets", offsets}, {"prob", prob}, {"c", random.normal(kBf16, {200, 256})}};
    expect_fault(std::make_unique<Execution>(target(), build, inputs), "grouped_matmul");
  };
  chain([](Graph& graph, Values& in, Value c) -> Values {
    const Value h = graph.add(Glu{}, {c, in["prob"], in["offsets"]}), rotated = graph.add(Hadamard{16}, h).y;
    const auto q = graph.add(Quantize{Format::mxfp4, ScaleLayout::swizzled}, rotated);
    return {{"product", c}, {"h", h}, {"rotated", rotated}, {"data", q.data}, {"scales", q.scales}};
  });
  chain([](Graph& graph, Values& in, Value d_h) -> Values {
    const auto out = graph.add(GluBackward{.output_d_bias = true}, {d_h, in["c"], in["prob"], in["offsets"]});
    return {{"d_c", out.d_c}, {"d_prob", out.d_prob}, {"d_bias", out.d_bias}};
  });
}

TEST_P(Experts, OpsWithNoProduct) {
  expect_fault(execute(target(), Glu{}, {x, prob, offsets}), "glu");
  expect_fault(
      execute(target(), GluBackward{.activation = Activation::srelu, .output_d_bias = true}, {x, x, prob, offsets}),
      "glu_backward");
  expect_fault(execute(target(), Hadamard{16}, {.x = x, .offsets = offsets}), "hadamard");
  expect_fault(execute(target(), Amax{}, {x, offsets}), "amax");
  for (const Format format : {Format::nvfp4, Format::nvfp4_e5m3, Format::mxfp8, Format::fp8_block}) {
    for (const Axis axis : {Axis::features, Axis::tokens})
      expect_fault(execute(target(), Quantize{format, {}, axis}, {x, {}, offsets}), "quantize");
  }
}

INSTANTIATE_TEST_SUITE_P(, Experts, testing::ValuesIn(one_target_of_each_engine()), testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
