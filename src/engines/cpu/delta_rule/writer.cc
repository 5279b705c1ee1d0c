#include "engines/cpu/delta_rule/writer.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

// The lanes past `count` are zero.
float sum_of(const float* row, int64_t count) {
  Vec sums{};
  for (int64_t i = 0; i < count; i += kLanes) sums += load(row + i);
  return sum(sums);
}

}  // namespace

Writer::Writer(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes)
    : q_sums_(allocator, sizes.q_heads < sizes.v_heads ? sizes.tokens : 0, sizes.key_size),
      k_sums_(allocator, sizes.k_heads < sizes.v_heads ? sizes.tokens * op.num_householder : 0, sizes.key_size) {}

// Sums the gradient of a normalised q or k over its group of value heads. The last of them writes it.
void Writer::write_key(const Head& head, float* gradient, Matrix sums, int group, const TensorView& x,
                       const TensorView& dx, int64_t row, int64_t x_head) {
  const int64_t size = x.shape[3], place = head.index % group;
  if (place > 0) set_row(gradient, size, [&](int64_t c) { return load(gradient + c) + load(sums[row] + c); });
  if (place + 1 < group) {
    std::copy_n(gradient, padded(size), sums[row]);
    return;
  }
  if (head.params.op.use_qk_l2norm_in_kernel) {
    float* input = second_;
    read_row(input, x, head.batch, row, x_head);
    const float square = dot(input, input, size) + static_cast<float>(delta::kNormEpsilon);
    const float along = dot(input, gradient, size) / square, shrink = 1 / std::sqrt(square);
    set_row(gradient, size, [=](int64_t c) { return shrink * (load(gradient + c) - along * load(input + c)); });
  }
  write_row(gradient, dx, head.batch, row, x_head);
}

void Writer::write_query(const Head& head, const Chunk& chunk, const Gradients& gradients, int row,
                         const Outputs& out) {
  const auto& [op, in, sizes, steps] = head.params;
  const auto scale = static_cast<float>(delta::scale_of(op, sizes));
  float* dq = gradients.dq[row];
  set_row(dq, sizes.key_size, [=](int64_t c) { return scale * load(dq + c); });
  write_key(head, dq, q_sums_, steps.q_group(), in.q, out.d_q, chunk.steps[row].token, chunk.steps[row].q_head);
}

void Writer::write_update(const Head& head, const Chunk& chunk, const Gradients& gradients, int row,
                          const Outputs& out) {
  const auto& [op, in, sizes, steps] = head.params;
  const int64_t update = chunk.steps[row].update, keys = sizes.key_size, values = sizes.value_size;
  const float *k = chunk.k[row], *b = chunk.b[row], *v = chunk.v[row], *w = chunk.w[row];
  const float *de = gradients.de[row], *minus_dz = gradients.minus_dz(chunk)[row];
  float* dk = gradients.dk[row];
  set_row(dk, keys, [=](int64_t c) { return load(dk + c) + load(b + c) * load(de + c); });
  write_key(head, dk, k_sums_, steps.k_group(), in.k, out.d_k, update, head.index / steps.k_group());
  set_row(first_, values, [=](int64_t c) { return -load(w + c) * load(minus_dz + c); });
  write_row(first_, out.d_v, head.batch, update, head.index);

  const bool squashed = op.use_beta_sigmoid_in_kernel;
  const auto slope = [squashed](Vec value, float most) { return squashed ? value * (1.0F - value / most) : splat(1); };
  const float most_b = op.allow_neg_eigval ? 2 : 1;
  if (in.beta) {
    const float d_beta = (dot(k, de, keys) - dot(v, minus_dz, values)) * slope(load(b), most_b)[0];
    host::put(out.d_beta, d_beta, head.batch, update, head.index);
    return;
  }
  set_row(first_, keys, [=](int64_t c) { return load(k + c) * load(de + c) * slope(load(b + c), most_b); });
  write_row(first_, out.d_b, head.batch, update, head.index);
  set_row(first_, values, [=](int64_t c) { return -load(v + c) * load(minus_dz + c) * slope(load(w + c), 1); });
  write_row(first_, out.d_w, head.batch, update, head.index);
}

void Writer::write_gate(const Head& head, int64_t token, float* dg, const Outputs& out, Matrix parameters) {
  const DeltaRule& op = head.params.op;
  const bool scalar = out.d_g.rank() == 3;
  if (scalar) store(dg, Vec{sum_of(dg, head.params.sizes.key_size)});
  if (op.use_gate_in_kernel) {
    head.read_gate(first_, token);
    for (int64_t c = 0; c < head.gate_width(); c += kLanes) {
      const Vec input = load(first_ + c), g = head.log_decay(input), gradient = load(dg + c);
      const Vec d_input = gradient * head.rate * (op.lower_bound ? g * sigmoid(-head.rate * input) : -sigmoid(input));
      // An infinite input has no gradient, and must not turn the sum into NaN.
      const Vec d_a_log = d_input == 0 ? Vec{} : op.lower_bound ? d_input * input : gradient * g;
      store(dg + c, d_input);
      store(parameters[0] + c, load(parameters[0] + c) + d_a_log);
      store(parameters[1] + c, load(parameters[1] + c) + d_input);
    }
  }
  scalar ? host::put(out.d_g, dg[0], head.batch, token, head.index)
         : write_row(dg, out.d_g, head.batch, token, head.index);
}

void Writer::write(const Head& head, const Chunk& chunk, const Gradients& gradients, const Outputs& out,
                   Matrix parameters) {
  for (int row = 0; row < chunk.rows; ++row) {
    const delta::Step& step = chunk.steps[row];
    if (step.q_head >= 0) write_query(head, chunk, gradients, row, out);
    if (step.update >= 0) write_update(head, chunk, gradients, row, out);
    if (step.decays) write_gate(head, step.token, gradients.dg[row], out, parameters);
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
