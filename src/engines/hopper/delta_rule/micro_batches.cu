#include "engines/hopper/delta_rule/micro_batches.cuh"
#include "host/workspace_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

// The workspace's budget, in bytes for each token and value head.
constexpr int64_t kBudget = 3500;
// The budget of a small call. A smaller micro-batch would not give each SM a chunk.
constexpr int64_t kLeastBudget = 16 << 20;

void narrow(std::initializer_list<TensorView*> tensors, int64_t first, int64_t count) {
  for (TensorView* x : tensors) {
    if (!*x) continue;
    x->shape[0] = count;
    *x = {x->as<std::byte>() + first * x->strides[0] * size_of(x->dtype), *x};
  }
}

}  // namespace

BackwardScratch::BackwardScratch(const Setup& setup, WorkspaceAllocator& workspace, DType dtype,
                                 const TensorView& cu_seqlens) {
  const delta::Sizes& s = setup.sizes;
  const bool vector = setup.has_vector_gate();
  parameters = {.channels = vector ? kHead : 1};
  if (setup.op.use_gate_in_kernel) {
    // These come first, so that every micro-batch finds them in the same place.
    parameters.totals = workspace.allocate<float2>(s.v_heads * parameters.channels);
    parameters.data = workspace.allocate<float2>(setup.places() * parameters.channels);
  }
  segments = setup.schedule.allocate(workspace, cu_seqlens, true);
  summaries = setup.allocate_summaries(workspace);
  d_summaries = setup.allocate_summaries(workspace);
  prepared_chunks = setup.allocate_prepared_chunks(workspace);
  d_prepared_chunks = vector ? prepared_chunks : setup.allocate_prepared_chunks(workspace);
  states = workspace.allocate<ChunkState>(setup.places());
  d_states = workspace.allocate<ChunkState>(setup.places());
  if (dtype == DType::float16) {
    scales = workspace.allocate<ChunkScales>(setup.places());
    d_scales = workspace.allocate<ChunkScales>(setup.places());
  }
  u = allocate_tensor(workspace, dtype, {s.batch, s.tokens, s.v_heads, kHead});
  if (vector && s.v_heads > s.k_heads) d_q = u, d_k = allocate_tensor(workspace, dtype, u.shape);
  u.shape[3] = s.value_size;
}

DeltaRuleBackward::Inputs<TensorView> MicroBatch::part_of(DeltaRuleBackward::Inputs<TensorView> in) const {
  const int64_t count = setup.sizes.sequences;
  narrow({&in.initial_state, &in.d_final_state}, first, count);
  narrow({&in.cu_seqlens}, first, count + 1);
  if (!setup.schedule.packed) narrow({&in.q, &in.k, &in.v, &in.g, &in.beta, &in.b, &in.w, &in.d_o}, first, count);
  return in;
}

DeltaRuleBackward::Outputs<TensorView> MicroBatch::part_of(DeltaRuleBackward::Outputs<TensorView> out) const {
  const int64_t count = setup.sizes.sequences;
  narrow({&out.d_initial_state}, first, count);
  if (!setup.schedule.packed)
    narrow({&out.d_q, &out.d_k, &out.d_v, &out.d_g, &out.d_beta, &out.d_b, &out.d_w}, first, count);
  return out;
}

MicroBatches::MicroBatches(const DeltaRule& op, const delta::Sizes& sizes, bool packed, DType dtype, int processors)
    : op_(op), sizes_(sizes), packed_(packed), dtype_(dtype), processors_(processors), length_(sizes.sequences) {
  const int64_t budget = std::max(kBudget * sizes.batch * sizes.tokens * sizes.v_heads, kLeastBudget);
  while (length_ > 1 && workspace_bytes() > budget) {
    const int64_t more = gpu::ceil_div(sizes.sequences, length_ - 1);
    length_ = gpu::ceil_div(sizes.sequences, more);
  }
  may_split_ = true;
  may_split_ = workspace_bytes() <= budget;
}

MicroBatch MicroBatches::operator[](int64_t index) const {
  delta::Sizes sizes = sizes_;
  sizes.sequences = std::min(length_, sizes_.sequences - index * length_);
  if (!packed_) sizes.batch = sizes.sequences;
  return {index * length_, Setup(op_, sizes, packed_, processors_, 2, may_split_)};
}

int64_t MicroBatches::workspace_bytes() const {
  const auto bytes_of = [&](int64_t index) {
    WorkspaceAllocator workspace;
    [[maybe_unused]] const BackwardScratch measured((*this)[index].setup, workspace, dtype_, {});
    return workspace.bytes();
  };
  // The last micro-batch has fewer sequences, so it may be prepared ahead or split, and then need more.
  return std::max(bytes_of(0), bytes_of(count() - 1));
}

std::string MicroBatches::detail() const {
  return concat((*this)[0].setup.detail(), count() > 1 ? concat(", in ", count(), " micro-batches of ", length_) : "");
}

}  // namespace verglas::hopper::delta_rule
