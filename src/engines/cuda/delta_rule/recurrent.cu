// The recurrence as it is defined, for the decode calls that decode/ refuses. The time goes to moving states, so all of
// a warp's part of one is in flight at once, and the warps never wait for each other.
//
// A warp owns 16 columns of a state. Eight lanes share each four of them, and a lane holds 4 x 4 patches of the state,
// which it can move in quads along either axis.
#include "device/decode_check.cuh"
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/recurrent.cuh"

namespace verglas::cuda_engine::delta_rule {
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
    const float q_scale = params.scale * params.inverse_norm(gpu::lane_sum(squares[0])),
                k_scale = params.inverse_norm(gpu::lane_sum(squares[1]));
    const float gate_rate = params.rate(rate);
    unrolled<Quads>([&](int n) {
      Quad decay = params.rows[kG].convert(g[n]), eraser = params.rows[kB].convert(b[n]);
      const Quad offset = params.dt_bias.convert(bias[n]);
      unrolled<4>([&](int i) {
        query[n][i] *= q_scale, key[n][i] *= k_scale;
        eraser[i] = params.strength(kB, eraser[i]) * key[n][i];
        decay[i] = decays ? gpu::fast_exp2(gpu::kLog2E * params.log_decay(decay[i] + offset[i], gate_rate)) : 1;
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
  __device__ void load(const States& from, int64_t slot) {
    window(from, slot).load(patches_);
    if (from.v_first) transpose();
  }

  __device__ void store(const States& to, int64_t slot) {
    if (to.v_first) transpose();
    window(to, slot).store(patches_);
    if (to.v_first) transpose();
  }

  // Decays, updates and reads.
  __device__ Quad step(const Vectors<Quads>& vectors, const Quad& z) {
    Quad u{}, o{};
    unrolled<kCount>([&](int j) {
      const Quad decay = as_quad(vectors.decay[8 * j + lane() % 8]), e = as_quad(vectors.e[8 * j + lane() % 8]);
      unrolled<16>([&](int n) { u[n % 4] += e[n / 4] * (patches_[j][n / 4][n % 4] *= decay[n / 4]); });
    });
    unrolled<4>([&](int i) { u[i] = z[i] - gpu::lane_sum<8>(u[i]); });
    unrolled<kCount>([&](int j) {
      const Quad k = as_quad(vectors.k[8 * j + lane() % 8]), q = as_quad(vectors.q[8 * j + lane() % 8]);
      unrolled<16>([&](int n) { o[n % 4] += q[n / 4] * (patches_[j][n / 4][n % 4] += k[n / 4] * u[n % 4]); });
    });
    unrolled<4>([&](int i) { o[i] = gpu::lane_sum<8>(o[i]); });
    return o;
  }

 private:
  static constexpr int kCount = 4 * Quads;

  __device__ Window<kCount, 32, 4, 1> window(const States& x, int64_t slot) const {
    const int key = 4 * (lane() % 8);
    return {x, slot, head_, x.v_first ? column_ : key, x.v_first ? key : column_};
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
  __device__ Recurrence(const Params& params, const Part& part, const States& initial, int64_t slot)
      : span(params.span(part.sequence)),
        index(span.begin),
        state(part.head, part.column()),
        params_(params),
        part_(part) {
    fetch();
    state.load(initial, slot);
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

template <int Quads>
__device__ __forceinline__ void walk_sequence(const Params& params, const Ends& ends, const Part& part) {
  const gpu::Slots& slots = ends.slots;
  const int64_t slot = slots.slot(part.sequence, slots.accepted(part.sequence, slots.columns()) - 1);
  Recurrence<Quads> recurrence(params, part, ends.initial, slots.resumes(part.sequence) ? slot : -1);

  // The state is stored after each token of a draft, at each checkpoint, and otherwise at the end.
  const int64_t end = recurrence.span.end,
                every = slots.speculative() ? params.steps.per_token() : ends.checkpoint_steps;
  for (int64_t place = end - recurrence.index >= ends.checkpoint_steps ? ends.first_checkpoint(params, part.sequence)
                                                                       : 0;
       ; ++place) {
    const bool last = end - recurrence.index < every;
    recurrence.run_to(last ? end : recurrence.index + every, slot < 0);
    int64_t target = last ? slot : place < ends.checkpoint_count ? place : -1;
    if (slots.speculative()) target = last ? -1 : slots.slot(part.sequence, place);
    if (slot >= 0 && target >= 0)
      recurrence.state.store(last || slots.speculative() ? ends.final : ends.checkpoints, target);
    if (last) return;
  }
}

// With packing, two tasks follow the sequences: the tokens before the first offset, and those after the last.
__device__ gpu::Sequence tokens_of(const Params& params, int64_t task) {
  const int64_t sequences = params.sizes.sequences, tokens = params.sizes.tokens;
  if (task < sequences) return gpu::sequence_at(params.cu_seqlens, task, tokens);
  const int64_t edge = gpu::clamp(params.cu_seqlens.index_at(task == sequences ? 0 : sequences), 0, tokens);
  return task == sequences ? gpu::Sequence{0, 0, edge} : gpu::Sequence{0, edge, tokens};
}

__device__ void clear_outputs(const Params& params, const Part& part) {
  const gpu::Sequence tokens = tokens_of(params, part.sequence);
  for (int64_t index = tokens.begin * params.steps.per_token(); index < tokens.end * params.steps.per_token();
       ++index) {
    char* row = params.row(kO, 0, params.steps.at(index, part.head), part.head);
    if (lane() % 8 == 0) params.rows[kO].store(row, part.column(), Quad{});
  }
}

template <int Quads>
__global__ void __launch_bounds__(32 * kMostWarps)
    recur_steps(const gpu::Screen screen, const __grid_constant__ Params params, const __grid_constant__ Ends ends,
                uint32_t slices, const __grid_constant__ gpu::SequenceCheck check) {
  const Part part(params, slices);
  gpu::await_previous_kernel();
  const bool found = gpu::finds_fault(screen, check, part.sequence, threadIdx.x, blockDim.x);
  if (part.first_column < params.sizes.value_size)
    part.sequence < params.sizes.sequences ? walk_sequence<Quads>(params, ends, part) : clear_outputs(params, part);
  gpu::finish_check(screen, check, found);
}

}  // namespace

std::optional<Refusal> refuse_unless_decode(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in) {
  constexpr int64_t kMostHeads = INT32_MAX / (DeltaRule::kMaxValueSize / 16);
  const delta::Sizes sizes = delta::sizes_of(in);
  if (!in.num_accepted_tokens) {
    if (op.batch_invariant) return refuse("with batch_invariant the kernel must not depend on the lengths");
    if (!delta::is_decode(sizes))
      return refuse("the sequences average more than ", delta::kMostDecodeTokens, " tokens");
  }
  if ((sizes.sequences + 2) * sizes.v_heads > kMostHeads)
    return refuse("the call has ", sizes.sequences * sizes.v_heads, " states, but a launch holds fewer than ",
                  kMostHeads);
  return std::nullopt;
}

Decision configure_recurrent(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  if (const auto refusal = refuse_unless_decode(op, in)) return *refusal;
  const delta::Sizes sizes = delta::sizes_of(in);
  const int64_t heads = sizes.sequences * sizes.v_heads;
  const int warps = heads < problem.device.processors || sizes.value_size <= 32 ? 2 : 4;
  const auto slices = static_cast<uint32_t>(gpu::ceil_div(sizes.value_size, 16 * warps));
  const int64_t tasks = sizes.sequences + (in.cu_seqlens ? 2 : 0);
  const gpu::PlannedDecodeCheck check(problem.nodes, sizes.sequences);
  const gpu::Grid grid{.blocks = dim3(tasks * sizes.v_heads * slices), .threads = 32 * warps, .starts_early = true};
  const auto run = [=](const Call& call) {
    const auto views = call.inputs<DeltaRule>();
    const auto out = call.outputs<DeltaRule>();
    Params params(op, views);
    params.rows[kO] = Rows(out.o);
    const gpu::DecodeCheck bound = check.bind(call);
    gpu::launch(sizes.key_size <= 128 ? recur_steps<1> : recur_steps<2>, grid, call, bound.screen, params,
                Ends(op, views, out.final_state), slices, bound.sequences);
  };
  return Launch{.run = run, .detail = "step by step in float32", .checks_indices = check.is_complete()};
}

}  // namespace verglas::cuda_engine::delta_rule
