// Every code and every tie of the narrow number types.
#include "matmul/support.h"

namespace verglas::test {
namespace {

using namespace matmul;

// The finite magnitudes of a type in order, from its definition.
std::vector<double> magnitudes(Number number) {
  const auto list = [](int count, int mantissa, int bias) {
    std::vector<double> values;
    for (int code = 0; code < count; ++code) {
      const int exponent = code >> mantissa, fraction = code % (1 << mantissa);
      values.push_back(
          std::ldexp(exponent > 0 ? fraction + (1 << mantissa) : fraction, std::max(exponent, 1) - bias - mantissa));
    }
    return values;
  };
  if (number == Number::e2m1) return list(8, 1, 1);
  if (number == Number::e4m3) return list(127, 3, 7);
  return number == Number::e5m2 ? list(124, 2, 15) : list(255, 3, 15);
}

struct Probe {
  float value;
  uint32_t code;
};

// Each magnitude and each tie times `unit`, and values just to either side of each tie.
std::vector<Probe> probes(Number number, double unit) {
  const std::vector<double> values = magnitudes(number);
  std::vector<Probe> result;
  const auto add = [&](double value, uint32_t code) { result.push_back({static_cast<float>(value * unit), code}); };
  for (uint32_t code = 0; code < values.size(); ++code) {
    add(values[code], code);
    if (code + 1 == values.size()) break;
    const double tie = (values[code] + values[code + 1]) / 2;
    add(tie, code + code % 2);
    add(tie * (1 - 0x1p-22), code);
    add(tie * (1 + 0x1p-22), code + 1);
  }
  return result;
}

// One block for each probe, which holds it, its negative and `filler`.
OutputArrays<Quantize> quantize_probes(const Target& target, Format format, const std::vector<Probe>& cases,
                                       double filler) {
  const Array x = Array::full(kF32, {std::ssize(cases), encoding_of(format).block()}, filler);
  for (size_t i = 0; i < cases.size(); ++i) {
    x.put(cases[i].value, i, 0);
    x.put(-cases[i].value, i, 1);
  }
  return run(target, Quantize{format}, {x, encoding_of(format).has_norm ? Array::of(kF32, {1}) : Array{}});
}

std::vector<Target> with_reference() {
  std::vector<Target> targets = all_targets();
  targets.push_back(reference());
  return targets;
}

class Codes : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Codes, testing::ValuesIn(with_reference()), testing::PrintToStringParamName());

TEST_P(Codes, DataRoundsToNearestEvenUnderEveryScaleMantissa) {
  for (const Format format : kFormats) {
    const Encoding encoding = encoding_of(format);
    const std::vector<double> scales = encoding.scale == Number::e8m0
                                           ? std::vector{1.0, 0x1p-100, 0x1p100}
                                           : std::vector{1.0, 1.125, 2.5, 11.0, 3.0, 13.0 / 64, 7.0, 15.0};
    for (const double scale : scales) {
      const std::vector<Probe> cases = probes(encoding.data, scale);
      const Array data = quantize_probes(target(), format, cases, largest(encoding.data) * scale).data;
      for (size_t i = 0; i < cases.size(); ++i) {
        const uint32_t code = cases[i].code;
        const double actual = encoding.packing() == 1 ? data.at(i, 0) : data.at(i, 0) + 256 * data.at(i, 1);
        ASSERT_EQ(actual, encoding.packing() == 1 ? code + 16 * (code + 8) : code + 256 * (code + 128))
            << name(format) << " " << cases[i].value << " / " << scale;
      }
    }
  }
}

TEST_P(Codes, ScalesRoundToNearestEvenAndSaturate) {
  for (const Format format : {Format::nvfp4, Format::nvfp4_e5m3}) {
    std::vector<Probe> cases = probes(encoding_of(format).scale, 6);
    cases.push_back({3e38F, cases.back().code});
    const auto q = quantize_probes(target(), format, cases, 0);
    for (size_t i = 0; i < cases.size(); ++i)
      ASSERT_EQ(q.scales.at(i, 0), cases[i].code) << name(format) << " " << cases[i].value;
    EXPECT_EQ(q.data.at(cases.size() - 1, 0), 0xF7);
  }
}

TEST_P(Codes, PowerOfTwoScalesRoundUp) {
  std::vector<Probe> cases{{0, 0}, {0x1p-149F, 0}};
  for (uint32_t code = 0; code <= 252; ++code) {
    const float exact = std::ldexp(6.0F, static_cast<int>(code) - 127);
    cases.insert(cases.end(), {{exact, code}, {exact * (1 + 0x1p-21F), code + 1}, {exact * 0.6F, code}});
  }
  const Array scales = quantize_probes(target(), Format::mxfp4, cases, 0).scales;
  for (size_t i = 0; i < cases.size(); ++i) ASSERT_EQ(scales.at(i, 0), cases[i].code) << cases[i].value;
}

double value_of(Number number, int code) {
  if (number == Number::e8m0) return code == 255 ? kNan : std::ldexp(1.0, code - 127);
  static const std::array tables{magnitudes(Number::e2m1), magnitudes(Number::e4m3), magnitudes(Number::e5m2),
                                 magnitudes(Number::ue5m3)};
  const std::vector<double>& values = tables.at(static_cast<size_t>(number));
  const int sign = number == Number::e2m1 ? 8 : number == Number::ue5m3 ? 256 : 128;
  const size_t low = code % sign;
  const double magnitude = low < values.size() ? values[low] : number == Number::e5m2 && low == 124 ? kInf : kNan;
  return code >= sign ? -magnitude : magnitude;
}

TEST_P(Codes, EveryCodeDecodesUnderEveryScale) {
  for (const Format format : std::span(kFormats).first(5)) {
    const Encoding encoding = encoding_of(format);
    const int64_t width = 256 << encoding.packing(), blocks = width / encoding.block();
    const Array data = Array::generate(dtype_of(encoding.data), {256, 256}, [](int64_t i) { return i % 256; });
    const Array scales =
        Array::generate(dtype_of(encoding.scale), {256, blocks}, [&](int64_t i) { return i / blocks; });
    const Array y = run(target(), Dequantize{format, kF32}, {data, scales}).y;
    for (int row = 0; row < 256; ++row) {
      for (int i = 0; i < width; ++i) {
        const int code = encoding.packing() == 1 ? i / 2 >> i % 2 * 4 & 15 : i;
        const auto expected = static_cast<float>(value_of(encoding.data, code) * value_of(encoding.scale, row));
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(y.at(row, i)) : y.at(row, i) == expected)
            << name(format) << " " << code << " x " << row;
      }
    }
  }
}

}  // namespace
}  // namespace verglas::test
