#include "engines/hopper/delta_rule/scalar/record_feed.cuh"
#include "engines/hopper/delta_rule/setup.cuh"
#include "engines/hopper/delta_rule/vector/feed.cuh"

namespace verglas::hopper::delta_rule {
namespace {

int panels_for(int64_t channels, int sweeps) {
  return sweeps == 2 ? kHeadPanels : static_cast<int>(gpu::ceil_div(channels, kChunk));
}

// Records serve the one head of q that goes with each head of k. With `batch_invariant`, the shapes must not choose the
// code that does the arithmetic.
bool may_cut_or_record(const DeltaRule& op, const delta::Sizes& sizes) {
  return !op.batch_invariant && sizes.q_heads == sizes.k_heads;
}

}  // namespace

std::string why_unmapped(std::initializer_list<const Operand*> operands) {
  for (const Operand* x : operands) {
    if (std::string reason = ChunkMap::why_not(*x); !reason.empty()) return reason;
  }
  return {};
}

std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in) {
  const delta::Sizes sizes = delta::sizes_of(in);
  if (op.num_householder != 1) return concat("num_householder is ", op.num_householder, ", and it takes 1");
  for (const Operand* x : {&in.q, &in.b, &in.w}) {
    if (x->dtype == DType::float32) return concat(x->name, " is float32, and it takes bfloat16 or float16");
  }
  if (sizes.key_size > kHead) return concat("K is ", sizes.key_size, ", and it takes at most ", kHead);
  if (in.q.elements() == 0 || sizes.sequences == 0) return "there are no tokens";
  if (sizes.tokens > INT32_MAX / 2 ||
      (sizes.batch * sizes.tokens / kChunk + sizes.sequences) * sizes.out_heads() > INT32_MAX / 16) {
    return "it counts tokens and blocks in 32 bits";
  }
  const Operand none;
  return why_unmapped({&in.q, &in.k, &in.v, &in.b, &in.w, delta::has_vector_gate(op.variant) ? &in.g : &none});
}

Setup::Setup(const DeltaRule& op, const delta::Sizes& sizes, bool packed, int processors, int sweeps, bool may_cut)
    : op(op),
      sizes(sizes),
      schedule(sizes, packed,
               static_cast<int>(sweeps * sizes.out_heads()) * gpu::ceil_div(panels_for(sizes.value_size, sweeps), 2),
               processors, may_cut && may_cut_or_record(op, sizes)),
      key_panels(schedule.cuts > 0 ? kHeadPanels : panels_for(sizes.key_size, sweeps)),
      processors_(processors),
      value_panels_(panels_for(sizes.value_size, sweeps)) {
  // Halving the slices repeats the feed's work, so it pays only on SMs that would be idle.
  const int64_t narrow_blocks = sweeps * sizes.sequences * sizes.out_heads() * value_panels_;
  slice_panels_ = schedule.cuts == 0 && narrow_blocks <= processors ? 1 : std::min(value_panels_, 2);
  // The blocks of packed sequences end at different times, so they have no rounds.
  const auto last_round = static_cast<int>(sizes.sequences * sizes.out_heads() % processors);
  if (!packed && sweeps == 1 && schedule.cuts == 0 && value_panels_ == 2 && slice_panels_ == 2 &&
      2 * last_round <= processors)
    halved_ = last_round;
  const bool records_pay = schedule.cuts > 0 || (2 * narrow_blocks <= processors && may_cut_or_record(op, sizes));
  feed = has_vector_gate() ? FeedKind::vector_records : records_pay ? FeedKind::scalar_records : FeedKind::preparing;
}

std::string Setup::detail() const {
  return concat("chunks of ", kChunk, feed == FeedKind::preparing ? "" : " prepared ahead", ", ",
                slice_panels_ * kChunk, " of V in each block",
                schedule.cuts > 0 ? concat(", up to ", schedule.cuts, " cuts") : "",
                halved_ > 0 ? ", halved in the last round" : "");
}

void* Setup::carve_records(Carver& workspace) const {
  if (feed == FeedKind::vector_records && key_panels == 1) return workspace.take<VectorRecord<1>>(places());
  if (feed == FeedKind::vector_records) return workspace.take<VectorRecord<2>>(places());
  return feed == FeedKind::scalar_records ? workspace.take<ScalarRecord>(places()) : nullptr;
}

Summaries Setup::carve_summaries(Carver& workspace) const {
  return Summaries::carve(workspace, schedule.cuts, static_cast<int>(sizes.v_heads), key_panels * kChunk,
                          value_panels_ * kChunk);
}

KeyInputs Setup::bind(const DeltaRule::Inputs<TensorView>& in, const Segments& segments) const {
  // Of a vector gate, only the dtype is read from here.
  gpu::Tensor<3> g = has_vector_gate() ? gpu::Tensor<3>() : gpu::Tensor<3>(in.g);
  g.dtype = in.g.dtype;
  return {
      .q = ChunkMap(in.q),
      .k = ChunkMap(in.k),
      .vector_g = ChunkMap(has_vector_gate() ? in.g : TensorView{}),
      .b = ChunkMap(in.b),
      .g = g,
      .beta = gpu::Tensor<3>(in.beta),
      .activations = {.A_log = gpu::Tensor<1>(in.A_log),
                      .dt_bias = by_channel(in.dt_bias),
                      .gate = op.use_gate_in_kernel,
                      .bounded = op.lower_bound.has_value(),
                      .lower_bound = static_cast<float>(op.lower_bound.value_or(0)),
                      .beta_range = static_cast<float>(op.use_beta_sigmoid_in_kernel ? 1 + op.allow_neg_eigval : 0)},
      .segments = segments,
      .keys = static_cast<int>(sizes.key_size),
      .v_heads = static_cast<int>(sizes.v_heads),
      .group = static_cast<int>(sizes.v_heads / sizes.k_heads),
      .processors = processors_,
      .scale = static_cast<float>(delta::scale_of(op, sizes)),
      .normalise = op.use_qk_l2norm_in_kernel};
}

SweepGrid Setup::grid(int64_t heads, int slices, int segments) const {
  return {.slices = slices,
          .heads = static_cast<int>(heads),
          .per_q_head = std::max(static_cast<int>(heads / sizes.q_heads), 1),
          .per_v_head = static_cast<int>(heads / sizes.v_heads),
          .first_block = 0,
          .blocks = static_cast<int>(heads * slices * segments)};
}

SweepLaunch Setup::summary() const {
  return {grid(sizes.v_heads, gpu::ceil_div(value_panels_ + key_panels, 2), schedule.cuts), {key_panels, 2, true}};
}

std::vector<SweepLaunch> Setup::launches() const {
  const auto with_slices_of = [&](int panels) {
    return SweepLaunch{grid(sizes.out_heads(), gpu::ceil_div(value_panels_, panels), schedule.segments()),
                       {key_panels, panels, false}};
  };
  SweepLaunch most = with_slices_of(slice_panels_), rest = with_slices_of(1);
  if (halved_ == 0) return {most};
  most.grid.blocks -= halved_;
  rest.grid.first_block = 2 * most.grid.blocks;
  rest.grid.blocks = 2 * halved_;
  return {most, rest};
}

}  // namespace verglas::hopper::delta_rule
