#include "engines/cpu/matmul/spans.h"

#include "engines/cpu/simd/rows.h"
#include "host/elements.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

constexpr int kLongestBlock = 128;

using Table = std::array<float, 256>;

constexpr Table table_of(Number number) {
  Table table{};
  for (uint32_t code = 0; code < 1U << bits_in(number); ++code) table[code] = decode(number, code);
  return table;
}

// In the order of `Number`. Looking values up also keeps subnormal arithmetic, which is slow, out of the loops.
constexpr std::array kValues{table_of(Number::e2m1),  table_of(Number::e4m3), table_of(Number::e5m2),
                             table_of(Number::ue5m3), table_of(Number::e8m0), table_of(Number::int4)};

float scale_at(const Matrix& m, const std::byte* address) {
  if (bits_in(m.encoding.scale) > 8) return m.scale_at(address);
  return kValues[static_cast<int>(m.encoding.scale)][static_cast<int>(*address)];
}

TensorView view_at(const Matrix& m, const Span& at) {
  return {m.address(at.batch, at.row, at.column), {.dtype = m.dtype}};
}

template <class Type>
void encode_values(uint8_t* __restrict codes, const float* values, int64_t count, Number number, float norm,
                   float scale) {
  const float ceiling = largest(number);
  const int sign_shift = number == Number::e2m1 ? 3 : 7;
  for (int64_t i = 0; i < count; ++i) {
    const float magnitude = std::abs(values[i]) * norm / scale;
    codes[i] = Type::encode(magnitude < ceiling ? magnitude : ceiling) | bits_of(values[i]) >> 31 << sign_shift;
  }
}

}  // namespace

void load_span(float* values, const Matrix& m, const Span& at, float norm) {
  if (at.count <= 0) return;
  if (!m.is_scaled()) return load_row(values, view_at(m, at), 0, m.column_stride / size_of(m.dtype), at.count);
  const Table& table = kValues[static_cast<int>(m.encoding.data)];
  const auto* codes = reinterpret_cast<const uint8_t*>(m.address(at.batch, at.row, 0));
  const std::byte* scales = m.row_scales(at.batch, at.row);
  const int64_t end = at.column + at.count, stride = m.column_stride;
  for (int64_t column = at.column; column < end;) {
    const int64_t block = column >> m.encoding.block_shift, stop = std::min((block + 1) << m.encoding.block_shift, end);
    const float scale = scale_at(m, scales + m.scale_offset(block)) / norm;
    if (m.encoding.packing() == 0) {
      for (; column < stop; ++column) *values++ = table[codes[column * stride]] * scale;
    } else {
      const float zero = m.zero_offset(at.batch, at.row, column);
      for (; column < stop; ++column)
        *values++ = (table[codes[(column >> 1) * stride] >> (column & 1) * 4 & 15] - zero) * scale;
    }
  }
}

void store_span(const float* values, const Matrix& m, const Span& at) {
  if (m && at.count > 0) store_row(values, view_at(m, at), 0, m.column_stride / size_of(m.dtype), at.count);
}

float amax_of(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7FFFFFFF);
  return float_of(std::min(largest, bits_of(kInfinity)));
}

void store_block(const float* values, const Matrix& m, const Span& at, float amax) {
  const float norm = m.norm(at.batch);
  m.set_scale(at.batch, at.row, at.column, scale_code(m.encoding, amax, norm));
  const float scale = scale_at(m, m.scale_address(at.batch, at.row, at.column));
  const Number number = m.encoding.data;
  std::array<uint8_t, kLongestBlock> codes{};
  if (number == Number::int4) {
    for (int64_t i = 0; i < at.count; ++i)
      codes[i] = int4_code(scale > 0 ? std::clamp(values[i] / scale, -largest(number), largest(number)) : 0);
  } else if (scale > 0) {
    const auto encode = number == Number::e2m1   ? encode_values<E2M1>
                        : number == Number::e4m3 ? encode_values<E4M3>
                                                 : encode_values<E5M2>;
    encode(codes.data(), values, at.count, number, norm, scale);
  }
  auto* first = reinterpret_cast<uint8_t*>(m.address(at.batch, at.row, at.column));
  const int64_t bytes = at.count >> m.encoding.packing(), stride = m.column_stride;
  for (int64_t i = 0; i < bytes; ++i)
    first[i * stride] = bits_in(number) == 4 ? codes[2 * i] | codes[2 * i + 1] << 4 : codes[i];
}

int64_t expert_end(const TensorView& offsets, int64_t expert, int64_t rows) {
  if (expert < 0) return 0;
  return offsets ? std::clamp<int64_t>(host::index_at(offsets, expert), 0, rows) : rows;
}

int64_t find_tiles(RowTile* tiles, Tiling tiling, const Work& work, int64_t rows) {
  int64_t count = 0, begin = 0;
  for (int e = 0; e < work.experts(); ++e) {
    const int64_t end = std::max(begin, expert_end(work.offsets, e, rows));
    for (int64_t i = 0; i < tiling.count(end - begin); ++i) tiles[count++] = tiling.tile(e, begin, end, i);
    if (work.padded_offsets) host::put(work.padded_offsets, static_cast<double>(count * tiling.most), e);
    begin = end;
  }
  return count;
}

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
