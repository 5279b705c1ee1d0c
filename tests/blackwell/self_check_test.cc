#include "blackwell/cases.h"

namespace verglas::test {
namespace {

using blackwell::GroupedKernel, blackwell::Groups;
using testing::HasSubstr;

enum class Flaw { none, drops_last_expert, misreads_scales_in_place, refuses_to_launch };
Flaw flaw;
int launches;

bool reads_scales_in_place(const Groups& groups, const Call& call) {
  std::uintptr_t first = 0;
  gpu::read_back(&first, static_cast<const void*>(groups.w.scales), sizeof(first), call.device(), call.stream());
  return first == reinterpret_cast<std::uintptr_t>(call.inputs<GroupedMatmul>().w_scales.data);
}

template <int Index>
void launch_flawed(const Groups& groups, int processors, std::byte* workspace, const Call& call) {
  ++launches;
  if (flaw == Flaw::refuses_to_launch) throw DeviceError("no kernel image");
  Groups taken = groups;
  taken.count -= flaw == Flaw::drops_last_expert;
  if (flaw == Flaw::misreads_scales_in_place && reads_scales_in_place(groups, call)) taken.w.scales = groups.x.scales;
  stand_ins()[Index].kernel.launch(taken, processors, workspace, call);
}

class SelfCheck : public testing::Test {
 protected:
  void SetUp() override {
    skip_if_unavailable(cuda_target());
    flaw = Flaw::none, launches = 0;
    std::vector<blackwell::FormatKernel> kernels = stand_ins();
    kernels[0].kernel.launch = launch_flawed<0>;
    kernels[1].kernel.launch = launch_flawed<1>;
    kernels[2].kernel.launch = launch_flawed<2>;
    target_ = target_with(kernels);
    Kernel& kernel = target_.engines[0].kernels[0];
    kernel = blackwell::with_self_check(kernel, cuda_target().engines[0]);
  }

  /// Runs a new plan outside any capture, expects the right result, and gives what was printed.
  std::string run_eagerly(Format format) const {
    const Inputs in = inputs_for(format, {3, 4}, 16, 64);
    const GroupedMatmul op{format, format};
    Uploads uploads;
    Graph graph;
    std::vector<Binding> bindings;
    std::vector<Value> values;
    const Op erased(op);
    for (const Array& x : detail::list_fields<Array>(in)) {
      const std::string_view name = erased.input_names()[values.size()];
      if (x) bindings.push_back({name, uploads.add(x)});
      values.push_back(x ? graph.input(name, bindings.back().view) : Value{});
    }
    graph.output("y", graph.add(erased, values)[0]);
    const Array y = Array::empty(kBf16, {12, 16});
    bindings.push_back({"y", uploads.add(y)});
    const Plan plan = graph.plan({.engines = target_.engines});
    const TensorView workspace = uploads.add(Array::empty(DType::uint8, {plan.workspace_bytes()}));

    testing::internal::CaptureStderr();
    plan.run(bindings, {workspace.data, plan.workspace_bytes()});
    gpu::read_back(y.data, bindings.back().view.data, 2 * y.elements(), target_.device, nullptr);
    EXPECT_LE(relative_error(y, exact(format, in)), tolerance(kBf16));
    return testing::internal::GetCapturedStderr();
  }

  Target target_;
};

TEST_F(SelfCheck, RunsOnceForEachFormat) {
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::mxfp8}) {
    for (const int expected : {3, 1}) {
      launches = 0;
      EXPECT_EQ(run_eagerly(format), "");
      EXPECT_EQ(launches, expected);
    }
  }
}

TEST_F(SelfCheck, AWrongResultWarnsOnceAndCudaRuns) {
  flaw = Flaw::drops_last_expert;
  EXPECT_THAT(run_eagerly(Format::mxfp8), HasSubstr("blackwell failed its self-check in mxfp8 on cuda:0: y[131, 0]"));
  EXPECT_EQ(run_eagerly(Format::mxfp8), "");
  EXPECT_EQ(launches, 1);
}

TEST_F(SelfCheck, SoDoesOneWithScalesThatAreReadInPlace) {
  flaw = Flaw::misreads_scales_in_place;
  EXPECT_THAT(run_eagerly(Format::nvfp4), HasSubstr("blackwell failed its self-check in nvfp4"));
  EXPECT_EQ(launches, 2);
}

TEST_F(SelfCheck, SoDoesARefusedLaunch) {
  flaw = Flaw::refuses_to_launch;
  EXPECT_THAT(run_eagerly(Format::nvfp4), HasSubstr("no kernel image"));
}

TEST_F(SelfCheck, ACaptureTakesCudaUntilTheCheckHasPassed) {
  const Inputs in = inputs_for(Format::mxfp4, {3, 4}, 16, 64);
  const auto launches_in_capture = [&] {
    launches = 0;
    const Array y = run(target_, GroupedMatmul{Format::mxfp4, Format::mxfp4}, in).y;
    EXPECT_LE(relative_error(y, exact(Format::mxfp4, in)), tolerance(kBf16));
    return launches;
  };
  EXPECT_EQ(launches_in_capture(), 0);
  run_eagerly(Format::mxfp4);
  EXPECT_EQ(launches_in_capture(), 1);
}

}  // namespace
}  // namespace verglas::test
