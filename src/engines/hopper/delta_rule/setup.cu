#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// A sequence of up to this many chunks is short: starting and ending its block would take as long as scanning it.
constexpr int kShort = 4;
// With fewer chunks in a sequence, overlapping the prepare kernel and the scan saves less than its flags cost.
constexpr int kLeastOverlapped = 12;

int tiles_for(int64_t channels) { return static_cast<int>(gpu::ceil_div(channels, kChunk)); }

// The prepare kernel needs q and k to have the same heads. With `batch_invariant`, the shapes must not choose the code
// that does the arithmetic.
bool may_split_or_prepare_ahead(const DeltaRule& op, const delta::Sizes& sizes) {
  return !op.batch_invariant && sizes.q_heads == sizes.k_heads;
}

// Whether the sequences are the places in a list of prompts, most of which are likely to be unused. A short list is
// planned as if all its places were used.
bool is_sparse_list(const delta::Sizes& sizes, const TensorSpec& cu_seqlens, int processors) {
  return gpu::lists_prompts(cu_seqlens) && sizes.sequences * sizes.out_heads() > 2 * processors;
}

// The order in which several packed sequences need their chunks is known only on the device.
bool has_known_order(const delta::Sizes& sizes, const TensorSpec& cu_seqlens) {
  return !cu_seqlens || sizes.sequences == 1;
}

// For packed sequences the launches that splitting takes are paid even when the lengths, which only the device knows,
// call for no split. A vector gate's scan is bound by memory, and gains less. So do splits that are too short for the
// look-back to skip much of them. A scan that overlaps its prepare kernel is about as fast as four short splits, and
// stays so if a head decays slowly. A prompt with most of a list's tokens has a launch of its own, which can overlap.
float least_gain_of_splitting(const DeltaRule& op, const delta::Sizes& sizes, const TensorSpec& cu_seqlens,
                              int processors) {
  const bool can_overlap = has_known_order(sizes, cu_seqlens) || gpu::lists_prompts(cu_seqlens);
  const bool is_long = sizes.tokens / kChunk >= (can_overlap ? 256 : 96);
  const bool has_several = cu_seqlens && sizes.sequences > 1 && !is_sparse_list(sizes, cu_seqlens, processors);
  return delta::has_vector_gate(op.variant) || has_several || !is_long ? 4 : 3.5F;
}

}  // namespace

std::string why_unmapped(std::initializer_list<const Operand*> operands) {
  for (const Operand* x : operands) {
    if (std::string reason = ChunkMap::why_not(*x); !reason.empty()) return reason;
  }
  return {};
}

std::string why_misaligned(const Operand& saved_states) {
  if (!saved_states || (saved_states.alignment >= TensorSpec::kFullAlignment && saved_states.is_contiguous()))
    return {};
  return concat("saved_states must be contiguous and aligned to ", TensorSpec::kFullAlignment, " bytes");
}

std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in) {
  const delta::Sizes sizes = delta::sizes_of(in);
  const bool vector = delta::has_vector_gate(op.variant);
  for (const Operand* x : {&in.q, &in.b, &in.w}) {
    if (x->dtype == DType::float32) return concat(x->name, " is float32, and it takes bfloat16 or float16");
  }
  if (sizes.key_size > kHead && vector)
    return concat("K is ", sizes.key_size, ", and with a vector gate it takes at most ", kHead);
  if (sizes.q_heads != sizes.k_heads && (vector || sizes.key_size > kHead))
    return concat("q has more heads than k, which it takes only with a scalar gate and K up to ", kHead);
  if (in.q.elements() == 0 || sizes.sequences == 0) return "there are no tokens";
  const int64_t updates = sizes.tokens * op.num_householder;
  if (updates > INT32_MAX / 2 ||
      (sizes.batch * updates / kChunk + sizes.sequences) * sizes.out_heads() > INT32_MAX / 64) {
    return "it counts tokens and blocks in 32 bits";
  }
  const Operand none;
  return why_unmapped({&in.q, &in.k, &in.v, &in.b, &in.w, vector ? &in.g : &none});
}

Setup::Setup(const DeltaRule& op, const delta::Sizes& sizes, DType dtype, const TensorSpec& cu_seqlens, int processors,
             std::optional<DType> forward_gate)
    : op(op),
      sizes(sizes),
      dtype(dtype),
      schedule({sizes.batch, sizes.tokens, sizes.sequences}, static_cast<bool>(cu_seqlens),
               static_cast<int>(sizes.out_heads()) * gpu::ceil_div(tiles_for(sizes.value_size), 2), processors,
               sizes.key_size <= kHead && may_split_or_prepare_ahead(op, sizes),
               least_gain_of_splitting(op, sizes, cu_seqlens, processors)),
      processors(processors),
      key_tiles_(sizes.key_size > kHead      ? 2 * kHeadTiles
                 : schedule.split_points > 0 ? kHeadTiles
                                             : tiles_for(sizes.key_size)),
      value_tiles_(tiles_for(sizes.value_size)) {
  const int64_t heads = sizes.sequences * sizes.out_heads(), narrow_blocks = heads * value_tiles_;
  const int64_t average_chunks = gpu::ceil_div(sizes.batch * sizes.tokens, sizes.sequences * kChunk);
  const bool packed = schedule.packed, splits = schedule.split_points > 0;
  // A vector gate's loading and preparing producers round differently from its decaying one, which `batch_invariant`
  // therefore always takes.
  const bool may_decay_ahead = forward_gate && dtype == DType::bfloat16 && may_split_or_prepare_ahead(op, sizes);
  const bool may_overlap = !splits && has_known_order(sizes, cu_seqlens) && average_chunks >= kLeastOverlapped &&
                           key_tiles_ <= kHeadTiles &&
                           (has_vector_gate() ? may_decay_ahead : may_split_or_prepare_ahead(op, sizes));
  if (may_overlap && try_to_overlap()) {
    producer = ProducerKind::loading;
    return;
  }
  // Of a few packed sequences, the longest is likely to be running long after the rest. Its latency then counts most.
  const bool is_uneven = packed && sizes.sequences > 2 && heads <= 2 * processors && average_chunks > kShort;
  const bool preparing_ahead_pays = !splits && (is_uneven || (2 * narrow_blocks <= processors && average_chunks > 1));
  producer = has_vector_gate() ? ProducerKind::decaying
             : key_tiles_ > kHeadTiles || (preparing_ahead_pays && may_split_or_prepare_ahead(op, sizes))
                 ? ProducerKind::loading
                 : ProducerKind::preparing;

  // With one tile of V in a block, two blocks repeat the producer's work. That pays only on SMs that would otherwise be
  // idle.
  const bool has_wide_instance = producer == ProducerKind::preparing || (has_vector_gate() && key_tiles_ == kHeadTiles);
  const bool narrow_pays =
      !splits && (narrow_blocks <= processors || (is_uneven && producer != ProducerKind::preparing));
  slice_tiles_ = has_wide_instance && !narrow_pays ? std::min(value_tiles_, 2) : 1;
  if (is_sparse_list(sizes, cu_seqlens, processors) && slice_tiles_ == 2) {
    // Even a block without work holds its SM for a microsecond or two.
    constexpr int kWaves = 4;
    const int64_t blocks = schedule.segments() * sizes.out_heads() * gpu::ceil_div(value_tiles_, 2);
    batch_ = static_cast<int>(std::clamp<int64_t>(blocks / (kWaves * processors), 1, ScanGrid::kLargestBatch));
    return;
  }
  if (splits) return;
  if (has_vector_gate() && may_decay_ahead && narrow_blocks <= processors && average_chunks > kShort)
    producer = ProducerKind::loading;

  if (average_chunks <= kShort && slice_tiles_ == 2) {
    // There must still be several waves, or the last would take too great a share.
    const int64_t waves = heads * gpu::ceil_div(value_tiles_, slice_tiles_) / processors;
    batch_ = static_cast<int>(std::clamp<int64_t>((waves + 2) / 4, 1, ScanGrid::kLargestBatch));
  }
  // A vector gate's preparing producer saves a kernel, but its blocks take longer, so they must fill their waves.
  const bool fills_waves =
      4 * heads >= 3 * gpu::ceil_div(heads, processors) * processors || (packed && heads > 2 * processors);
  if (op.variant == DeltaVariant::kimi_delta_attention && may_decay_ahead && forward_gate == dtype &&
      key_tiles_ == kHeadTiles && value_tiles_ == 2 && slice_tiles_ == 2 && fills_waves) {
    producer = ProducerKind::preparing;
    return;
  }
  // The blocks of packed sequences end at different times, so they do not run in waves.
  const auto last_wave = static_cast<int>(heads % processors);
  if (!packed && batch_ == 1 && value_tiles_ == 2 && slice_tiles_ == 2 && 2 * last_wave <= processors)
    halved_ = last_wave;
}

bool Setup::try_to_overlap() {
  // In microseconds for each chunk: the step of a loading scan; that of a scan that prepares its own chunks; and the
  // time that one SM would take to prepare all heads.
  constexpr float kStep = 1.15F, kPreparingStep = 1.75F;
  const float for_one_head = !has_vector_gate() ? 1.25F : op.variant == DeltaVariant::kimi_delta_attention ? 5 : 5.6F;
  const float preparing = for_one_head * static_cast<float>(sizes.sequences * sizes.v_heads);
  const auto idle = static_cast<int>(processors - sizes.sequences * sizes.out_heads() * value_tiles_);
  if (idle <= 0) return false;
  const float load = preparing / static_cast<float>(idle) / kStep, ahead = std::max(1 - 1 / load, 0.0F);
  const float step = ahead * preparing / static_cast<float>(processors) + kStep;
  if (ahead > 0.8F || (!has_vector_gate() && step >= kPreparingStep)) return false;
  // If fewer warpgroups keep up with the scan, its first chunks are ready sooner.
  const int groups = load > 0.6F ? INT32_MAX : has_vector_gate() ? 1 : 2;
  overlap = {idle, groups, static_cast<int>(ahead * static_cast<float>(schedule.chunk_count))};
  slice_tiles_ = 1;
  return true;
}

void Setup::make_room_for_both_scans() {
  if (producer != ProducerKind::loading || schedule.split_points > 0 || key_tiles_ > kHeadTiles) return;
  const bool narrow_blocks_fit = 2 * sizes.sequences * sizes.out_heads() * value_tiles_ <= processors;
  if (narrow_blocks_fit && (!has_vector_gate() || is_small())) {
    overlap.reset();
  } else if (!has_vector_gate() && !overlap && dtype == DType::bfloat16) {
    // In fp16 the two producers round the keys' norms differently, and recomputing must give the same bits.
    producer = ProducerKind::preparing;
    slice_tiles_ = std::min(value_tiles_, 2);
  }
}

std::string Setup::detail() const {
  return concat("chunks of ", kChunk, producer == ProducerKind::preparing ? "" : " prepared ahead",
                overlap ? concat(" on ", overlap->processors, " SMs") : "", ", ", slice_tiles_ * kChunk, " of V",
                batch_ > 1 ? concat(" of ", batch_, " sequences") : "", " in each block",
                schedule.split_points > 0 ? concat(", up to ", schedule.split_points, " split points") : "",
                halved_ > 0 ? ", halved in the last wave" : "");
}

Summaries Setup::allocate_summaries(WorkspaceAllocator& workspace) const {
  return Summaries::allocate(workspace, schedule.split_points, static_cast<int>(sizes.v_heads), key_tiles_ * kChunk,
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
      .raw_k = gpu::Tensor<4>(in.k),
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
      .processors = processors,
      .scale = static_cast<float>(delta::scale_of(op, sizes)),
      .normalise = op.use_qk_l2norm_in_kernel};
}

ScanGrid Setup::grid(int64_t heads, int slices, int segments, int batch) const {
  const int batches = gpu::ceil_div(segments, batch);
  return {.slices = slices,
          .heads = static_cast<int>(heads),
          .per_q_head = std::max(static_cast<int>(heads / sizes.q_heads), 1),
          .per_v_head = static_cast<int>(heads / sizes.v_heads),
          .segments = segments,
          .batches = batches,
          .first_block = 0,
          .blocks = static_cast<int>(heads * slices * batches)};
}

ScanLaunch Setup::summary() const {
  return {grid(sizes.v_heads, gpu::ceil_div(value_tiles_ + key_tiles_, 2), schedule.split_points, 1),
          {key_tiles_, 2, true}};
}

std::vector<ScanLaunch> Setup::launches() const {
  const auto with_slices_of = [&](int tiles) {
    return ScanLaunch{grid(sizes.out_heads(), gpu::ceil_div(value_tiles_, tiles), schedule.segments(), batch_),
                      {key_tiles_, tiles, false}};
  };
  ScanLaunch most = with_slices_of(slice_tiles_), rest = with_slices_of(1);
  if (halved_ == 0) return {most};
  most.grid.blocks -= halved_;
  rest.grid.first_block = 2 * most.grid.blocks;
  rest.grid.blocks = 2 * halved_;
  return {most, rest};
}

}  // namespace verglas::hopper::delta_rule
