#include "engines/cpu/conv/tile.h"

namespace verglas::cpu::VERGLAS_ISA::convolution {
namespace {

bool should_transpose(const TensorView& x, int64_t tokens) { return conv::is_time_contiguous(x) && tokens >= kLanes; }

}  // namespace

void Block::load(float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const {
  const int64_t origin = host::offset_of(x, batch, t, first);
  if (!should_transpose(x, tokens)) {
    for (int64_t i = 0; i < tokens; ++i) load_row(tile + i * pitch, x, origin + i * x.strides[1], x.strides[2], count);
    return;
  }
  float line[kMostTokens];
  for (int64_t c = 0; c < count; ++c) {
    load_row(line, x, origin + c * x.strides[2], 1, tokens);
    for (int64_t i = 0; i < tokens; ++i) tile[i * pitch + c] = line[i];
  }
}

void Block::store(const float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const {
  const int64_t origin = host::offset_of(x, batch, t, first);
  if (!should_transpose(x, tokens)) {
    for (int64_t i = 0; i < tokens; ++i) store_row(tile + i * pitch, x, origin + i * x.strides[1], x.strides[2], count);
    return;
  }
  float line[kMostTokens];
  for (int64_t c = 0; c < count; ++c) {
    for (int64_t i = 0; i < tokens; ++i) line[i] = tile[i * pitch + c];
    store_row(line, x, origin + c * x.strides[2], 1, tokens);
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA::convolution
