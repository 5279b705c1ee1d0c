#include "core/toy.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;

TEST(Graph, UpdatesAnInputInPlace) {
  const Array total = Array::of(DType::float32, {10, 20});
  const auto build = [](Graph& g, Values& in) {
    return Values{{"sum", g.add(Accumulate{}, {.x = g.add(Scale{2}, in["x"]), .total = in["total"]})}};
  };
  Execution execution(toy(), build, {{"x", Array::of(DType::float32, {1, 2})}, {"total", total}});
  EXPECT_TRUE(execution.run().empty());
  execution.run();
  EXPECT_THAT(total.values(), ElementsAre(14, 28));
}

TEST(Graph, RefusesToUpdateWhatTheSameOpReads) {
  Graph graph;
  const Value x = graph.input("x", vector_spec(8));
  const auto add = [&](int64_t stride, int64_t offset) {
    graph.add(Accumulate{}, {.x = graph.view(x, {4}, {stride}), .total = graph.view(x, {4}, {stride}, offset)});
  };
  expect_error([&] { add(1, 3); }, "accumulate: total is written in place, so it must not overlap x");
  EXPECT_NO_THROW(add(1, 4));
  EXPECT_NO_THROW(add(2, 1));
}

TEST(Graph, ReadsViewsOfAResultAndWritesAStridedOutput) {
  const auto build = [](Graph& g, Values& in) {
    const Value h = g.add(Scale{10}, in["x"]);
    return Values{{"y", g.add(Scale{}, {.x = g.view(h, {2}, {2}), .bias = g.view(h, {2}, {-1}, 3)})}};
  };
  const Array y = Array::empty(DType::float32, {2}, {-3}, 1);
  Execution(toy(), build, {{"x", Array::of(DType::float32, {1, 2, 3, 4})}}, {{"y", y}}).run();
  EXPECT_THAT(y.values(), ElementsAre(50, 60));
}

TEST(Graph, TracksTheAlignmentOfViews) {
  Graph graph;
  const Value x = graph.input("x", vector_spec(16));
  EXPECT_EQ(graph.spec(graph.view(x, {4}, {1}, 1)).alignment, 4);
  EXPECT_EQ(graph.spec(graph.view(graph.view(x, {8}, {1}, 1), {4}, {1}, 3)).alignment, 16);
}

TEST(Graph, ConcatenatesResultsWithNoStepOfItsOwn) {
  for (const bool is_output : {false, true}) {
    const auto build = [&](Graph& g, Values& in) {
      const Value early = g.add(Scale{2}, g.add(Scale{5}, in["x"]));
      const Value late = g.add(Scale{}, {.x = g.add(Scale{7}, in["x"]), .bias = early});
      const Value whole = g.concatenate({late, early}, -1);
      return Values{{"y", is_output ? whole : g.add(Scale{}, whole)}};
    };
    Execution execution(toy(), build, {{"x", Array::of(DType::float32, {1, 2})}});
    EXPECT_THAT(execution.run().at("y").values(), ElementsAre(17, 34, 10, 20));
    EXPECT_EQ(execution.plan().steps().size(), is_output ? 3 : 4);
  }
}

TEST(Graph, JoinsReshapedResults) {
  Graph graph;
  const Value x = graph.input("x", TensorSpec::contiguous(DType::float32, {1, 2, 3, 4}));
  const Value a = graph.add(Scale{}, x), b = graph.add(Scale{}, x), c = graph.add(Scale{}, x);
  const Value rows = graph.view(a, {2, 12}, {12, 1});
  expect_error([&] { graph.concatenate({graph.view(c, {4, 6}, {6, 1})}, 1); }, "part 0 must be");
  graph.concatenate({rows, graph.view(b, {2, 12}, {12, 1})}, 1);
  EXPECT_EQ(graph.spec(b).strides, Dims({48, 24, 4, 1}));
}

TEST(Graph, JoinsAConcatenationAgainOnlyIfItHasOnePart) {
  Graph graph;
  const Value x = graph.input("x", TensorSpec::contiguous(DType::float32, {2, 3}));
  const Value a = graph.add(Scale{}, x), b = graph.add(Scale{}, x);
  const Value both = graph.concatenate({graph.concatenate({a}, 1), b}, 1);
  EXPECT_EQ(graph.spec(a).strides, Dims({6, 1}));
  expect_error([&] { graph.concatenate({both}, 1); }, "part 0 must be");
}

TEST(Graph, RefusesPartsThatCannotBeJoined) {
  Graph graph;
  const Value x = graph.input("x", TensorSpec::contiguous(DType::float32, {2, 3}));
  const Value a = graph.add(Scale{}, x), b = graph.add(Scale{}, x);
  const Value wide = graph.add(Scale{}, graph.input("wide", TensorSpec::contiguous(DType::float32, {2, 4})));
  const Value half = graph.add(Scale{}, graph.input("half", TensorSpec::contiguous(DType::float16, {2, 3})));
  expect_error([&] { graph.concatenate({}, 0); }, "no parts");
  expect_error([&] { graph.concatenate({a, x}, 0); }, "part 1 must be the whole result of an op");
  expect_error([&] { graph.concatenate({a, a}, 0); }, "part 1 must be");
  expect_error([&] { graph.concatenate({a, b}, 2); }, "axis is 2");
  expect_error([&] { graph.concatenate({a, wide}, 0); }, "may differ only along axis 0");
  expect_error<InvalidDType>([&] { graph.concatenate({a, half}, 0); }, "float32 and float16");

  EXPECT_EQ(graph.spec(graph.concatenate({a, wide}, 1)).shape, Dims({2, 7}));
  EXPECT_EQ(graph.spec(wide).strides, Dims({7, 1}));
  EXPECT_EQ(graph.spec(wide).alignment, 4);
  expect_error([&] { graph.concatenate({a, b}, 0); }, "part 0 must be");
  expect_error([&] { graph.output("a", a); }, "must be the whole result of an op");
}

TEST(Graph, RefusesMisuse) {
  Graph graph, other;
  const Value x = graph.input("x", vector_spec());
  const Value y = graph.add(Scale{}, x);
  const TensorSpec repeated{.dtype = DType::float32, .shape = {3}, .strides = {0}};
  expect_error([&] { graph.input("x", vector_spec()); }, "already has a tensor named x");
  expect_error([&] { other.add(Scale{}, x); }, "belongs to another graph");
  expect_error([&] { graph.view(x, {2}, {2}, 1); }, "leaves its base");
  expect_error([&] { graph.view(x, {1}, {1}, INT64_MAX); }, "leaves its base");
  expect_error([&] { graph.output("z", x); }, "must be the whole result of an op");
  expect_error([&] { graph.output("z", Value{}); }, "absent");
  expect_error([&] { graph.output("z", y, repeated); }, "its elements must not overlap");
  expect_error([&] { graph.output("z", y, vector_spec(4)); }, "but the op gives shape [3]");
  expect_error([&] { graph.add(Accumulate{}, {x, graph.input("total", repeated)}); }, "total is written in place");
  expect_error([&] { graph.plan({.engines = toy().engines}); }, "no outputs");
  expect_error([&] { other.plan(); }, "no ops");
}

TEST(Graph, IsUnchangedByAnOpThatFailsItsChecks) {
  Graph graph;
  const Value x = graph.input("x", vector_spec());
  expect_error([&] { graph.add(Scale{0}, x); }, "scale: factor is 0");
  graph.output("y", graph.add(Scale{}, x));
  EXPECT_EQ(graph.plan({.engines = toy().engines}).steps().size(), 1);
}

TEST(Graph, NamesTheOperandsThatAreOnDifferentDevices) {
  Graph graph;
  const Value x = graph.input("x", vector_spec());
  const Value bias = graph.input("b", TensorSpec::contiguous(DType::float32, {3}, Device::cuda(1)));
  expect_error([&] { graph.add(Scale{}, {x, bias}); }, "scale: bias is on cuda:1, but x is on cpu");
}

TEST(Graph, RefusesSizesPastTheLimits) {
  Graph graph;
  const int64_t huge = int64_t{1} << 40;
  expect_error([&] { TensorSpec::contiguous(DType::float32, {huge, huge}); }, "past the limit of 2^56 bytes");
  expect_error([&] { graph.input("x", {DType::float32, {huge}, {huge}}); }, "x has strides");
  expect_error([&] { graph.input("x", {DType::float32, {-1}, {1}}); }, "must not be negative");
  expect_error([&] { Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}; }, "the limit is 8");
}

TEST(Op, TakesOptionsByName) {
  Op op(DeltaRule{});
  op.set_option("scale", int64_t{2});
  op.set_option("variant", "kimi_delta_attention");
  EXPECT_EQ(op.as<DeltaRule>().scale, 2);
  EXPECT_EQ(op.label(), "kimi_delta_attention");
  expect_error([&] { op.set_option("scale", "big"); }, "scale is \"big\", but it must be a number");
  expect_error([&] { op.set_option("variant", "rnn"); }, "must be one of gated_delta_net, ");
  expect_error([&] { op.set_option("size", true); }, "there is no option size");
}

}  // namespace
}  // namespace verglas::test
