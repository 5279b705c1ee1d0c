// The roles of the gradient kernel for a scalar gate. kernel.cuh describes them, and scalar_terms.cuh has the
// arithmetic.
#include "engines/hopper/delta_rule/gradients/scalar_terms.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T, int KeyTiles>
struct ScalarRoles {
  using Shared = ScalarShared<KeyTiles>;

  const KeyInputs& in;
  const GradientArguments& args;
  Shared& shared;

  __device__ void compute() const { ScalarTerms<T, KeyTiles>(in, args, shared).run(); }

  __device__ void load_results() const {
    unsigned step = 0;
    for_each_head([&](const GradientTask& task, int pass) {
      load_head(shared.results, shared.result_pipeline, step, in, args, task, pass * kHead);
    });
  }

  __device__ void copy_keys() const {
    copy_keys_of_tasks(in, args, in.v_heads / in.group, Shared::kKeyBuffers, shared.key_pipeline, *this);
  }
  __device__ void prefetch(const GradientTask& task) const {
    in.q.prefetch(task.chunk, task.head, KeyTiles);
    in.k.prefetch(task.chunk, task.head, KeyTiles);
  }
  __device__ void load(const GradientTask& task, int buffer, Barrier& done) const {
    done.arrive_expecting(sizeof shared.rows[0]);
    in.q.load(shared.rows[buffer][0], task.chunk, task.head, done);
    in.k.load(shared.rows[buffer][1], task.chunk, task.head, done);
  }
  __device__ void store(const GradientTask& task, int buffer) const {
    args.d_q.store(task.chunk, task.head, shared.rows[buffer][0]);
    args.d_k.store(task.chunk, task.head, shared.rows[buffer][1]);
  }

  __device__ void post_heads() const {
    unsigned turn = 0;
    for_each_head([&](const GradientTask& task, int /*pass*/) {
      const auto [g, beta] = read_gates(task);
      shared.heads.template post<T>(turn++, args, task, betas(beta, task.chunk.size, in.activations),
                                    summed_log_decays(g, task.chunk.size, in.activations, task.head));
    });
    shared.heads.post_end(turn);
  }

  __device__ void finish_gates() const {
    unsigned turn = 0;
    for_each_head([&](const GradientTask& task, int pass) {
      const auto [g, beta] = read_gates(task);
      shared.term_pipeline.consumer_wait(turn);
      float2 d_g = sum_terms();
      const float2 d_beta = shared.terms.d_beta.lane_pair();
      shared.term_pipeline.consumer_release(turn++);
      if constexpr (Shared::kPasses > 1) {
        float2& parked = args.first_pass.d_g[(blockIdx.x * in.group + task.head % in.group) * 32 + lane_index()];
        if (pass == 0) {
          parked = d_g;
          return;
        }
        d_g = {d_g.x + parked.x, d_g.y + parked.y};
      }
      store_pair(args.d_beta, task.chunk, task.head,
                 {d_beta.x * in.activations.beta_slope(beta.x), d_beta.y * in.activations.beta_slope(beta.y)});
      write_d_g(task, real_only(d_g, task.chunk.size), g);
    });
  }

 private:
  struct RawGates {
    float2 g, beta;
  };

  template <class Visit>
  __device__ void for_each_head(Visit visit) const {
    for_each_task(in, args, in.v_heads / in.group, [&](const GradientTask& task) {
#pragma unroll 1
      for (int pass = 0; pass < Shared::kPasses; ++pass) {
        for (int member = 0; member < in.group; ++member)
          visit(GradientTask{task.chunk, task.chunk_index, task.head * in.group + member}, pass);
      }
    });
  }

  __device__ RawGates read_gates(const GradientTask& task) const {
    PendingPair g, beta;
    g.fetch(in.g, task.chunk, task.head);
    beta.fetch(in.beta, task.chunk, task.head);
    return {g.read<T>(in.g), beta.read<T>(in.beta)};
  }

  // dg, by the last equation in arguments.cuh, for tokens 2 lane and 2 lane + 1.
  __device__ float2 sum_terms() const {
    GateTerms& terms = shared.terms;
    const float2 rows = total_pair(terms.rows), columns = total_pair(terms.columns);
    const float2 later = suffix_sum({rows.x - columns.x, rows.y - columns.y});
    const float2 earlier = exclusive_prefix_sum(total_pair(terms.prefix));
    const float kept = gpu::lane_sum<kGradientWarps>(terms.kept[lane_index() % kGradientWarps]);
    return {later.x + earlier.x + kept, later.y + earlier.y + kept};
  }

  __device__ void write_d_g(const GradientTask& task, float2 d_g, float2 raw_g) const {
    const Activations& activations = in.activations;
    const float rate = activations.rate(task.head), bias = activations.bias(task.head);
    const auto through_gate = [&](float d, float input) {
      // Every term of dg has its token's decay as a factor. Where that is zero, only rounding is left.
      return activations.gate_gradients(activations.log2_decay(input + bias, rate) < kGateFloor ? 0 : d, input + bias,
                                        rate);
    };
    const float2 first = through_gate(d_g.x, raw_g.x), second = through_gate(d_g.y, raw_g.y);
    store_pair(args.d_g, task.chunk, task.head, {first.x, second.x});
    if (args.parameters.data == nullptr) return;
    const float2 sums{gpu::lane_sum(first.x + second.x), gpu::lane_sum(first.y + second.y)};
    if (lane_index() == 0) args.parameters.data[task.place(in)] = sums;
  }
};

}  // namespace

template <class T>
void launch_scalar_gradients(const KeyInputs& in, const GradientArguments& args, const Call& call) {
  const auto launch = in.keys <= kChunk  ? launch_gradients<ScalarRoles<T, 1>>
                      : in.keys <= kHead ? launch_gradients<ScalarRoles<T, kHeadTiles>>
                                         : launch_gradients<ScalarRoles<T, 2 * kHeadTiles>>;
  launch(in, args, in.v_heads / in.group, call);
}

template void launch_scalar_gradients<gpu::bf16>(const KeyInputs&, const GradientArguments&, const Call&);
template void launch_scalar_gradients<gpu::fp16>(const KeyInputs&, const GradientArguments&, const Call&);

}  // namespace verglas::hopper::delta_rule
