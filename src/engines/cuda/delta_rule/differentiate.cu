// The gradients of the inputs. A block of four warps takes one chunk of all the value heads that share a key head.
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/scalar_gradients.cuh"
#include "engines/cuda/delta_rule/vector_gradients.cuh"

namespace verglas::cuda_engine::delta_rule {
namespace {

// The gradients of the normalised q or k, summed over value heads. Each element belongs to one thread.
__device__ float& key_sum(Kind kind, int j, int r, int i) {
  extern __shared__ float key_sums[];
  return key_sums[((2 * j + kind) * 16 + 4 * r + i) * 32 + lane()];
}

// Takes the gradient of b or w, which is `value`, back through the sigmoid. It is written, or for beta added to
// `d_beta`.
__device__ void write_strength(const Differentiation& chunk, Kind kind, int block, const Tile& value, Tile gradient,
                               Quad& d_beta) {
  if (chunk.params.raw_strength) {
    const float inverse = chunk.params.most(kind) == 1 ? 1 : 0.5F;
    for_each_element([&](int r, int i) { gradient[r][i] *= value(r, i) * (1 - inverse * value(r, i)); });
  }
  if (!chunk.params.rows[kB].is_scalar()) return chunk.reader.write(kind == kB ? kDb : kDw, block, gradient);
  for_each_element([&](int r, int i) { d_beta[r] += gradient(r, i); });
}

template <int Planes>
__device__ void write_values(const Differentiation& chunk, Quad& d_beta) {
  const Reader& reader = chunk.reader;
  const Kept& kept = chunk.kept;
  for (int j = warp(); j < kept.value_blocks; j += kChunkWarps) {
    const Reader::Bits v_bits = reader.fetch(kV, j), w_bits = reader.fetch(kW, j);
    const Tile dz{Block::of(Factor<Planes>::load(kept.d_z, 2 * j)),
                  Block::of(Factor<Planes>::load(kept.d_z, 2 * j + 1))};
    const Tile v = reader.convert(kV, v_bits), w = reader.strength(kW, w_bits);
    reader.write(kDv, j, Tile::of([&](int r, int i) { return w(r, i) * dz(r, i); }));
    write_strength(chunk, kW, j, w, Tile::of([&](int r, int i) { return v(r, i) * dz(r, i); }), d_beta);
  }
}

template <class Gradients>
__device__ void write_keys(const Differentiation& chunk, Gradients& gradients, int head, Quad& d_beta) {
  const Params& params = chunk.params;
  const bool first_q = head % params.steps.q_group() == 0, first_k = head % params.steps.k_group() == 0;
  for (int j = warp(); 16 * j < params.sizes.key_size; j += kChunkWarps) {
    Tile k;
    const KeyGradients d = gradients.tile(j, k);
    const Tile b = chunk.reader.strength(kB, chunk.reader.fetch(kB, j));
    for_each_element([&](int r, int i) {
      key_sum(kQ, j, r, i) = (first_q ? 0 : key_sum(kQ, j, r, i)) + params.scale * d.dq(r, i);
      key_sum(kK, j, r, i) = (first_k ? 0 : key_sum(kK, j, r, i)) + d.dk(r, i) - b(r, i) * d.de(r, i);
    });
    write_strength(chunk, kB, j, b, Tile::of([&](int r, int i) { return -k(r, i) * d.de(r, i); }), d_beta);
  }
}

// Takes the summed gradient of q or k back through the norm: the first pass finds its part along the unit vector,
// and the second removes it. All threads call this.
__device__ void write_key_sums(Kind kind, const Params& params, const Reader& reader, const Directory& directory,
                               StepSums& sums) {
  Quad along{};
#pragma unroll 1
  for (int pass = params.normalise ? 0 : 1; pass < 2; ++pass) {
    for (int j = warp(); 16 * j < params.sizes.key_size; j += kChunkWarps) {
      const Tile unit = reader.key(kind, reader.fetch(kind, j));
      if (pass == 0) {
        for_each_element([&](int r, int i) { along[r] += unit(r, i) * key_sum(kind, j, r, i); });
      } else {
        reader.write(kind == kQ ? kDq : kDk, j, Tile::of([&](int r, int i) {
                       return directory.norms[kind][row_of(r)] * (key_sum(kind, j, r, i) - along[r] * unit(r, i));
                     }));
      }
    }
    if (pass == 1) break;
    sums.offer(along);
    __syncthreads();
    unrolled<4>([&](int r) { along[r] = sums.total(row_of(r)); });
  }
}

__device__ void prefetch(const Items& items, int64_t item) {
  for (int at = 128 * threadIdx.x; at < items.item_bytes; at += 128 * blockDim.x) gpu::prefetch_to_l2(items[item] + at);
}

template <int Planes, template <int> class Gradients>
__global__ void __launch_bounds__(32 * kChunkWarps)
    differentiate_chunk(const __grid_constant__ Params params, const Chunks chunks) {
  __shared__ Directory directory;
  __shared__ StepSums beta_sums, norm_sums[2];
  __shared__ __align__(16) typename Gradients<Planes>::Shared shared;
  const auto k_heads = static_cast<uint32_t>(params.sizes.k_heads);
  const int64_t number = blockIdx.x / k_heads,
                columns = params.raw_gate ? parameter_columns(params.sizes, params.bias_by_channel) : 0;
  const int group = params.steps.k_group(), first_head = blockIdx.x % k_heads * group;
  const Span chunk = chunks.find(params, number);
  float* parameters = chunks.parameter_parts + number * columns;
  if (chunk.begin >= chunk.end) {
    for (int64_t i = blockIdx.x % k_heads * blockDim.x + threadIdx.x; i < columns; i += k_heads * blockDim.x)
      parameters[i] = 0;
    return;
  }
  for (int head = first_head; head < first_head + group; ++head) {
    const int64_t item = chunks.item(number, head);
    const Kept kept{
        .d_o = chunks.d_o[item],
        .d_z = chunks.d_z[item],
        .u = chunks.z[item],
        .state = chunks.states[item],
        .d_state = chunks.d_states[item],
        .pairs = chunks.pairs[item],
        .steps = reinterpret_cast<const float*>(chunks.prepared_chunks[item] + chunks.prepared.steps(kQNorm)),
        .key_blocks = chunks.prepared.key_blocks,
        .value_blocks = chunks.value_blocks};
    for (const Items& items : {chunks.d_o, chunks.d_z, chunks.z, chunks.pairs, chunks.states, chunks.d_states})
      prefetch(items, item);
    __syncthreads();
    directory.fill(params, chunk, head, kKinds);
    if (warp() < 2) directory.norms[warp()][lane()] = kept.steps[threadIdx.x];
    const Reader reader(params, directory, head);
    __syncthreads();

    const Differentiation here{params, reader, directory, kept, parameters + head};
    Quad d_beta{};
    write_values<Planes>(here, d_beta);
    Gradients<Planes> gradients(here, shared);
    write_keys(here, gradients, head, d_beta);
    beta_sums.offer(d_beta);
    gradients.offer();
    __syncthreads();
    gradients.finish();
    if (char* row = directory.rows[kDb][lane()]; warp() == 0 && params.rows[kDb].is_scalar() && row != nullptr)
      params.rows[kDb].store_one(row, beta_sums.total(lane()));
#pragma unroll 1
    for (int kind = kQ; kind <= kK; ++kind) {
      if ((head + 1) % (kind == kQ ? params.steps.q_group() : group) == 0)
        write_key_sums(static_cast<Kind>(kind), params, reader, directory, norm_sums[kind]);
    }
  }
}

}  // namespace

void differentiate(const Call& call, const Params& params, const Chunks& chunks) {
  const int sums_bytes = 2 * kChunk * 16 * chunks.prepared.key_blocks * sizeof(float);
  constexpr decltype(&differentiate_chunk<1, VectorGradients>) kKernels[2][2] = {
      {differentiate_chunk<1, VectorGradients>, differentiate_chunk<1, ScalarGradients>},
      {differentiate_chunk<2, VectorGradients>, differentiate_chunk<2, ScalarGradients>}};
  gpu::launch(
      kKernels[chunks.prepared.planes - 1][chunks.prepared.scalar_gate],
      {.blocks = dim3(chunks.count * params.sizes.k_heads), .threads = 32 * kChunkWarps, .shared_bytes = sums_bytes},
      call, params, chunks);
}

}  // namespace verglas::cuda_engine::delta_rule
