#include "engines/hopper/delta_rule/waves.cuh"
#include "host/carved_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

// Bytes for each token and value head.
constexpr int64_t kBudget = 3500;
// A smaller wave would not give each SM a chunk.
constexpr int64_t kLeastBudget = 16 << 20;

void narrow(std::initializer_list<TensorView*> tensors, int64_t first, int64_t count) {
  for (TensorView* x : tensors) {
    if (!*x) continue;
    x->shape[0] = count;
    *x = {x->as<std::byte>() + first * x->strides[0] * size_of(x->dtype), *x};
  }
}

}  // namespace

WaveScratch::WaveScratch(const Setup& setup, Carver& workspace, DType dtype, const TensorView& cu_seqlens) {
  const delta::Sizes& s = setup.sizes;
  const bool vector = setup.has_vector_gate();
  parameters = {.channels = vector ? kHead : 1};
  if (setup.op.use_gate_in_kernel) {
    // These come first, so that every wave finds them in the same place.
    parameters.totals = workspace.take<float2>(s.v_heads * parameters.channels);
    parameters.data = workspace.take<float2>(setup.places() * parameters.channels);
  }
  segments = setup.schedule.carve(workspace, cu_seqlens, true);
  summaries = setup.carve_summaries(workspace);
  d_summaries = setup.carve_summaries(workspace);
  records = setup.carve_records(workspace);
  d_records = vector ? records : setup.carve_records(workspace);
  states = workspace.take<ChunkState>(setup.places());
  d_states = workspace.take<ChunkState>(setup.places());
  if (dtype == DType::float16) {
    scales = workspace.take<ChunkScales>(setup.places());
    d_scales = workspace.take<ChunkScales>(setup.places());
  }
  u = carve_tensor(workspace, dtype, {s.batch, s.tokens, s.v_heads, kHead});
  if (vector && s.v_heads > s.k_heads) d_q = u, d_k = carve_tensor(workspace, dtype, u.shape);
  u.shape[3] = s.value_size;
}

DeltaRuleBackward::Inputs<TensorView> Wave::part_of(DeltaRuleBackward::Inputs<TensorView> in) const {
  const int64_t count = setup.sizes.sequences;
  narrow({&in.initial_state, &in.d_final_state}, first, count);
  narrow({&in.cu_seqlens}, first, count + 1);
  if (!setup.schedule.packed) narrow({&in.q, &in.k, &in.v, &in.g, &in.beta, &in.b, &in.w, &in.d_o}, first, count);
  return in;
}

DeltaRuleBackward::Outputs<TensorView> Wave::part_of(DeltaRuleBackward::Outputs<TensorView> out) const {
  const int64_t count = setup.sizes.sequences;
  narrow({&out.d_initial_state}, first, count);
  if (!setup.schedule.packed)
    narrow({&out.d_q, &out.d_k, &out.d_v, &out.d_g, &out.d_beta, &out.d_b, &out.d_w}, first, count);
  return out;
}

Waves::Waves(const DeltaRule& op, const delta::Sizes& sizes, bool packed, DType dtype, int processors)
    : op_(op), sizes_(sizes), packed_(packed), dtype_(dtype), processors_(processors), length_(sizes.sequences) {
  const int64_t budget = std::max(kBudget * sizes.batch * sizes.tokens * sizes.v_heads, kLeastBudget);
  while (length_ > 1 && workspace_bytes() > budget) {
    const int64_t more = gpu::ceil_div(sizes.sequences, length_ - 1);
    length_ = gpu::ceil_div(sizes.sequences, more);
  }
  may_cut_ = true;
  may_cut_ = workspace_bytes() <= budget;
}

Wave Waves::operator[](int64_t index) const {
  delta::Sizes sizes = sizes_;
  sizes.sequences = std::min(length_, sizes_.sequences - index * length_);
  if (!packed_) sizes.batch = sizes.sequences;
  return {index * length_, Setup(op_, sizes, packed_, processors_, 2, may_cut_)};
}

int64_t Waves::workspace_bytes() const {
  const auto bytes_of = [&](int64_t index) {
    Carver workspace;
    [[maybe_unused]] const WaveScratch measured((*this)[index].setup, workspace, dtype_, {});
    return workspace.bytes();
  };
  // Having fewer sequences, the last may be prepared ahead or cut.
  return std::max(bytes_of(0), bytes_of(count() - 1));
}

std::string Waves::detail() const {
  return concat((*this)[0].setup.detail(), count() > 1 ? concat(", in ", count(), " waves of ", length_) : "");
}

}  // namespace verglas::hopper::delta_rule
