// The recurrence on a state that is stored V x K. For a few tokens this is less work than transposing it twice.
#include "engines/cpu/delta_rule/chunk.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

// Takes `Count` values, from `first` on, through step i. With S decayed, o = S' q + (k . q) u.
template <int Count>
void step_values(const Chunk& chunk, int i, Matrix state, int64_t first) {
  const Matrix lines = state.from(first);
  const float *decays = chunk.d[i], *erasers = chunk.e[i], *queries = chunk.q[i], *keys = chunk.k[i];
  const int64_t size = chunk.key_size;
  Vec erased[Count] = {}, read[Count] = {};
  for (int64_t c = 0; c < size; c += kLanes) {
    const Vec decay = load(decays + c), eraser = decay * load(erasers + c), query = decay * load(queries + c);
#pragma GCC unroll 4
    for (int j = 0; j < Count; ++j) erased[j] += load(lines[j] + c) * eraser, read[j] += load(lines[j] + c) * query;
  }
  float u[Count];
#pragma GCC unroll 4
  for (int j = 0; j < Count; ++j) {
    u[j] = chunk.w[i][first + j] * chunk.v[i][first + j] - sum(erased[j]);
    chunk.o()[i][first + j] = sum(read[j]) + chunk.p[i][i] * u[j];
  }
  for (int64_t c = 0; c < size; c += kLanes) {
    const Vec decay = load(decays + c), key = load(keys + c);
#pragma GCC unroll 4
    for (int j = 0; j < Count; ++j) store(lines[j] + c, decay * load(lines[j] + c) + key * u[j]);
  }
}

template <int Count>
void recur_values(const Chunk& chunk, Matrix state, int64_t first) {
  for (; first + Count <= chunk.value_size; first += Count) {
    for (int i = 0; i < chunk.rows; ++i) step_values<Count>(chunk, i, state, first);
  }
  if constexpr (Count > 1) recur_values<1>(chunk, state, first);
}

}  // namespace

void Chunk::recur_transposed(Matrix state) const { recur_values<4>(*this, state, 0); }

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
