// The engine's passes with each kernel that this GPU can run: the stand-ins, the twin, and CUTLASS's own.
#include "blackwell/cases.h"
#include "indices/faults.h"

namespace verglas::test {
namespace {

using blackwell::FormatKernel;

struct Case {
  std::string name;
  FormatKernel kernel;
};

std::ostream& operator<<(std::ostream& out, const Case& c) { return out << c.name; }

std::vector<Case> cases() {
  std::vector<Case> all;
  const auto add = [&](std::string_view prefix, const std::vector<FormatKernel>& kernels) {
    for (const FormatKernel& kernel : kernels) all.push_back({concat(prefix, name(kernel.format)), kernel});
  };
  add("stand_in_", stand_ins());
  const int capability = devices().front().compute_capability;
  if (capability == 90) all.push_back({"twin", {Format::none, hopper_twin()}});
  if (capability / 10 == 10) add("", blackwell::built_kernels());
  return all;
}

class Blackwell : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override { skip_if_unavailable(cuda_target()); }

  void expect_right(const Inputs& in, const OutputArrays<GroupedMatmul>& into = {}, int roundings = 1) const {
    EXPECT_LE(relative_error(run(target_, op_, in, into).y, exact(format_, in)),
              tolerance(kBf16) * std::sqrt(roundings));
  }

  Format format_ = GetParam().kernel.format;
  GroupedMatmul op_{format_, format_};
  Target target_ = target_with({GetParam().kernel});
};

INSTANTIATE_TEST_SUITE_P(, Blackwell, testing::ValuesIn(cases()), testing::PrintToStringParamName());

TEST_P(Blackwell, TakesRaggedAndEmptyExperts) { expect_right(inputs_for(format_, {0, 130, 0, 1, 20, 0}, 136, 288)); }

TEST_P(Blackwell, TakesMoreExpertsThanAWarpHasLanes) {
  std::vector<double> counts(150);
  for (const int e : {1, 31, 32, 33, 100, 149}) counts[e] = 1 + e % 7;
  expect_right(inputs_for(format_, counts, 8, 32));
}

TEST_P(Blackwell, GivesZerosIfNoExpertHasRows) {
  EXPECT_THAT(run(target_, op_, inputs_for(format_, {0, 0}, 264, 32)).y.values(), testing::Each(0));
}

TEST_P(Blackwell, NeverMultipliesThePaddingOfSwizzledScales) {
  if (format_ == Format::none) GTEST_SKIP() << "the twin has no scales";
  for (const int64_t depth : {160, 256}) {
    Inputs in = inputs_for(format_, {3, 0, 9}, 136, depth);
    in.x_scales = swizzled(in.x_scales), in.w_scales = swizzled(in.w_scales);
    EXPECT_EQ(execute(target_, op_, in)->plan().explain().find("a copy of w's scales") != std::string::npos,
              depth == 160);
    expect_right(in);
  }
}

TEST_P(Blackwell, TakesRowsWithGapsAndScalesInAnyLayout) {
  Random random(2);
  Inputs in = inputs_for(format_, {7, 9}, 24, 160);
  const int64_t stride = in.x.shape[1] + 16;
  in.x = in.x.with_strides({stride, 1}), in.w = in.w.with_strides({stride * 30, stride, 1});
  for (Array* x : {&in.offsets, &in.x_scales, &in.w_scales, &in.alpha}) *x = *x ? random.scattered(*x) : *x;
  expect_right(in, {Array::empty(kBf16, {21, 24}, {40, 1})});
}

TEST_P(Blackwell, AppliesEveryFactorAndTheBias) {
  Random random(3);
  Inputs in = inputs_for(format_, {11, 0, 4}, 264, 64);
  for (Array* x : {&in.prob, &in.row_scale, &in.bias_scale}) *x = spoil_rows(random.uniform(kF32, {20}, 0.5, 2), 15);
  in.bias = random.normal(kBf16, {3, 264}, 500);
  expect_right(in, {}, 2);
  if (format_ != Format::nvfp4) return;
  in.prob = in.row_scale = in.bias_scale = in.bias = {};
  in.w_norm = random.uniform(kF32, {3, 2}, 1, 8);
  expect_right(in, {}, 2);
}

TEST_P(Blackwell, AReplayFollowsNewOffsets) {
  const Inputs in = inputs_for(format_, {130, 10, 0}, 16, 64);
  const auto execution = execute(target_, op_, in);
  for (const std::vector<double>& counts : {std::vector<double>{130, 10, 0}, {0, 1, 129}, {2, 2, 2}}) {
    in.offsets.assign(offsets_of(counts));
    EXPECT_LE(relative_error(execution->run().at("y"), exact(format_, in)), tolerance(kBf16));
  }
}

TEST_P(Blackwell, TakesExpertsByTheirAddresses) {
  for (const bool is_swizzled : {false, true}) {
    Inputs in = inputs_for(format_, {5, 0, 6}, 16, 128);
    if (in.w_scales && is_swizzled) in.w_scales = swizzled(in.w_scales);
    const Array expected = exact(format_, in);
    Uploads uploads;
    // Leaves a tensor of NaN to stand for all the experts.
    const auto separate = [&](Array& all) {
      const Array addresses = Array::empty(DType::int64, {3});
      for (int e = 3; e-- > 0;) addresses.as<void*>()[e] = uploads.add(all.slice(0, e, e + 1)).data;
      const Dims& shape = all.shape;
      all = Array::empty(all.dtype, all.rank() == 3 ? Dims{shape[1], shape[2]} : Dims{shape[1], shape[2], shape[3]});
      return addresses;
    };
    in.w_pointers = separate(in.w);
    if (in.w_scales) in.w_scale_pointers = separate(in.w_scales);
    const auto execution = execute(target_, op_, in);
    EXPECT_LE(relative_error(execution->run().at("y"), expected), tolerance(kBf16));

    (in.w_scales ? in.w_scale_pointers : in.w_pointers).put(0, 2);
    EXPECT_THAT(error_of(*execution), testing::HasSubstr("pointers[2]"));
    EXPECT_TRUE(is_all_nan(execution->outputs().at("y")));
  }
}

TEST_P(Blackwell, BadOffsetsGiveNanAndAnError) {
  const Inputs in = inputs_for(format_, {5, 6}, 16, 64);
  in.offsets.put(3, 1);
  const auto execution = execute(target_, op_, in);
  EXPECT_THAT(error_of(*execution), testing::HasSubstr("offsets[1]"));
  EXPECT_TRUE(is_all_nan(execution->outputs().at("y")));
}

blackwell::Groups seen;

TEST(BlackwellScales, AreByteForByteInCutlassesLayout) {
  skip_if_unavailable(cuda_target());
  if (IsSkipped() || HasFatalFailure()) return;
  const auto read = []<class T>(const T* source, size_t count) {
    std::vector<T> values(count);
    gpu::read_back(values.data(), source, count * sizeof(T), cuda_target().device, nullptr);
    return values;
  };
  const blackwell::GroupedKernel spy{
      0, [](int) { return int64_t{0}; },
      [](const blackwell::Groups& groups, int, std::byte*, const Call&) { seen = groups; }};
  for (const auto& [format, is_swizzled] :
       {std::pair{Format::nvfp4, false}, {Format::nvfp4, true}, {Format::mxfp8, false}, {Format::mxfp4, true}}) {
    const Inputs plain = inputs_for(format, {130, 0, 1, 257}, 136, 1184);
    Inputs in = plain;
    if (is_swizzled) in.x_scales = swizzled(in.x_scales), in.w_scales = swizzled(in.w_scales);
    const auto execution = execute(target_with({{format, spy}}), GroupedMatmul{format, format}, in);
    execution->run();
    const auto expect_copy = [&, block = matmul::encoding_of(format).block()](const std::byte* copy,
                                                                              const Array& scales) {
      const std::vector<uint8_t> expected = laid_out_by_cutlass(scales, block);
      EXPECT_EQ(read(reinterpret_cast<const uint8_t*>(copy), expected.size()), expected);
    };
    const int64_t blocks = plain.x_scales.shape[1];
    for (const int e : {0, 2, 3}) {
      const int64_t begin = e == 0 ? 0 : in.offsets.at(e - 1);
      expect_copy(read(seen.x.scales, 4)[e], plain.x_scales.slice(0, begin, in.offsets.at(e)));
      expect_copy(read(seen.w.scales, 4)[e], plain.w_scales.viewed({136, blocks}, {blocks, 1}, e * 136 * blocks));
    }
  }
}

}  // namespace
}  // namespace verglas::test
