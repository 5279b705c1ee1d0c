// What the tests of the matmul family share.
#pragma once

#include <numeric>

#include "ops/matmul/codes.h"
#include "support/crowded.h"
#include "support/run.h"

namespace verglas::test {

constexpr DType kBf16 = DType::bfloat16, kF16 = DType::float16, kF32 = DType::float32;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN(), kInf = std::numeric_limits<double>::infinity();

inline constexpr std::array kFormats{Format::nvfp4, Format::nvfp4_e5m3, Format::mxfp4,
                                     Format::mxfp8, Format::mxfp8_e5m2, Format::fp8_block};
inline constexpr std::array kActivations{Activation::swiglu, Activation::clamped_swiglu, Activation::geglu,
                                         Activation::srelu,  Activation::geglu_erf,      Activation::situglu};
inline constexpr std::array kGluLayouts{GluLayout::halves, GluLayout::interleaved32, GluLayout::interleaved};

template <class Enum>
std::string_view name(Enum value) {
  return detail::split_names(enumerator_names(value)).at(static_cast<size_t>(value));
}

/// A little more than the error of one rounding to `dtype`.
inline double tolerance(DType dtype) { return dtype == kBf16 ? 2.5e-3 : dtype == kF16 ? 4e-4 : 3e-6; }

inline Array offsets_of(std::vector<double> counts, DType dtype = DType::int32) {
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  return Array::of(dtype, counts);
}

/// Fills the rows from `first` on with NaN.
inline Array spoil_rows(const Array& x, int64_t first) {
  host::fill(x.slice(0, first, x.shape[0]), kNan);
  return x;
}

/// x quantised by the reference, or x itself as the data if there is no format.
inline OutputArrays<Quantize> encoded(const Array& x, Format format, ScaleLayout layout = ScaleLayout::row_major) {
  return format == Format::none ? OutputArrays<Quantize>{x} : run(reference(), Quantize{format, layout}, {x});
}

/// The inputs with each present one copied into a random layout.
template <class Inputs>
Inputs scattered(Random& random, Inputs inputs) {
  std::apply([&](auto&... x) { ((x = x ? random.scattered(x) : x), ...); }, inputs.fields());
  return inputs;
}

/// Expects each pair of outputs to be absent together, or to have the same bits.
template <class Outputs>
void expect_same_bits(const Outputs& actual, const Outputs& expected) {
  const auto names = detail::split_names(Outputs::kFieldNames);
  const auto a = detail::list_fields<Array>(actual), b = detail::list_fields<Array>(expected);
  for (size_t i = 0; i < a.size(); ++i) EXPECT_TRUE((!a[i] && !b[i]) || same_bits(a[i], b[i])) << names[i];
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a class
#define VERGLAS_ON_ALL_TARGETS(Suite) \
  class Suite : public TargetTest {}; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(all_and_crowded_targets()), testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace verglas::test
