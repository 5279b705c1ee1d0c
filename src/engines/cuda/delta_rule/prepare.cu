// The factors of each chunk, which do not depend on the state. A block of four warps takes one chunk of one head.
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/scores.cuh"

namespace verglas::cuda_engine::delta_rule {
namespace {

// Two warps take q and two take k. Sixteen lanes share a step.
__device__ void measure_norms(const Params& params, Directory& directory, float* kept) {
  const int kind = warp() / 2, first_step = warp() % 2 * 16 + lane() / 16;
  const char* rows[8];
  float squares[8] = {};
  unrolled<8>([&](int n) { rows[n] = directory.rows[kind][first_step + 2 * n]; });
#pragma unroll 1
  for (int first = 0; params.normalise && first < params.sizes.key_size; first += 64) {
    uint4 bits[8];
    Quad x[8];
    params.rows[kind].fetch(bits, rows, first + 4 * (lane() % 16));
    params.rows[kind].convert(x, bits);
    unrolled<32>([&](int n) { squares[n / 4] += x[n / 4][n % 4] * x[n / 4][n % 4]; });
  }
  unrolled<8>([&](int n) {
    const float norm = params.inverse_norm(gpu::lane_sum<16>(squares[n]));
    const int step = first_step + 2 * n;
    if (lane() % 16 == 0) directory.norms[kind][step] = kept[kind * kChunk + step] = norm;
  });
}

// Writes T - I, by substitution in float32: T = I + A T, with a column for each lane.
__device__ void invert(const Triangle& a, Square (&parts)[kChunkWarps], char* t) {
  __syncwarp();
  a.store(parts[0]);
  __syncwarp();
  float column[kChunk];
  unrolled<kChunk>([&](int i) {
    float sum = 0;
#pragma unroll
    for (int m = 0; m < i; ++m) sum += parts[0][i][m] * column[m];
    parts[1][i][lane()] = sum;
    column[i] = i == lane() ? 1 : sum;
  });
  __syncwarp();
  unrolled<3>([&](int block) { Factor<2>(gather<1>(parts + 1, block)).store(t, block); });
}

template <int Planes, bool ScalarGate>
__global__ void __launch_bounds__(32 * kChunkWarps, (Planes == 1 ? 3 : 2) + ScalarGate)
    prepare_chunk(const __grid_constant__ Params params, const Chunks chunks) {
  using Scores = std::conditional_t<ScalarGate, ScalarScores<Planes>, VectorScores<Planes>>;
  __shared__ Directory directory;
  __shared__ typename Scores::Shared shared;
  __shared__ __align__(16) Square p_parts[kChunkWarps], a_parts[kChunkWarps];
  const auto heads = static_cast<uint32_t>(params.sizes.v_heads);
  const int64_t number = blockIdx.x / heads;
  const int head = blockIdx.x % heads;
  const Span chunk = chunks.find(params, number);
  if (chunk.begin >= chunk.end) return;
  const int64_t item = chunks.item(number, head);

  directory.fill(params, chunk, head, chunks.d_o ? kO + 1 : kO);
  const Reader reader(params, directory, head);
  const PreparedChunk layout{Planes, chunks.prepared.key_blocks, ScalarGate};
  char* prepared = chunks.prepared_chunks[item];
  const Preparation preparation{params, reader,   directory,
                                layout, prepared, chunks.pairs ? chunks.pairs[item] : nullptr};
  const Scores scores(preparation, shared);
  __syncthreads();
  measure_norms(params, directory, reinterpret_cast<float*>(prepared + layout.steps(kQNorm)));
  __syncthreads();

  scores.write_steps();
  Triangle p{}, a{};
  for (int j = warp(); j < layout.key_blocks; j += kChunkWarps) scores.add_tile(j, p, a);
  p.store(p_parts[warp()]);
  a.store(a_parts[warp()]);
  __syncthreads();

  if (warp() == 0) {
    unrolled<3>(
        [&](int block) { a.blocks[block] = scores.finish(kPairErases, block, gather<kChunkWarps>(a_parts, block)); });
    return invert(a, a_parts, prepared + layout.t());
  }
  const int block = warp() - 1;
  Factor<Planes>(scores.finish(kPairReads, block, gather<kChunkWarps>(p_parts, block)))
      .store(prepared + layout.p(), block);
  for (int j = warp() - 1; j < chunks.value_blocks; j += kChunkWarps - 1) {
    const Reader::Bits v_bits = reader.fetch(kV, j), w_bits = reader.fetch(kW, j);
    if (chunks.d_o) reader.convert(kO, reader.fetch(kO, j)).store<Planes>(chunks.d_o[item], j);
    const Tile v = reader.convert(kV, v_bits), w = reader.strength(kW, w_bits);
    Tile::of([&](int r, int i) { return w(r, i) * v(r, i); }).template store<Planes>(chunks.z[item], j);
  }
}

}  // namespace

void prepare(const Call& call, const Params& params, const Chunks& chunks) {
  constexpr decltype(&prepare_chunk<1, false>) kKernels[2][2] = {{prepare_chunk<1, false>, prepare_chunk<1, true>},
                                                                 {prepare_chunk<2, false>, prepare_chunk<2, true>}};
  gpu::launch(kKernels[chunks.prepared.planes - 1][chunks.prepared.scalar_gate],
              {.blocks = dim3(chunks.count * params.sizes.v_heads), .threads = 32 * kChunkWarps}, call, params, chunks);
}

}  // namespace verglas::cuda_engine::delta_rule
