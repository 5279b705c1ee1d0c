// A few tokens of a block of channels, as float32 with the channels side by side, whatever the caller's layout.
#pragma once

#include "engines/cpu/simd/rows.h"
#include "engines/cpu/simd/vector.h"
#include "host/elements.h"
#include "ops/conv/sizes.h"

namespace verglas::cpu::VERGLAS_ISA::convolution {

/// `filter` works on this many tokens at once, and tiles hold a multiple of it.
constexpr int kTokenGroup = 4;
constexpr int64_t kMostTokens = 240;

/// How a problem is divided. A task is one block of channels, through every sequence, so no sum depends on the threads.
struct Tiling {
  int64_t channels, pitch, tokens, tasks;

  Tiling(const conv::Sizes& s, const TensorSpec& x, int threads) {
    // Long runs along the contiguous axis, in a tile that stays in the cache.
    const bool along_time = conv::is_time_contiguous(x);
    tokens = along_time ? kMostTokens : 8;
    const int64_t most = along_time ? 16 : std::min<int64_t>(8192 / s.width, 2048);
    const int64_t waves = std::max<int64_t>((s.channels + threads * most - 1) / (threads * most), 1);
    channels = padded(std::max<int64_t>((s.channels + threads * waves - 1) / (threads * waves), 1));
    tasks = (s.channels + channels - 1) / channels;
    // Rows that lie a large power of two apart would fight over the same sets of the cache.
    pitch = channels % 256 == 0 ? channels + 16 : channels;
  }
};

/// The channels of one task. Its tiles are arrays of rows, `pitch` floats apart.
struct Block {
  int64_t first, count, pitch;

  Block(const Tiling& tiling, int64_t task, int64_t channels)
      : first(task * tiling.channels), count(std::min(tiling.channels, channels - first)), pitch(tiling.pitch) {}

  void clear(float* tile, int64_t rows) const { std::fill_n(tile, rows * pitch, 0.0F); }

  // One column of a [C], [C,W] or [N,C,L] tensor.
  void load_column(float* row, const TensorView& x, int64_t slot, int64_t column) const {
    load_row(row, x, column_offset(x, slot, column), x.strides[x.rank() / 3], count);
  }
  void store_column(const float* row, const TensorView& x, int64_t slot, int64_t column) const {
    store_row(row, x, column_offset(x, slot, column), x.strides[x.rank() / 3], count);
  }

  /// `tokens` tokens of a [B,T,C] tensor, from t on.
  void load(float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const;
  void store(const float* tile, const TensorView& x, int64_t batch, int64_t t, int64_t tokens) const;

 private:
  int64_t column_offset(const TensorView& x, int64_t slot, int64_t column) const {
    return x.rank() == 3 ? host::offset_of(x, slot, first, column) : first * x.strides[0] + column * x.strides[-1];
  }
};

/// Calls `finish(offset, sums)` for each vector of the first `tokens` rows, rounded up to a group, where
/// sums[t] = start + the sum over j < width of taps[j * tap_step] input[t + j].
template <class Finish>
void filter(const Block& block, const float* input, int64_t tokens, const float* start, const float* taps,
            int64_t tap_step, int64_t width, const Finish& finish) {
  const int64_t pitch = block.pitch;
  for (int64_t t = 0; t < tokens; t += kTokenGroup) {
    for (int64_t c = 0; c < pitch; c += kLanes) {
      Vec sums[kTokenGroup];
      for (Vec& sum : sums) sum = start != nullptr ? load(start + c) : Vec{};
      for (int64_t j = 0; j < width; ++j) {
        const Vec tap = load(taps + j * tap_step * pitch + c);
        for (int i = 0; i < kTokenGroup; ++i) sums[i] += tap * load(input + (t + i + j) * pitch + c);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kTokenGroup; ++i) finish((t + i) * pitch + c, sums[i]);
    }
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA::convolution
