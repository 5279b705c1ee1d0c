// Random expert weights in the layouts that checkpoints have.
#pragma once

#include "matmul/support.h"

namespace verglas::test {

struct Layout {
  Format format = Format::none;
  /// For free scales: their dtype, and the sides of a block. A side of 0 is the whole axis.
  DType scales = DType::none;
  int64_t height = 1, length = 128;
  /// Zero points, or for NVFP4 two norms for each expert.
  bool has_extra = false;
};

inline std::ostream& operator<<(std::ostream& out, const Layout& x) {
  return out << name(x.format) << " " << x.scales << " " << x.height << " x " << x.length << (x.has_extra ? " +" : "");
}

inline constexpr std::array kStoredLayouts{Layout{Format::int4, kBf16},
                                           Layout{Format::int4, kF16, 1, 32, true},
                                           Layout{Format::int4, kF32, 1, 64, true},
                                           Layout{Format::int4, kBf16, 1, 0},
                                           Layout{Format::nvfp4, {}, 1, 16, true},
                                           Layout{Format::nvfp4_e5m3},
                                           Layout{Format::mxfp4},
                                           Layout{Format::mxfp8},
                                           Layout{Format::fp8_block, kBf16, 128, 128},
                                           Layout{Format::fp8_block, DType::uint8, 64, 32},
                                           Layout{Format::fp8_block, kF32, 1, 0},
                                           Layout{Format::fp8_block, kF16, 0, 0}};

/// The values are of the order of 0.1.
inline InputArrays<Dequantize> stored_weights(Random& random, const Layout& layout, const Dims& shape,
                                              DType dtype = kBf16) {
  const auto q = encoded(random.normal(dtype, shape, 0.1), layout.format);
  InputArrays<Dequantize> w{q.data, q.scales, q.norm};
  if (q.norm && layout.has_extra) w.norm = random.uniform(kF32, {shape[0], 2}, 4000, 12000);
  if (layout.scales == DType::none) return w;
  const auto blocks = [](int64_t count, int64_t side) { return side == 0 ? 1 : matmul::blocks_of(count, side); };
  const Dims scales{shape[0], blocks(shape[1], layout.height), blocks(shape[2], layout.length)};
  const auto codes = [&](int least, int most) {
    return Array::generate(DType::uint8, scales,
                           [&](int64_t) { return static_cast<double>(random.integer(least, most)); });
  };
  const double usual = layout.format == Format::int4 ? 0.03 : 0.001;
  w.scales =
      layout.scales == DType::uint8 ? codes(116, 118) : random.uniform(layout.scales, scales, usual / 2, usual * 2);
  if (layout.has_extra) w.zeros = codes(0, 15);
  return w;
}

}  // namespace verglas::test
