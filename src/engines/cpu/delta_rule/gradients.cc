#include "engines/cpu/delta_rule/gradients.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

Gradients::Gradients(WorkspaceAllocator& allocator, const delta::Sizes& sizes)
    : do_dz_(allocator, 2 * kChunk, sizes.value_size),
      factor_(allocator, sizes.value_size, 2 * kChunk),
      product_(allocator, sizes.key_size, 2 * kChunk),
      d_scores_(allocator, kChunk, 2 * kChunk),
      overlap_(allocator.allocate<float>(padded(sizes.key_size))) {
  for (Matrix* x : {&dq, &dk, &de, &dg}) *x = Matrix(allocator, kChunk, sizes.key_size);
}

void Gradients::solve(const Head& head, const Chunk& chunk, const TensorView& d_o, Matrix d_state) const {
  const int rows = chunk.rows;
  const int64_t width = chunk.value_size;
  const Matrix dz = minus_dz(chunk);
  multiply(dz, plain(chunk.kr), d_state, {rows, chunk.key_size, width});
  for (int j = rows - 1; j >= 0; --j) {
    const delta::Step& step = chunk.steps[j];
    step.out_head >= 0 ? read_row(do_dz_[j], d_o, head.batch, step.token, step.out_head)
                       : fill_row(do_dz_[j], width, 0);
    float* row = dz[j];
    add_rows(row, chunk.p[j] + j, chunk.p.stride, do_dz_.from(j), rows - j, width);
    set_row(row, width, [=](int64_t c) { return -load(row + c); });
    add_rows(row, chunk.minus_a[j + 1] + j, chunk.minus_a.stride, dz.from(j + 1), rows - j - 1, width);
  }
}

void Gradients::retreat(const Chunk& chunk, Matrix d_state) const {
  multiply(d_state, transposed(chunk.qg_eg), do_dz_, {chunk.key_size, 2 * chunk.rows, chunk.value_size}, chunk.decay);
}

// Leaves dQg in dq, dEg in de and dKr in dk. The lanes past the steps hold garbage, which no other lane sees.
void Gradients::multiply_by_states(const Chunk& chunk, Matrix state, Matrix d_state) const {
  const int rows = chunk.rows;
  const int64_t keys = chunk.key_size, values = chunk.value_size;
  for (int i = 0; i < rows; ++i) {
    for (float* row : {dq[i], de[i], dk[i], overlap_}) store(row + padded(keys) - kLanes, Vec{});
  }
  transpose(factor_, do_dz_, 2 * rows, values);
  multiply(d_scores_, plain(chunk.u()), factor_, {rows, values, 2 * rows});
  multiply(product_, plain(state), factor_, {keys, values, 2 * rows});
  transpose(dq, product_, keys, rows);
  transpose(de, product_.from(0, rows), keys, rows);

  transpose(factor_, chunk.u(), rows, values);
  multiply(product_, plain(d_state), factor_, {keys, values, rows});
  transpose(dk, product_, keys, rows);
  for (int64_t c = 0; c < keys; ++c) overlap_[c] = dot(state[c], d_state[c], values);
}

// One vector of channels. The decay of step t scales whatever is written before t and read at or after it. Its
// gradient sums exactly those terms, so nothing cancels and it is as accurate under a steep gate as under a mild one.
void Gradients::undo_decays(const Chunk& chunk, int64_t channel) const {
  const int rows = chunk.rows;
  // Copies, which the compiler need not read again after each store.
  const Matrix q = chunk.q, e = chunk.e, d = chunk.d, dq = this->dq, de = this->de, dg = this->dg;
  const auto at = [channel](Matrix x, int row) { return load(x[row] + channel); };
  const auto add = [channel](Matrix x, int row, Vec value) { store(x[row] + channel, load(x[row] + channel) + value); };

  // With a key as the source, `reach` is that key decayed, and `pull` is the gradient of the decayed key from the
  // steps still to come. The entering state is a source too, with a key of ones.
  Vec reach[kChunk];
  Vec decayed = splat(1);
  for (int i = 0; i < rows; ++i) reach[i] = decayed *= at(d, i);
  Vec pull = load(overlap_ + channel);
  for (int i = rows - 1; i >= 0; --i) {
    pull += at(q, i) * at(dq, i) + at(e, i) * at(de, i);
    store(dg[i] + channel, reach[i] * pull);
    store(dq[i] + channel, reach[i] * at(dq, i));
    store(de[i] + channel, reach[i] * at(de, i));
    pull *= at(d, i);
  }

  for (int j = 0; j < rows; ++j) {
    const float *dp = d_scores_[j], *da = dp + rows;
    decayed = at(chunk.k, j);
    add(dq, j, dp[j] * decayed);
    for (int i = j + 1; i < rows; ++i) reach[i] = decayed *= at(d, i);
    pull = at(dk, j);
    for (int i = rows - 1; i > j; --i) {
      pull += dp[i] * at(q, i) + da[i] * at(e, i);
      add(dg, i, reach[i] * pull);
      add(dq, i, reach[i] * dp[i]);
      add(de, i, reach[i] * da[i]);
      pull *= at(d, i);
    }
    store(dk[j] + channel, pull + dp[j] * at(q, j));
  }
}

void Gradients::differentiate(const Chunk& chunk, Matrix state, Matrix d_state) const {
  multiply_by_states(chunk, state, d_state);
  for (int64_t channel = 0; channel < chunk.key_size; channel += kLanes) undo_decays(chunk, channel);
}

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
