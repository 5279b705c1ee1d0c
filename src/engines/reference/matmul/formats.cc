// Quantise, dequantise, amax and Hadamard. The quantiser is defined in float32, so here alone that is what is used.
#include "engines/reference/matmul/values.h"
#include "verglas/ops/hadamard_backward.h"

namespace verglas::reference {
namespace {

using namespace matmul;

// The first code whose value is at least x, or the largest finite one.
uint32_t code_above(Number number, float x) {
  const uint32_t last = number == Number::e2m1       ? 7
                        : number == Number::e4m3     ? 0x7E
                        : number == Number::e5m2     ? 0x7B
                        : number == Number::bfloat16 ? 0x7F7F
                                                     : 0xFE;
  uint32_t code = 0;
  for (uint32_t step = std::bit_floor(last); step > 0; step /= 2) {
    if (code + step <= last && decode(number, code + step - 1) < x) code += step;
  }
  return code;
}

uint32_t nearest_code(Number number, float magnitude) {
  const uint32_t above = code_above(number, magnitude);
  if (above == 0) return 0;
  const float middle = (decode(number, above - 1) + decode(number, above)) / 2;
  return magnitude < middle || (magnitude == middle && above % 2 == 1) ? above - 1 : above;
}

uint32_t scale_for(Encoding encoding, float amax, float norm) {
  const float wanted = amax * norm / largest(encoding.data);
  const bool is_nan = !std::isfinite(amax) || std::isnan(wanted) || norm <= 0;
  if (encoding.scale == Number::float32) return is_nan ? kNanBits : bits_of(wanted);
  if (encoding.scale == Number::bfloat16) return is_nan ? kNanBits >> 16 : nearest_code(encoding.scale, wanted);
  if (is_nan) return encoding.scale == Number::e4m3 ? 0x7F : 0xFF;
  return encoding.scale == Number::e8m0 ? code_above(Number::e8m0, wanted) : nearest_code(encoding.scale, wanted);
}

uint32_t data_code(Number number, float x) {
  if (number == Number::int4) return static_cast<uint32_t>(std::clamp(std::nearbyint(x), -7.0F, 7.0F) + kMiddleCode);
  return nearest_code(number, std::abs(x)) | uint32_t{std::signbit(x)} << (bits_in(number) - 1);
}

void put_element(const Matrix& q, int64_t b, int64_t row, int64_t column, float x) {
  const float scale = q.scale(b, row, column);
  const uint32_t code = data_code(q.encoding.data, scale > 0 ? x * q.norm(b) / scale : 0);
  std::byte& byte = *q.address(b, row, column);
  byte = q.encoding.packing() == 1 && column % 2 == 1 ? byte | static_cast<std::byte>(code << 4)
                                                      : static_cast<std::byte>(code);
}

// Of each matrix, or of each expert's rows.
std::vector<float> finite_amax(const TensorView& values, const TensorView& offsets) {
  const Matrix x = matrix_of({values});
  const std::vector<int64_t> experts = experts_of_rows(offsets, x.rows);
  std::vector<float> amax(offsets ? offsets.shape[0] : x.batch);
  for (int64_t b = 0; b < x.batch; ++b) {
    for (int64_t row = 0; row < x.rows && experts[row] >= 0; ++row) {
      for (int64_t column = 0; column < x.columns; ++column) {
        const auto value = static_cast<float>(value_at(x, b, row, column));
        if (std::isfinite(value)) amax[b + experts[row]] = std::max(amax[b + experts[row]], std::abs(value));
      }
    }
  }
  return amax;
}

void quantize(const Quantize& op, const Quantize::Inputs<TensorView>& in, const Quantize::Outputs<TensorView>& out) {
  const Matrix x = matrix_of({in.x});
  const Matrix q = matrix_of({out.data, out.scales, out.norm ? out.norm : in.norm}, op.format, op.axis);
  if (out.norm) {
    const std::vector<float> amax = finite_amax(in.x, in.offsets);
    for (int64_t b = 0; b < q.batch; ++b)
      host::put(out.norm, norm_for(q.encoding, in.offsets ? std::ranges::max(amax) : amax[b]), b);
  }
  const bool along_tokens = op.axis == Axis::tokens;
  const int64_t width = q.encoding.block(), height = 1 << q.scale_row_shift;
  const auto sources =
      source_rows(in.offsets, x.rows, along_tokens ? width : 1, along_tokens ? q.columns : q.rows, out.padded_offsets);
  const auto quantize_block = [&](int64_t b, int64_t top, int64_t left) {
    const auto for_each_value = [&](auto visit) {
      for (int64_t row = top; row < std::min(top + height, q.rows); ++row) {
        for (int64_t column = left; column < std::min(left + width, q.columns); ++column) {
          const int64_t token = sources[along_tokens ? column : row];
          visit(row, column, token < 0 ? 0 : static_cast<float>(value_at(x, b, token, along_tokens ? row : column)));
        }
      }
    };
    float amax = 0;
    for_each_value(
        [&](int64_t, int64_t, float value) { amax = std::isnan(value) ? kInfinity : std::max(amax, std::abs(value)); });
    q.set_scale(b, top, left, scale_for(q.encoding, amax, q.norm(b)));
    for_each_value([&](int64_t row, int64_t column, float value) { put_element(q, b, row, column, value); });
  };
  host::fill(out.scales, 0);
  for (int64_t b = 0; b < q.batch; ++b) {
    for (int64_t top = 0; top < q.rows; top += height) {
      for (int64_t left = 0; left < q.columns; left += width) quantize_block(b, top, left);
    }
  }
}

void dequantize(const Dequantize& op, const Dequantize::Inputs<TensorView>& in,
                const Dequantize::Outputs<TensorView>& out) {
  const Matrix q = matrix_of({in.data, in.scales, in.norm, in.zeros}, op.format, op.axis);
  const Matrix y = matrix_of({out.y}, Format::none, op.axis);
  for (int64_t b = 0; b < q.batch; ++b) {
    for (int64_t row = 0; row < q.rows; ++row) {
      for (int64_t column = 0; column < q.columns; ++column) {
        host::store({y.address(b, row, column), out.y}, 0, value_at(q, b, row, column));
      }
    }
  }
}

void amax(const Amax& /*op*/, const Amax::Inputs<TensorView>& in, const Amax::Outputs<TensorView>& out) {
  const std::vector<float> values = finite_amax(in.x, in.offsets);
  for (size_t e = 0; e < values.size(); ++e) host::put(out.amax, values[e], e);
}

void hadamard(const Hadamard& op, const Hadamard::Inputs<TensorView>& in, const Hadamard::Outputs<TensorView>& out) {
  const bool along_tokens = op.axis == Axis::tokens;
  const int64_t padding = along_tokens ? std::max(op.size, op.pad_to.value_or(0)) : 1;
  const auto sources = source_rows(in.offsets, in.x.shape[0], padding, out.y.shape[0], out.padded_offsets);
  for (int64_t m = 0; m < out.y.shape[0]; ++m) {
    for (int64_t k = 0; k < out.y.shape[1]; ++k) {
      const int64_t i = (along_tokens ? m : k) % op.size;
      double sum = 0;
      for (int64_t j = 0; j < op.size; ++j) {
        const int64_t token = sources[along_tokens ? m - i + j : m];
        const double x = token < 0 ? 0 : host::at(in.x, token, along_tokens ? k : k - i + j);
        const bool negative = (std::popcount(static_cast<uint64_t>(i & j)) % 2 == 1) != (factor_at(in.signs, j) < 0);
        sum += negative ? -x : x;
      }
      host::put(out.y, sum / std::sqrt(op.size), m, k);
    }
  }
}

void flip_signs(const FlipSigns& /*op*/, const FlipSigns::Inputs<TensorView>& in,
                const FlipSigns::Outputs<TensorView>& out) {
  for (int64_t m = 0; m < in.x.shape[0]; ++m) {
    for (int64_t k = 0; k < in.x.shape[1]; ++k) {
      const double x = host::at(in.x, m, k);
      host::put(out.y, host::at(in.signs, k % in.signs.shape[0]) < 0 ? -x : x, m, k);
    }
  }
}

}  // namespace

void add_formats(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<Quantize>(quantize));
  kernels.push_back(kernel_of<Dequantize>(dequantize));
  kernels.push_back(kernel_of<Amax>(amax));
  kernels.push_back(kernel_of<Hadamard>(hadamard));
  kernels.push_back(kernel_of<FlipSigns>(flip_signs));
}

}  // namespace verglas::reference
