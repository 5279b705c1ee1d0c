#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"
#include "engines/hopper/delta_rule/setup.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"

namespace verglas::hopper::delta_rule {
namespace {

int tiles_for(int64_t channels, int scans) {
  return scans == 2 ? kHeadTiles : static_cast<int>(gpu::ceil_div(channels, kChunk));
}

// The prepare kernel needs q and k to have the same heads. With `batch_invariant`, the shapes must not choose the code
// that does the arithmetic.
bool may_split_or_prepare_ahead(const DeltaRule& op, const delta::Sizes& sizes) {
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

Setup::Setup(const DeltaRule& op, const delta::Sizes& sizes, bool packed, int processors, int scans, bool may_split)
    : op(op),
      sizes(sizes),
      schedule({sizes.batch, sizes.tokens, sizes.sequences}, packed,
               static_cast<int>(scans * sizes.out_heads()) * gpu::ceil_div(tiles_for(sizes.value_size, scans), 2),
               processors, may_split && may_split_or_prepare_ahead(op, sizes)),
      key_tiles(schedule.split_points > 0 ? kHeadTiles : tiles_for(sizes.key_size, scans)),
      processors_(processors),
      value_tiles_(tiles_for(sizes.value_size, scans)) {
  // With one tile of V in a block, two blocks repeat the producer's work. That pays only on SMs that would otherwise be
  // idle.
  const int64_t narrow_blocks = scans * sizes.sequences * sizes.out_heads() * value_tiles_;
  slice_tiles_ = schedule.split_points == 0 && narrow_blocks <= processors ? 1 : std::min(value_tiles_, 2);
  // The blocks of packed sequences end at different times, so they do not run in waves.
  const auto last_wave = static_cast<int>(sizes.sequences * sizes.out_heads() % processors);
  if (!packed && scans == 1 && schedule.split_points == 0 && value_tiles_ == 2 && slice_tiles_ == 2 &&
      2 * last_wave <= processors)
    halved_ = last_wave;
  const bool preparing_ahead_pays =
      schedule.split_points > 0 || (2 * narrow_blocks <= processors && may_split_or_prepare_ahead(op, sizes));
  producer = has_vector_gate()      ? ProducerKind::vector_loading
             : preparing_ahead_pays ? ProducerKind::scalar_loading
                                    : ProducerKind::preparing;
}

std::string Setup::detail() const {
  return concat("chunks of ", kChunk, producer == ProducerKind::preparing ? "" : " prepared ahead", ", ",
                slice_tiles_ * kChunk, " of V in each block",
                schedule.split_points > 0 ? concat(", up to ", schedule.split_points, " split points") : "",
                halved_ > 0 ? ", halved in the last wave" : "");
}

void* Setup::allocate_prepared_chunks(WorkspaceAllocator& workspace) const {
  if (producer == ProducerKind::vector_loading && key_tiles == 1)
    return workspace.allocate<PreparedVectorChunk<1>>(places());
  if (producer == ProducerKind::vector_loading) return workspace.allocate<PreparedVectorChunk<2>>(places());
  return producer == ProducerKind::scalar_loading ? workspace.allocate<PreparedScalarChunk>(places()) : nullptr;
}

Summaries Setup::allocate_summaries(WorkspaceAllocator& workspace) const {
  return Summaries::allocate(workspace, schedule.split_points, static_cast<int>(sizes.v_heads), key_tiles * kChunk,
                             value_tiles_ * kChunk);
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

ScanGrid Setup::grid(int64_t heads, int slices, int segments) const {
  return {.slices = slices,
          .heads = static_cast<int>(heads),
          .per_q_head = std::max(static_cast<int>(heads / sizes.q_heads), 1),
          .per_v_head = static_cast<int>(heads / sizes.v_heads),
          .first_block = 0,
          .blocks = static_cast<int>(heads * slices * segments)};
}

ScanLaunch Setup::summary() const {
  return {grid(sizes.v_heads, gpu::ceil_div(value_tiles_ + key_tiles, 2), schedule.split_points), {key_tiles, 2, true}};
}

std::vector<ScanLaunch> Setup::launches() const {
  const auto with_slices_of = [&](int tiles) {
    return ScanLaunch{grid(sizes.out_heads(), gpu::ceil_div(value_tiles_, tiles), schedule.segments()),
                      {key_tiles, tiles, false}};
  };
  ScanLaunch most = with_slices_of(slice_tiles_), rest = with_slices_of(1);
  if (halved_ == 0) return {most};
  most.grid.blocks -= halved_;
  rest.grid.first_block = 2 * most.grid.blocks;
  rest.grid.blocks = 2 * halved_;
  return {most, rest};
}

}  // namespace verglas::hopper::delta_rule
