// The factors of each chunk, which do not depend on the state. A block of four warps takes one chunk of one head.
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/tiles.cuh"

namespace verglas::cuda_engine::delta_rule {
namespace {

// Rows of 40 floats keep the 8-byte accesses of a block free of bank conflicts.
using Square = float[kChunk][kChunk + 8];

// The blocks on and below the diagonal: (a,b) is at a + b.
struct Triangle {
  Block blocks[3];

  __device__ void store(Square& square) const {
    unrolled<12>([&](int n) {
      const int block = n / 4, half = n % 2, i = n / 2 % 2 * 2;
      *reinterpret_cast<float2*>(&square[row_of(half) + (block + 1) / 2 * 16][column_of(i) + block / 2 * 16]) = {
          blocks[block](half, i), blocks[block](half, i + 1)};
    });
  }
};

// Block (a,b), with a + b = `block`, of the sum of `Count` squares.
template <int Count>
__device__ Block gather(const Square* squares, int block) {
  return Block::of([&](int half, int i) {
    float sum = 0;
    unrolled<Count>(
        [&](int n) { sum += squares[n][row_of(half) + (block + 1) / 2 * 16][column_of(i) + block / 2 * 16]; });
    return sum;
  });
}

// Two warps take q and two take k. Sixteen lanes share a step.
__device__ void measure_norms(const Job& job, Directory& directory, float* kept) {
  const int kind = warp() / 2, first_step = warp() % 2 * 16 + lane() / 16;
  const char* rows[8];
  float squares[8] = {};
  unrolled<8>([&](int n) { rows[n] = directory.rows[kind][first_step + 2 * n]; });
#pragma unroll 1
  for (int first = 0; job.normalise && first < job.sizes.key_size; first += 64) {
    uint4 bits[8];
    Quad x[8];
    job.rows[kind].fetch(bits, rows, first + 4 * (lane() % 16));
    job.rows[kind].convert(x, bits);
    unrolled<32>([&](int n) { squares[n / 4] += x[n / 4][n % 4] * x[n / 4][n % 4]; });
  }
  unrolled<8>([&](int n) {
    const float norm = job.inverse_norm(gpu::lane_sum<16>(squares[n]));
    const int step = first_step + 2 * n;
    if (lane() % 16 == 0) directory.norms[kind][step] = kept[kind * kChunk + step] = norm;
  });
}

// Adds the scores of the steps that meet at a level. The other entries of the product are left out by selection.
template <int Planes>
__device__ void add_scores(Triangle& scores, int level, const Tile& late, const Tile& early) {
  using F = Factor<Planes>;
  if (level == kLevels - 1) return multiply_add(scores.blocks[1], F(late.blocks[1]), F(early.blocks[0]));
  unrolled<2>([&](int a) {
    const Block all = product(F(late.blocks[a]), F(early.blocks[a]));
    unrolled<8>([&](int n) {
      const int half = n / 4, i = n % 4;
      const bool possible = level == 3 ? half > i / 2 : half == i / 2;
      if (possible && is_late(level, half) && meet_at(level, row_of(half), column_of(i)))
        scores.blocks[2 * a].rows[half][i] += all(half, i);
    });
  });
}

// One tile's part of P and A, and its columns of Qg, Eg, Kr and the decay.
template <int Planes>
__device__ void factor_tile(const Keys& x, int j, const Record& layout, char* record, Triangle& p, Triangle& a) {
  // From the sum of the logs, since the rounding of factors near 1 would build up over a long sequence.
  float decay[4];
  unrolled<4>([&](int i) { decay[i] = expf(x.g.column_sum(i)); });
  if (lane() < 4)
    reinterpret_cast<float4*>(record + layout.decay())[4 * j + lane()] = {decay[0], decay[1], decay[2], decay[3]};

  unrolled<4>([&](int r) {
    const float own =
        gpu::lane_sum<4>(x.q(r, 0) * x.k(r, 0) + x.q(r, 1) * x.k(r, 1) + x.q(r, 2) * x.k(r, 2) + x.q(r, 3) * x.k(r, 3));
    unrolled<2>([&](int odd) {
      const int half = r % 2, i = 2 * half + odd;
      if (row_of(half) == column_of(i)) p.blocks[r / 2 * 2].rows[half][i] += own;
    });
  });
  Decays decays(x.g);
  Tile qg, eg, kr;
  unrolled<kLevels + 1>([&](int level) {
    qg = Tile::of([&](int r, int i) { return x.q(r, i) * decays.before(r, i); });
    eg = Tile::of([&](int r, int i) { return x.e(r, i) * decays.before(r, i); });
    kr = Tile::of([&](int r, int i) { return x.k(r, i) * decays.after(r, i); });
    if (level == kLevels) return;
    add_scores<Planes>(p, level, qg, kr);
    add_scores<Planes>(a, level, eg, kr);
    decays.join(level);
  });
  unrolled<2>([&](int half) {
    Factor<Planes>(qg.blocks[half]).store(record, layout.qg(j, half));
    Factor<Planes>(eg.blocks[half]).store(record, layout.eg(j, half));
    Factor<Planes>(kr.blocks[half]).store(record, layout.kr(j, half));
  });
}

// Writes T - I, by substitution in float32: T = I + A T, with a column for each lane.
template <int Planes>
__device__ void invert(Square (&parts)[kChunkWarps], const Record& layout, char* record) {
  Triangle a;
  unrolled<3>([&](int block) { a.blocks[block] = gather<kChunkWarps>(parts, block); });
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
  unrolled<3>([&](int block) { Factor<Planes>(gather<1>(parts + 1, block)).store(record, layout.t(0, 0) + block); });
}

template <int Planes>
__device__ void store_tile(const Tile& x, char* array, int block) {
  unrolled<2>([&](int a) { Factor<Planes>(x.blocks[a]).store(array, 2 * block + a); });
}

template <int Planes>
__global__ void __launch_bounds__(32 * kChunkWarps, Planes == 1 ? 3 : 2)
    prepare_chunk(const __grid_constant__ Job job, const Chunks chunks) {
  __shared__ Directory directory;
  __shared__ __align__(16) Square p_parts[kChunkWarps], a_parts[kChunkWarps];
  const auto heads = static_cast<uint32_t>(job.sizes.v_heads);
  const int64_t number = blockIdx.x / heads;
  const int head = blockIdx.x % heads;
  const Span chunk = chunks.find(job, number);
  if (chunk.begin >= chunk.end) return;
  const int64_t item = chunks.item(number, head);
  const Record layout{Planes, chunks.record.key_blocks};
  char* record = chunks.records[item];

  directory.fill(job, chunk, head, chunks.d_o ? kO + 1 : kO);
  const Reader reader(job, directory, head);
  __syncthreads();
  measure_norms(job, directory, reinterpret_cast<float*>(record + layout.norms()));
  __syncthreads();

  Triangle p{}, a{};
  for (int j = warp(); j < layout.key_blocks; j += kChunkWarps)
    factor_tile<Planes>(Keys(job, reader, j), j, layout, record, p, a);
  p.store(p_parts[warp()]);
  a.store(a_parts[warp()]);
  __syncthreads();

  if (warp() == 0) return invert<Planes>(a_parts, layout, record);
  Factor<Planes>(gather<kChunkWarps>(p_parts, warp() - 1)).store(record, layout.p(0, 0) + warp() - 1);
  for (int j = warp() - 1; j < chunks.value_blocks; j += kChunkWarps - 1) {
    const Reader::Bits v_bits = reader.fetch(kV, j), w_bits = reader.fetch(kW, j);
    if (chunks.d_o) store_tile<Planes>(reader.convert(kO, reader.fetch(kO, j)), chunks.d_o[item], j);
    const Tile v = reader.convert(kV, v_bits), w = reader.strength(kW, w_bits);
    store_tile<Planes>(Tile::of([&](int r, int i) { return w(r, i) * v(r, i); }), chunks.z[item], j);
  }
}

}  // namespace

void prepare(const Call& call, const Job& job, const Chunks& chunks) {
  gpu::launch(chunks.record.planes == 1 ? prepare_chunk<1> : prepare_chunk<2>,
              {.blocks = dim3(chunks.count * job.sizes.v_heads), .threads = 32 * kChunkWarps}, call, job, chunks);
}

}  // namespace verglas::cuda_engine::delta_rule
