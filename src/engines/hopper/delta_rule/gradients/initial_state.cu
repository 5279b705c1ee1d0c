// The gradient of the initial state, in float32, from what the reverse scan left of each sequence's first chunk:
//
//   dS = diag(exp G[63]) D + (exp(G) * Q)' dO - (exp(G) * E)' dZ
//
// The scan finds it too. But behind a steep gate all its terms are too small for float16 MMAs.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/initial_state.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// A block has up to 128 keys and 128 values of one head of one sequence. A thread has first a key channel, then a value
// channel.
class FirstChunk {
 public:
  struct Shared {
    alignas(16) float q[kChunk][kHead], e[kChunk][kHead];
    float decay[kHead], q_unit[kChunk], k_unit[kChunk];
  };

  __device__ FirstChunk(const KeyInputs& in, const InitialGradientArguments& args, Shared& shared)
      : in_(in),
        args_(args),
        shared_(shared),
        sequence_(blockIdx.x / in.v_heads),
        head_(blockIdx.x % in.v_heads),
        first_key_(blockIdx.y * kHead),
        chunk_(in.segments.whole_sequence(sequence_).chunk(0)) {}

  __device__ void run() {
    // The scan has passed an empty sequence's gradient through.
    if (chunk_.size == 0) return;
    find_units(args_.q, shared_.q_unit, false);
    find_units(args_.k, shared_.k_unit, true);
    __syncthreads();
    decay_keys(threadIdx.x);
    __syncthreads();
    if (const int value = blockIdx.z * kHead + threadIdx.x; value < args_.result.values) sum_column(value);
  }

 private:
  __device__ float at(const gpu::Tensor<4>& x, int token, int head, int channel) const {
    return x.at(chunk_.batch, chunk_.begin + token, head, channel);
  }

  // The factor that normalises each row, or that a row of E has in the balanced recurrence.
  __device__ void find_units(const gpu::Tensor<4>& x, float (&units)[kChunk], bool is_key) const {
#pragma unroll 4
    for (int token = warp_index(); token < chunk_.size; token += kHead / 32) {
      float squares = 0;
      for (int key = lane_index(); key < in_.keys; key += 32) {
        const float value = at(x, token, head_ / in_.group, key);
        squares += value * value;
      }
      squares = gpu::lane_sum(squares);
      const float inverse_norm = gpu::fast_rsqrt(squares + kNormEpsilon);
      if (lane_index() == 0) units[token] = in_.normalise ? inverse_norm : is_key ? fmaxf(1 / inverse_norm, 1) : 1;
    }
  }

  // Threads past the last key repeat it, and their sums are dropped.
  __device__ void decay_keys(int place) {
    const Activations& activations = in_.activations;
    const int key = min(first_key_ + place, in_.keys - 1), k_head = head_ / in_.group;
    const float rate = activations.rate(head_), bias = activations.bias(head_, key);
    float decay = 1;
#pragma unroll 8
    for (int token = 0; token < chunk_.size; ++token) {
      decay *= gpu::fast_exp2(activations.log2_decay(at(args_.g, token, head_, key) + bias, rate));
      const float q = at(args_.q, token, k_head, key) * shared_.q_unit[token] * in_.scale;
      const float k = at(args_.k, token, k_head, key) * shared_.k_unit[token];
      shared_.q[token][place] = decay * q;
      shared_.e[token][place] = decay * k * activations.beta(at(args_.b, token, head_, key));
    }
    shared_.decay[place] = decay;
  }

  __device__ void sum_column(int value) const {
    const SavedChunks& saved = args_.reverse;
    const int tile = value / kChunk, row = value % kChunk;
    const bool is_last = chunk_.begin + chunk_.size == in_.segments.whole_sequence(sequence_).end;
    const ColumnGroup* d = saved.state(in_.segments, {sequence_, chunk_}, is_last, head_, tile);
    const ChunkScales& scales = saved.scales_of(in_.segments.index_of(sequence_, chunk_), head_, tile);
    const float d_scale = ChunkScales::decode(scales.state[row]), d_z_scale = ChunkScales::decode(scales.result[row]);
    float sums[kHead];
#pragma unroll
    for (int key = 0; key < kHead; key += 2) {
      const int column = first_key_ + key;
      const bool is_saved = d != nullptr && column < in_.keys;
      const float2 pair =
          gpu::unpack<gpu::fp16>(is_saved ? d[column / ColumnGroup::kWidth].pair(row, key % ColumnGroup::kWidth) : 0);
      sums[key] = shared_.decay[key] * (d_scale * pair.x);
      sums[key + 1] = shared_.decay[key + 1] * (d_scale * pair.y);
    }
#pragma unroll 2
    for (int token = 0; token < chunk_.size; ++token) {
      const float d_o = at(args_.d_o, token, head_, value), d_z = d_z_scale * at(args_.d_z, token, head_, value);
#pragma unroll
      for (int key = 0; key < kHead; ++key)
        sums[key] = fmaf(shared_.q[token][key], d_o, fmaf(shared_.e[token][key], -d_z, sums[key]));
    }
    const gpu::Tensor<4>& result = args_.result.tensor;
#pragma unroll
    for (int key = 0; key < kHead; ++key) {
      if (first_key_ + key < in_.keys)
        result.store(result.offset(sequence_, head_, first_key_ + key, value), sums[key]);
    }
  }

  const KeyInputs& in_;
  const InitialGradientArguments& args_;
  Shared& shared_;
  int sequence_, head_, first_key_;
  Chunk chunk_;
};

__global__ void __launch_bounds__(kHead, 2)
    initial_gradient(const __grid_constant__ KeyInputs in, const __grid_constant__ InitialGradientArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  FirstChunk(in, args, *reinterpret_cast<FirstChunk::Shared*>(memory)).run();
}

}  // namespace

void launch_initial_gradient(const KeyInputs& in, const InitialGradientArguments& args, int sequences,
                             const Call& call) {
  const dim3 blocks(sequences * in.v_heads, gpu::ceil_div(in.keys, kHead), gpu::ceil_div(args.result.values, kHead));
  gpu::launch(initial_gradient, {.blocks = blocks, .threads = kHead, .shared_bytes = sizeof(FirstChunk::Shared)}, call,
              in, args);
}

}  // namespace verglas::hopper::delta_rule
