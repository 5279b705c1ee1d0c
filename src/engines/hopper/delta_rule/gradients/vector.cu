// The roles of the gradient kernel for a vector gate. kernel.cuh describes them, and vector_terms.cuh has the
// arithmetic.
#include "engines/hopper/delta_rule/gradients/vector_terms.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T>
struct VectorRoles {
  using Shared = VectorShared;

  const KeyInputs& in;
  const GradientArguments& args;
  Shared& shared;

  __device__ void compute() const { VectorTerms<T>(in, args, shared).run(); }

  __device__ void load_results() const {
    unsigned step = 0;
    for_each_task(in, args, in.v_heads, [&](const GradientTask& task) {
      load_head(shared.results, shared.result_pipeline, step, in, args, task, 0);
      args.v_map.prefetch(task.chunk, task.head, args.forward.value_tiles);
      if (in.has_b()) args.w_map.prefetch(task.chunk, task.head, args.forward.value_tiles);
    });
  }

  __device__ void copy_keys() const {
    copy_keys_of_tasks(in, args, in.v_heads, Shared::buffers<T>(in), shared.key_pipeline, *this);
  }
  __device__ void prefetch(const GradientTask& task) const { KeyTiles<T>::prefetch(in, task.chunk, task.head); }
  __device__ void load(const GradientTask& task, int buffer, Barrier& done) const {
    shared.tiles<T>(in, buffer).start_loading(task.chunk, task.head, done);
  }
  __device__ void store(const GradientTask& task, int buffer) const {
    const KeyTiles<T> tiles = shared.tiles<T>(in, buffer);
    args.d_q.store(task.chunk, task.head, tiles.q());
    args.d_k.store(task.chunk, task.head, tiles.k());
    tiles.g().start_storing(args.d_vector_g, task.chunk, task.head);
    if (in.has_b()) args.d_b.store(task.chunk, task.head, tiles.b());
  }

  __device__ void post_heads() const {
    unsigned turn = 0;
    for_each_task(in, args, in.v_heads, [&](const GradientTask& task) {
      const float2 beta = in.has_b() ? float2{1, 1} : betas(read_beta(task), task.chunk.size, in.activations);
      shared.heads.post<T>(turn++, args, task, beta, {});
    });
    shared.heads.post_end(turn);
  }

  __device__ void finish_gates() const {
    if (in.has_b()) return;
    unsigned turn = 0;
    for_each_task(in, args, in.v_heads, [&](const GradientTask& task) {
      const float2 beta = read_beta(task);
      shared.term_pipeline.consumer_wait(turn);
      const float2 d_beta = total_pair(shared.d_beta);
      shared.term_pipeline.consumer_release(turn++);
      store_pair(args.d_beta, task.chunk, task.head,
                 {d_beta.x * in.activations.beta_slope(beta.x), d_beta.y * in.activations.beta_slope(beta.y)});
    });
  }

 private:
  __device__ float2 read_beta(const GradientTask& task) const {
    PendingPair beta;
    beta.fetch(in.beta, task.chunk, task.head);
    return beta.read<T>(in.beta);
  }
};

}  // namespace

template <class T>
void launch_vector_gradients(const KeyInputs& in, const GradientArguments& args, const Call& call) {
  launch_gradients<VectorRoles<T>>(in, args, in.v_heads, call);
}

template void launch_vector_gradients<gpu::bf16>(const KeyInputs&, const GradientArguments&, const Call&);
template void launch_vector_gradients<gpu::fp16>(const KeyInputs&, const GradientArguments&, const Call&);

}  // namespace verglas::hopper::delta_rule
