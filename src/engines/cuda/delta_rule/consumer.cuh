// The scan's consumer: a warp that carries 16 columns of the state along a sequence, chunk by chunk.
//
// It keeps them transposed, in float32 accumulators, for the whole sequence. Once rounded, they are already the A
// operand of the next MMA, so the warps of a block share nothing but the prepared chunk.
#pragma once

#include "engines/cuda/delta_rule/producer.cuh"

namespace verglas::cuda_engine::delta_rule {

template <int Planes, int KeyBlocks>
class Consumer {
 public:
  using F = Factor<Planes>;

  __device__ static constexpr PreparedChunk layout() { return {Planes, KeyBlocks}; }

  /// `column` counts blocks along V.
  __device__ Consumer(int column, const PreparedChunk& prepared) : column_(column), k_(prepared.k()) {}

  __device__ void set_identity() {
    unrolled<KeyBlocks>([&](int j) {
      state_[j] =
          Block::of([&](int half, int i) { return row_channel_of(column_, half) == channel_of(j) + i ? 1.0F : 0.0F; });
    });
  }

  /// Zero for a negative slot.
  __device__ void load(const States& from, int64_t slot, int head) {
    Quad quads[KeyBlocks][2];
    window(from, slot, head).load(quads);
    unrolled<KeyBlocks>([&](int j) { state_[j] = {quads[j][0], quads[j][1]}; });
    if (!from.v_first) transpose();
  }

  __device__ void store(const States& to, int64_t slot, int head) {
    if (!to.v_first) transpose();
    Quad quads[KeyBlocks][2];
    unrolled<2 * KeyBlocks>([&](int n) { quads[n / 2][n % 2] = state_[n / 2].rows[n % 2]; });
    window(to, slot, head).store(quads);
    if (!to.v_first) transpose();
  }

  /// One chunk forward. `z` may be null, for zero. Keeps S and U where it is given places for them.
  __device__ void advance(const char* prepared, const char* z, bool with_output, Block (&o)[2], char* kept_state,
                          char* kept_u) {
    Block r[2] = {};
    unrolled<KeyBlocks>([&](int j) {
      const F s = rounded_state(j, kept_state);
      unrolled<2>([&](int a) {
        multiply_add(r[a], s, read<false>(prepared + layout().e(), 2 * j + a));
        if (with_output) multiply_add(o[a], read<false>(prepared + layout().q(), 2 * j + a), s);
      });
    });
    unrolled<2>([&](int a) {
      const Block erased = r[a].times_columns(factors(prepared, kErase, a));
      const F written = z != nullptr ? read<true>(z, a) : F{};
      r[a] = Block::of([&](int half, int i) { return written(half, i) + erased(half, i); });
    });
    // T - I, so that the largest term is never rounded. It has two planes in every call: with repeated keys all its
    // rows hold the same entries, whose rounding errors would add up over the chunk.
    const F rounded[2] = {F(r[0]), F(r[1])};
    for_each_lower(
        [&](int a, int b) { multiply_add(r[a], rounded[b], read<false, 2>(prepared + layout().t(), a + b)); });
    const F carried[2] = {scaled(r[0], prepared, kCarry, 0), scaled(r[1], prepared, kCarry, 1)};
    unrolled<KeyBlocks>([&](int j) {
      decay(prepared, j);
      unrolled<2>([&](int a) { multiply_add(state_[j], carried[a], read<true>(prepared + k_, 2 * j + a)); });
    });
    const F u[2] = {F(r[0]), F(r[1])};
    if (with_output) {
      unrolled<2>([&](int a) { o[a] = o[a].times_rows(factors(prepared, kRead, a)); });
      for_each_lower([&](int a, int b) { multiply_add(o[a], read<false>(prepared + layout().p(), a + b), u[b]); });
    }
    keep(u, kept_u);
  }

  /// One chunk backward, with the state as D. `d_o_blocks` may be null, for zero.
  __device__ void retreat(const char* prepared, const char* d_o_blocks, char* kept_state, char* kept_dz) {
    F d_o[2] = {};
    if (d_o_blocks != nullptr) unrolled<2>([&](int a) { d_o[a] = read<true>(d_o_blocks, a); });
    Block r[2] = {};
    unrolled<KeyBlocks>([&](int j) {
      const F d = rounded_state(j, kept_state);
      unrolled<2>([&](int a) { multiply_add(r[a], d, read<false>(prepared + k_, 2 * j + a)); });
    });
    unrolled<2>([&](int a) { r[a] = r[a].times_columns(factors(prepared, kCarry, a)); });
    for_each_lower([&](int a, int b) { multiply_add(r[b], d_o[a], read<true>(prepared + layout().p(), a + b)); });
    // With similar keys T takes differences of large sums, and dg adds up the errors, so this one has two planes.
    const Factor<2> sums[2] = {Factor<2>(r[0]), Factor<2>(r[1])};
    for_each_lower([&](int a, int b) { multiply_add(r[b], sums[a], read<true, 2>(prepared + layout().t(), a + b)); });
    F reads[2], erases[2];
    unrolled<2>([&](int a) {
      reads[a] = scaled(Block::of(d_o[a]), prepared, kRead, a);
      erases[a] = scaled(r[a], prepared, kErase, a);
    });
    unrolled<KeyBlocks>([&](int j) {
      decay(prepared, j);
      unrolled<2>([&](int a) {
        multiply_add(state_[j], reads[a], read<true>(prepared + layout().q(), 2 * j + a));
        multiply_add(state_[j], erases[a], read<true>(prepared + layout().e(), 2 * j + a));
      });
    });
    keep({F(r[0]), F(r[1])}, kept_dz);
  }

 private:
  template <bool Transposed, int Count = Planes>
  __device__ static Factor<Count> read(const char* array, int index) {
    if constexpr (is_staged(layout())) {
      return Factor<Count>::template load_shared<Transposed>(array, index);
    } else {
      return Transposed ? Factor<Count>::load(array, index).transposed() : Factor<Count>::load(array, index);
    }
  }

  __device__ static const float* factors(const char* prepared, PerStep which, int a) {
    return reinterpret_cast<const float*>(prepared + layout().steps(which)) + 16 * a;
  }
  __device__ static F scaled(const Block& by_step, const char* prepared, PerStep which, int a) {
    return F(by_step.times_columns(factors(prepared, which, a)));
  }

  __device__ Window<KeyBlocks, 16, 2, 2> window(const States& x, int64_t slot, int head) const {
    return {x, slot, head, row_channel_of(x.v_first ? column_ : 0, 0), channel_of(x.v_first ? 0 : column_)};
  }

  __device__ void transpose() {
    unrolled<KeyBlocks>([&](int j) { state_[j] = transposed(state_[j]); });
  }

  __device__ F rounded_state(int j, char* kept) const {
    const F s(state_[j]);
    if (kept != nullptr) s.store(kept, column_ * KeyBlocks + j);
    return s;
  }

  __device__ void keep(const F (&x)[2], char* kept) const {
    if (kept != nullptr) unrolled<2>([&](int a) { x[a].transposed().store(kept, 2 * column_ + a); });
  }

  __device__ void decay(const char* prepared, int j) {
    const float4 factors = reinterpret_cast<const float4*>(prepared + layout().decay())[channel_of(j) / 4];
    const Quad d{factors.x, factors.y, factors.z, factors.w};
    state_[j] = Block::of([&](int half, int i) { return d[i] * state_[j](half, i); });
  }

  int column_, k_;
  Block state_[KeyBlocks];
};

}  // namespace verglas::cuda_engine::delta_rule
