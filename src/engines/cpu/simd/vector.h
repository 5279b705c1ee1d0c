// A vector of floats as wide as the instruction set's registers, and elementary functions on it.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

namespace verglas::cpu::VERGLAS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

/// Has the usual operators, also with a scalar on one side; `mask ? a : b` selects by lane.
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

/// `count` rounded up to whole vectors.
constexpr int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

inline Vec splat(float x) { return x - Vec{}; }

inline Vec load(const float* source) {
  Vec x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

inline void store(float* target, Vec x) { std::memcpy(target, &x, sizeof x); }

/// The sum of a vector's lanes, in a tree of halvings.
template <class Vector>
float sum(Vector x) {
  if constexpr (sizeof x == 2 * sizeof(float)) {
    return x[0] + x[1];
  } else {
    return [x]<size_t... Lane>(std::index_sequence<Lane...>) {
      return sum(__builtin_shufflevector(x, x, Lane...) + __builtin_shufflevector(x, x, (Lane + sizeof...(Lane))...));
    }(std::make_index_sequence<sizeof x / sizeof(float) / 2>{});
  }
}

// Both keep a NaN in x.
inline Vec at_least(Vec x, float floor) { return x < floor ? splat(floor) : x; }
inline Vec at_most(Vec x, float ceiling) { return x > ceiling ? splat(ceiling) : x; }

inline Vec abs(Vec x) { return std::bit_cast<Vec>(std::bit_cast<IntVec>(x) & 0x7FFFFFFF); }

/// e^x to 2 ulp. Zero below -87.7 and infinite above 88.3.
inline Vec exp(Vec x) {
  // x = n ln 2 + r. Adding 1.5 x 2^23 rounds to an integer, and leaves it in the low bits with a float's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  x = at_most(at_least(x, -88.0F), 89.0F);
  const Vec shifted = x * 1.442695041F + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  Vec series = splat(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = series * r + term;
  return series * std::bit_cast<Vec>((std::bit_cast<IntVec>(shifted) & 0xFF) << 23);
}

inline Vec sigmoid(Vec x) { return 1.0F / (1.0F + exp(-x)); }

/// The derivative of x sigmoid(x).
inline Vec silu_slope(Vec x) {
  const Vec s = sigmoid(x);
  return s + x * s * (1.0F - s);
}

/// log(1 + e^x).
inline Vec softplus(Vec x) {
  // log(1 + e) = 2 atanh(z) with z = e / (2 + e), which is at most 1/3.
  const Vec e = exp(-abs(x));
  const Vec z = e / (2.0F + e);
  Vec series = splat(1.0F / 13);
  for (const float term : {1.0F / 11, 1.0F / 9, 1.0F / 7, 1.0F / 5, 1.0F / 3, 1.0F}) series = series * (z * z) + term;
  return at_least(x, 0) + 2.0F * z * series;
}

}  // namespace verglas::cpu::VERGLAS_ISA
