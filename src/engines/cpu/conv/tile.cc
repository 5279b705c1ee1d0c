#include "engines/cpu/conv/tile.h"

#include <utility>

namespace verglas::cpu::VERGLAS_ISA::convolution {
namespace {

// How many of the tokens move as lines along time, and are transposed in squares.
int64_t in_squares(const TensorView& x, int64_t tokens) {
  return conv::is_time_contiguous(x) ? tokens / kLanes * kLanes : 0;
}

// Interleaves the first or the second halves of a and b.
template <int Half, int... Lane>
Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (Lane % 2 * kLanes + Half * kLanes / 2 + Lane / 2)...);
}

// A square of kLanes rows. Each pass of zips moves one bit of an element's row number into its column number.
void transpose(float* to, int64_t to_pitch, const float* from, int64_t from_pitch) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  std::array<Vec, kLanes> rows;
  for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_pitch);
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    const std::array<Vec, kLanes> before = rows;
    for (int i = 0; i < kLanes / 2; ++i) {
      rows[2 * i] = zip<0>(before[i], before[i + kLanes / 2], kAll);
      rows[2 * i + 1] = zip<1>(before[i], before[i + kLanes / 2], kAll);
    }
  }
  for (int i = 0; i < kLanes; ++i) store(to + i * to_pitch, rows[i]);
}

}  // namespace

void Block::load(float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const {
  const int64_t origin = host::offset_of(x, batch, t, first), length = in_squares(x, tokens);
  float lines[kLanes][kMostTokens];
  for (int64_t c = 0; length > 0 && c < count; c += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i)
      load_row(lines[i], x, origin + std::min(c + i, count - 1) * x.strides[2], 1, length);
    for (int64_t i = 0; i < length; i += kLanes) transpose(tile + i * pitch + c, pitch, lines[0] + i, kMostTokens);
  }
  for (int64_t i = length; i < tokens; ++i)
    load_row(tile + i * pitch, x, origin + i * x.strides[1], x.strides[2], count);
}

void Block::store(const float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const {
  const int64_t origin = host::offset_of(x, batch, t, first), length = in_squares(x, tokens);
  float lines[kLanes][kMostTokens];
  for (int64_t c = 0; length > 0 && c < count; c += kLanes) {
    for (int64_t i = 0; i < length; i += kLanes) transpose(lines[0] + i, kMostTokens, tile + i * pitch + c, pitch);
    for (int64_t i = 0; i < kLanes && c + i < count; ++i)
      store_row(lines[i], x, origin + (c + i) * x.strides[2], 1, length);
  }
  for (int64_t i = length; i < tokens; ++i)
    store_row(tile + i * pitch, x, origin + i * x.strides[1], x.strides[2], count);
}

}  // namespace verglas::cpu::VERGLAS_ISA::convolution
