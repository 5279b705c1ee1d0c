#include "engines/cpu/matmul/segment.h"

#include <utility>

#include "engines/cpu/simd/rows.h"
#include "engines/cpu/simd/vector.h"
#include "host/elements.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

void round_to(DType dtype, Segment& x, int64_t count) {
  if (dtype == DType::float32) return;
  std::array<uint16_t, kSegment> halves{};
  const TensorView view(halves.data(), {.dtype = dtype});
  store_row(x.data(), view, 0, 1, count);
  load_row(x.data(), view, 0, 1, count);
}

// Calls `move(values, matrix, span)` for each part of c that holds gates or values of the span.
template <class Move>
void for_each_part(Segment& gates, Segment& values, Matrix c, const EpilogueOps& s, const Span& at, Move move) {
  const GluOptions& options = s.options;
  if (!options.is_gated()) return move(gates.data(), c, at);
  if (options.layout == GluLayout::interleaved) {
    const int64_t next = std::exchange(c.column_stride, 2 * c.column_stride);
    move(gates.data(), c, at);
    c.data += next;
    return move(values.data(), c, at);
  }
  const int64_t length = options.layout == GluLayout::halves ? at.count : 32;
  for (int64_t i = 0; i < at.count; i += length) {
    const int64_t gate = options.gate_column(at.column + i);
    move(&gates[i], c, {at.batch, at.row, gate, length});
    move(&values[i], c, {at.batch, at.row, gate + options.value_distance(s.width), length});
  }
}

struct VectorMath {
  static Vec reciprocal(Vec x) { return 1.0F / x; }
  static Vec exp(Vec x) { return VERGLAS_ISA::exp(x); }
  static Vec sigmoid(Vec x) { return VERGLAS_ISA::sigmoid(x); }
};

// Loads c, and calls `use(i, activated)` for each vector.
template <class Use>
void activate_span(Segment& gates, Segment& values, const Matrix& c, const EpilogueOps& s, const Span& at, Use use) {
  for_each_part(gates, values, c, s, at, [](float* to, const Matrix& m, const Span& part) { load_span(to, m, part); });
  with_formula(s.options, [&]<class Formula>(Formula) {
    for (int64_t i = 0; i < at.count; i += kLanes)
      use(i, Formula::template of<VectorMath>(s.options, load(&gates[i]), load(&values[i])));
  });
}

template <int Stride>
void butterflies(float* x, int64_t count, int size) {
  if (Stride >= size) return;
  for (int64_t first = 0; first < count; first += 2 * Stride) {
    for (int i = 0; i < Stride; ++i) {
      const float a = x[first + i], b = x[first + i + Stride];
      x[first + i] = a + b;
      x[first + i + Stride] = a - b;
    }
  }
  if constexpr (Stride < 64) butterflies<2 * Stride>(x, count, size);
}

}  // namespace

void glu_forward(Segment& x, const EpilogueOps& s, const Span& at, float prob) {
  Segment values{};
  activate_span(x, values, s.source, s, at, [&](int64_t i, const Activated<Vec>& a) { store(&x[i], prob * a.y); });
  if (s.hadamard != 0 || s.quantized) round_to(s.dtype, x, at.count);
}

float glu_backward(const Segment& dy, const EpilogueOps& s, const Span& at, float prob, bool live) {
  Segment gates{}, values{}, y{}, terms{};
  if (live) {
    activate_span(gates, values, s.c, s, at, [&](int64_t i, const Activated<Vec>& a) {
      const Vec upstream = load(&dy[i]);
      store(&terms[i], upstream * a.y);
      store(&y[i], prob * a.y);
      store(&gates[i], prob * upstream * a.by_gate);
      store(&values[i], prob * upstream * a.by_value);
    });
  }
  for_each_part(gates, values, s.dc, s, at, store_span);
  store_span(y.data(), s.activated, at);
  std::fill(terms.begin() + at.count, terms.end(), 0.0F);
  Vec total{};
  for (int64_t i = 0; i < at.count; i += kLanes) total += load(&terms[i]);
  return sum(total);
}

void rotate_and_quantize(Segment& x, const Work& work, const Span& at) {
  const EpilogueOps& s = work.epilogue;
  if (s.hadamard != 0) {
    for (int j = 0; work.signs && j < s.hadamard; ++j) {
      if (!(host::at(work.signs, j) < 0)) continue;
      for (int64_t i = j; i < at.count; i += s.hadamard) x[i] = -x[i];
    }
    butterflies<1>(x.data(), at.count, s.hadamard);
    for (int64_t i = 0; i < at.count; ++i) x[i] *= s.hadamard_factor;
    store_span(x.data(), s.rotated, at);
    if (s.quantized) round_to(s.dtype, x, at.count);
  }
  const int64_t block = s.quantized.encoding.block();
  for (int64_t i = 0; s.quantized && i < at.count; i += block) {
    const int64_t count = std::min(block, at.count - i);
    store_block(&x[i], s.quantized, {at.batch, at.row, at.column + i, count}, amax_of(&x[i], count));
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
