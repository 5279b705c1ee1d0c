// The recurrence as it is defined, for the decode calls that decode/ refuses. The time goes to moving states, so all of
// a warp's part of one is in flight at once, and the warps never wait for each other.
//
// A warp owns 16 columns of a state. Eight lanes share each four of them, and a lane holds 4 x 4 patches of the state,
// which it can move in quads along either axis.
#include "device/decode_check.cuh"
#include "device/delta_rule/decodes.cuh"
#include "device/delta_rule/params.cuh"
#include "device/draft_places.cuh"
#include "device/launch.cuh"

namespace verglas::gpu::delta_rule {
namespace {

constexpr int kMostWarps = 4;

// A step's vectors along K, after their activations, in shared memory. Each lane prepares `Quads` quads of them.
template <int Quads>
struct Vectors {
  float4 q[32 * Quads], k[32 * Quads], e[32 * Quads], decay[32 * Quads];
};

// The operands of a step, on their way from memory.
template <int Quads>
struct Fetched {
  uint4 q[Quads], k[Quads], g[Quads], b[Quads], bias[Quads], v, w, rate;

  __device__ void fetch(const Params& params, int64_t batch, const delta::Step& step, int head, int column) {
    const auto get = [&](Kind kind, int channel) {
      return params.rows[kind].fetch(params.row(kind, batch, step, head), channel);
    };
    unrolled<Quads>([&](int n) {
      const int channel = 128 * n + 4 * lane();
      q[n] = get(kQ, channel), k[n] = get(kK, channel), g[n] = get(kG, channel), b[n] = get(kB, channel);
      bias[n] = params.fetch_bias(head, channel);
    });
    v = get(kV, column), w = get(kW, column), rate = params.fetch_rate(head);
  }

  // Fills `vectors`, and returns w * v.
  __device__ Quad activate(const Params& params, bool decays, Vectors<Quads>& vectors) const {
    float squares[2] = {};
    Quad query[Quads], key[Quads];
    unrolled<Quads>([&](int n) {
      query[n] = params.rows[kQ].convert(q[n]), key[n] = params.rows[kK].convert(k[n]);
      unrolled<4>([&](int i) { squares[0] += query[n][i] * query[n][i], squares[1] += key[n][i] * key[n][i]; });
    });
    const float q_scale = params.scale * params.inverse_norm(lane_sum(squares[0])),
                k_scale = params.inverse_norm(lane_sum(squares[1]));
    const float gate_rate = params.rate(rate);
    unrolled<Quads>([&](int n) {
      Quad decay = params.rows[kG].convert(g[n]), eraser = params.rows[kB].convert(b[n]);
      const Quad offset = params.dt_bias.convert(bias[n]);
      unrolled<4>([&](int i) {
        query[n][i] *= q_scale, key[n][i] *= k_scale;
        eraser[i] = params.strength(kB, eraser[i]) * key[n][i];
        decay[i] = decays ? fast_exp2(kLog2E * params.log_decay(decay[i] + offset[i], gate_rate)) : 1;
      });
      const int at = 32 * n + lane();
      vectors.q[at] = as_float4(query[n]), vectors.k[at] = as_float4(key[n]);
      vectors.e[at] = as_float4(eraser), vectors.decay[at] = as_float4(decay);
    });
    Quad z = params.rows[kV].convert(v);
    const Quad strength = params.rows[kW].convert(w);
    unrolled<4>([&](int i) { z[i] *= params.strength(kW, strength[i]); });
    return z;
  }
};

template <int Quads>
class Patches {
 public:
  __device__ Patches(int head, int column) : head_(head), column_(column) {}

  // Zero for a negative slot.
  __device__ void load(const States& from, int64_t slot, int64_t shift) {
    window(from, slot, shift).load(patches_);
    if (from.v_first) transpose();
  }

  __device__ void store(const States& to, int64_t slot, int64_t shift) {
    if (to.v_first) transpose();
    window(to, slot, shift).store(patches_);
    if (to.v_first) transpose();
  }

  // Decays, updates and reads.
  __device__ Quad step(const Vectors<Quads>& vectors, const Quad& z) {
    Quad u{}, o{};
    unrolled<kCount>([&](int j) {
      const Quad decay = as_quad(vectors.decay[8 * j + lane() % 8]), e = as_quad(vectors.e[8 * j + lane() % 8]);
      unrolled<16>([&](int n) { u[n % 4] += e[n / 4] * (patches_[j][n / 4][n % 4] *= decay[n / 4]); });
    });
    unrolled<4>([&](int i) { u[i] = z[i] - lane_sum<8>(u[i]); });
    unrolled<kCount>([&](int j) {
      const Quad k = as_quad(vectors.k[8 * j + lane() % 8]), q = as_quad(vectors.q[8 * j + lane() % 8]);
      unrolled<16>([&](int n) { o[n % 4] += q[n / 4] * (patches_[j][n / 4][n % 4] += k[n / 4] * u[n % 4]); });
    });
    unrolled<4>([&](int i) { o[i] = lane_sum<8>(o[i]); });
    return o;
  }

 private:
  static constexpr int kCount = 4 * Quads;

  __device__ Window<kCount, 32, 4, 1> window(const States& x, int64_t slot, int64_t shift) const {
    // Nothing of a window is worth a register while the steps run.
    const auto key = static_cast<int>(4 * (opaque_thread_index() % 8));
    return {x, slot, head_, x.v_first ? column_ : key, x.v_first ? key : column_, shift};
  }

  __device__ void transpose() {
    unrolled<16 * kCount>([&](int n) {
      Quad(&patch)[4] = patches_[n / 16];
      const int row = n / 4 % 4, column = n % 4;
      const float upper = patch[row][column];
      if (row < column) patch[row][column] = patch[column][row], patch[column][row] = upper;
    });
  }

  int head_, column_;
  // Patch j has keys from 32 j + 4 (lane % 8) as its rows.
  Quad patches_[kCount][4];
};

// The part of a state that a warp owns.
struct Part {
  __device__ Part(const Params& params, uint32_t slices)
      : sequence(blockIdx.x / slices / static_cast<uint32_t>(params.sizes.v_heads)),
        head(blockIdx.x / slices - sequence * params.sizes.v_heads),
        first_column(16 * (blockIdx.x % slices * (blockDim.x / 32) + warp())) {}

  __device__ int column() const { return first_column + 4 * (lane() / 8); }

  uint32_t sequence;
  int head, first_column;
};

// Takes a part of a state through the steps of its sequence.
template <int Quads>
class Recurrence {
 public:
  // The first step's operands are asked for before the state, and arrive with it.
  __device__ Recurrence(const Params& params, const Part& part)
      : span(params.span(part.sequence)),
        index(span.begin),
        state(part.head, part.column()),
        params_(params),
        part_(part) {
    fetch();
  }

  __device__ __forceinline__ void run_to(int64_t stop, bool padding) {
    __shared__ Vectors<Quads> vectors[kMostWarps];
#pragma unroll 1
    while (index < stop) {
      const delta::Step step = params_.steps.at(index++, part_.head);
      const Quad z = fetched_.activate(params_, step.decays, vectors[warp()]);
      __syncwarp();
      const Quad o = state.step(vectors[warp()], z);
      __syncwarp();
      if (lane() % 8 == 0)
        params_.rows[kO].store(params_.row(kO, span.batch, step, part_.head), part_.column(), padding ? Quad{} : o);
      fetch();
    }
  }

  Span span;
  int64_t index;
  Patches<Quads> state;

 private:
  __device__ __forceinline__ void fetch() {
    fetched_ = {};
    if (index < span.end)
      fetched_.fetch(params_, span.batch, params_.steps.at(index, part_.head), part_.head, part_.column());
  }

  const Params& params_;
  const Part& part_;
  Fetched<Quads> fetched_;
};

struct DraftArguments {
  DraftTree tree;
  /// Row 0 of `draft_states`.
  States states;
  /// D, or 1.
  int count;
};

// The state is stored after each token of a draft, at each checkpoint, and otherwise at the end.
template <int Quads>
__device__ __forceinline__ void walk_sequence(const Params& params, const Ends& ends, const DraftArguments& drafts,
                                              const Part& part) {
  const Slots& slots = ends.slots;
  const auto n = static_cast<int>(part.sequence);
  const DraftPlaces places(drafts.tree, n, slots);
  const int64_t slot = slots.slot(n, places.first_column(slots.columns())), first_slot = slots.resumes(n) ? slot : -1;
  const bool has_drafts = places.has_drafts();
  const int64_t row_bytes = places.row_bytes(drafts.tree);
  Recurrence<Quads> recurrence(params, part);
  const Span span = recurrence.span;
  const int64_t per_token = params.steps.per_token();
  const Ends::Checkpoints stops = has_drafts ? Ends::Checkpoints{(span.end - span.begin) / per_token, per_token, 0}
                                             : ends.checkpoints_of(params, n, span);
  for (int64_t i = 0; i < stops.count + (has_drafts ? 0 : 1); ++i) {
    if (const int64_t parent = places.parent(drafts.tree, n, i); i == 0 || parent != i - 1)
      recurrence.state.load(parent < 0 ? ends.initial : drafts.states, parent < 0 ? first_slot : parent,
                            parent < 0 ? 0 : row_bytes);
    const bool last = i == stops.count;
    recurrence.run_to(last ? span.end : recurrence.index + stops.steps, slot < 0);
    const int64_t checkpoint = stops.first + i < ends.checkpoint_count ? stops.first + i : -1;
    const int64_t target = has_drafts
                               ? places.slot_after(i, drafts.count, [&](int column) { return slots.slot(n, column); })
                           : last ? slot
                                  : checkpoint;
    if (slot >= 0 && target >= 0)
      recurrence.state.store(places.has_row()     ? drafts.states
                             : last || has_drafts ? ends.final
                                                  : ends.checkpoints,
                             target, row_bytes);
  }
}

// With packing, two tasks follow the sequences: the tokens before the first offset, and those after the last.
__device__ Sequence unused_tokens(const Params& params, int64_t task) {
  const Sequence used = params.cu_seqlens.all(params.sizes.sequences, params.sizes.tokens);
  return task == params.sizes.sequences ? Sequence{0, 0, used.begin} : Sequence{0, used.end, params.sizes.tokens};
}

__device__ void clear_outputs(const Params& params, const Part& part) {
  const Sequence tokens = unused_tokens(params, part.sequence);
  for (int64_t index = tokens.begin * params.steps.per_token(); index < tokens.end * params.steps.per_token();
       ++index) {
    char* row = params.row(kO, 0, params.steps.at(index, part.head), part.head);
    if (lane() % 8 == 0) params.rows[kO].store(row, part.column(), Quad{});
  }
}

template <int Quads>
__global__ void __launch_bounds__(32 * kMostWarps, Quads == 1 ? 3 : 2)
    recur_steps(const Screen screen, const __grid_constant__ Params params, const __grid_constant__ Ends ends,
                const __grid_constant__ DraftArguments drafts, uint32_t slices, DecodeList list,
                const __grid_constant__ SequenceCheck check) {
  Part part(params, slices);
  await_previous_kernel();
  if (list && part.sequence >= list.counters->sequences) return;
  if (list) part.sequence = list.sequences[part.sequence];
  const bool found = finds_fault(screen, check, part.sequence, threadIdx.x, blockDim.x);
  if (part.first_column < params.sizes.value_size) {
    part.sequence < params.sizes.sequences ? walk_sequence<Quads>(params, ends, drafts, part)
                                           : clear_outputs(params, part);
  }
  finish_check(screen, check, found);
}

void launch_steps(const Call& call, const DeltaRule& op, int processors, const DecodeList& list,
                  const DecodeCheck& check) {
  const auto in = call.inputs<DeltaRule>();
  const auto out = call.outputs<DeltaRule>();
  Params params(op, in);
  params.rows[kO] = Rows(out.o);
  const delta::Sizes& s = params.sizes;
  const int warps = s.sequences * s.v_heads < processors || s.value_size <= 32 ? 2 : 4;
  const auto slices = static_cast<uint32_t>(ceil_div(s.value_size, 16 * warps));
  const int64_t tasks = s.sequences + (in.cu_seqlens && !list ? 2 : 0);
  const DraftTree tree(serving_of(op, in));
  const DraftArguments drafts{tree, States(draft_row(in.draft_states), op.state_v_first, tree.row_bytes),
                              static_cast<int>(serving_of(op, in).drafts_each())};
  launch(s.key_size <= 128 ? recur_steps<1> : recur_steps<2>,
         {.blocks = dim3(tasks * s.v_heads * slices), .threads = 32 * warps, .starts_early = true}, call, check.screen,
         params, Ends(op, in, out.final_state), drafts, slices, list, check.sequences);
}

}  // namespace

LaunchListed steps_for_list(const Problem& problem) {
  return [op = problem.op<DeltaRule>(), processors = problem.device.processors](
             const Call& call, const DecodeList& list) { launch_steps(call, op, processors, list, {}); };
}

Decision configure_steps(const Problem& problem) {
  if (const auto refusal = refuse_unless_decode(problem)) return *refusal;
  const PlannedDecodeCheck check(problem.nodes, delta::sizes_of(problem.inputs<DeltaRule>()).sequences);
  const auto run = [check, op = problem.op<DeltaRule>(), processors = problem.device.processors](const Call& call) {
    launch_steps(call, op, processors, {}, check.bind(call));
  };
  return Launch{.run = run, .detail = "step by step in float32", .checks_indices = check.is_complete()};
}

}  // namespace verglas::gpu::delta_rule
