// The gradients of the inputs. A block of four warps takes one chunk of all the value heads that share a key head.
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/gradients.cuh"

namespace verglas::cuda_engine::delta_rule {
namespace {

// Sums over channels, which are spread over the lanes and the warps.
struct StepSums {
  float parts[kChunkWarps][kChunk];

  // Needs a barrier before `total`.
  __device__ void offer(const Quad& by_step) {
    unrolled<4>([&](int r) {
      const float sum = gpu::lane_sum<4>(by_step[r]);
      if (lane() % 4 == 0) parts[warp()][row_of(r)] = sum;
    });
  }
  __device__ float total(int step) const { return parts[0][step] + parts[1][step] + parts[2][step] + parts[3][step]; }
};

// The gradients of the normalised q or k, summed over value heads. Each element belongs to one thread.
__device__ float& key_sum(Kind kind, int j, int r, int i) {
  extern __shared__ float key_sums[];
  return key_sums[((2 * j + kind) * 16 + 4 * r + i) * 32 + lane()];
}

// The gradients that are scalars for each step or each head, as this lane has summed them.
enum Scalar : uint8_t { kBeta, kGate, kRate, kBias, kScalars };

// Takes gradients back through the activations, and writes them.
class Writer {
 public:
  __device__ Writer(const Job& job, const Reader& reader, float* parameters, int head)
      : job_(job), reader_(reader), parameters_(parameters), head_(head) {}

  // `gradient` is that of `value`, which is b or w.
  __device__ void write_strength(Kind kind, int block, const Tile& value, Tile gradient) {
    if (job_.raw_strength) {
      const float inverse = job_.most(kind) == 1 ? 1 : 0.5F;
      for_each_element([&](int r, int i) { gradient[r][i] *= value(r, i) * (1 - inverse * value(r, i)); });
    }
    job_.rows[kB].is_scalar() ? add(kBeta, gradient) : reader_.write(kind == kB ? kDb : kDw, block, gradient);
  }

  __device__ void write_gate(int block, const Reader::Bits& bits, Tile dg) {
    for_each_element([&](int r, int i) { dg[r][i] = reader_.has(kG, r) ? dg(r, i) : 0; });
    if (job_.raw_gate) undo_activation(block, reader_.gate_input(bits, block), dg);
    job_.rows[kG].is_scalar() ? add(kGate, dg) : reader_.write(kDg, block, dg);
  }

  // All threads call this. Warp n writes scalar n.
  __device__ void write_scalars(StepSums (&sums)[kScalars], const Directory& directory) const {
    unrolled<kScalars>([&](int n) { sums[n].offer(scalars_[n]); });
    __syncthreads();
    const float sum = sums[warp()].total(lane());
    if (warp() == kBeta || warp() == kGate) {
      const Kind kind = warp() == kBeta ? kDb : kDg;
      if (job_.rows[kind].is_scalar() && directory.rows[kind][lane()] != nullptr)
        job_.rows[kind].store_one(directory.rows[kind][lane()], sum);
    } else if (job_.raw_gate && (warp() == kRate || !job_.bias_by_channel)) {
      const float total = gpu::lane_sum(sum);
      if (lane() == 0) parameters_[(warp() - kRate) * job_.sizes.v_heads + head_] = total;
    }
  }

 private:
  __device__ void add(Scalar scalar, const Tile& x) {
    for_each_element([&](int r, int i) { scalars_[scalar][r] += x(r, i); });
  }

  __device__ void undo_activation(int block, const Tile& input, Tile& dg) {
    const Tile g = reader_.log_decay(input);
    const bool bounded = job_.lower_bound != 0;
    const float rate = reader_.rate();
    for_each_element([&](int r, int i) {
      const float slope = rate * (bounded ? g(r, i) : -1) * gpu::sigmoid((bounded ? -rate : 1) * input(r, i));
      const float d_input = dg(r, i) * slope;
      // An infinite input has no gradient, and must not turn the sum into NaN.
      scalars_[kRate][r] += d_input == 0 ? 0 : bounded ? d_input * input(r, i) : dg(r, i) * g(r, i);
      dg[r][i] = d_input;
    });
    if (!job_.bias_by_channel) return add(kBias, dg);
    unrolled<4>([&](int i) {
      const float sum = dg.column_sum(i);
      const int channel = channel_of(block) + i;
      if (lane() < 4 && channel < job_.sizes.key_size) parameters_[(1 + channel) * job_.sizes.v_heads + head_] = sum;
    });
  }

  const Job& job_;
  const Reader& reader_;
  float* parameters_;
  int head_;
  Quad scalars_[kScalars] = {};
};

template <int Planes>
__device__ void write_values(const Reader& reader, const Kept& kept, Writer& writer) {
  for (int j = warp(); j < kept.value_blocks; j += kChunkWarps) {
    const Reader::Bits v_bits = reader.fetch(kV, j), w_bits = reader.fetch(kW, j);
    const Tile dz{Block::of(Factor<Planes>::load(kept.d_z, 2 * j)),
                  Block::of(Factor<Planes>::load(kept.d_z, 2 * j + 1))};
    const Tile v = reader.convert(kV, v_bits), w = reader.strength(kW, w_bits);
    reader.write(kDv, j, Tile::of([&](int r, int i) { return w(r, i) * dz(r, i); }));
    writer.write_strength(kW, j, w, Tile::of([&](int r, int i) { return v(r, i) * dz(r, i); }));
  }
}

template <int Planes>
__device__ void write_keys(const Job& job, const Reader& reader, const Kept& kept, Writer& writer, int head) {
  const ScoreGradients<Planes> scores(kept);
  const bool first_q = head % job.steps.q_group() == 0, first_k = head % job.steps.k_group() == 0;
  for (int j = warp(); 16 * j < job.sizes.key_size; j += kChunkWarps) {
    const Keys x(job, reader, j);
    const TileGradients<Planes> d(x, scores, kept, j, job.rows[kG].is_scalar());
    const Reader::Bits b_bits = reader.fetch(kB, j), g_bits = reader.fetch(kG, j);
    const Tile b = reader.strength(kB, b_bits);
    for_each_element([&](int r, int i) {
      key_sum(kQ, j, r, i) = (first_q ? 0 : key_sum(kQ, j, r, i)) + job.scale * d.dq(r, i);
      key_sum(kK, j, r, i) = (first_k ? 0 : key_sum(kK, j, r, i)) + d.dk(r, i) - b(r, i) * d.de(r, i);
    });
    writer.write_strength(kB, j, b, Tile::of([&](int r, int i) { return -x.k(r, i) * d.de(r, i); }));
    writer.write_gate(j, g_bits, d.dg);
  }
}

// Takes the summed gradient of q or k back through the norm: the first round finds its part along the unit vector,
// and the second removes it. All threads call this.
__device__ void write_key_sums(Kind kind, const Job& job, const Reader& reader, const Directory& directory,
                               StepSums& sums) {
  Quad along{};
#pragma unroll 1
  for (int round = job.normalise ? 0 : 1; round < 2; ++round) {
    for (int j = warp(); 16 * j < job.sizes.key_size; j += kChunkWarps) {
      const Tile unit = reader.key(kind, reader.fetch(kind, j));
      if (round == 0) {
        for_each_element([&](int r, int i) { along[r] += unit(r, i) * key_sum(kind, j, r, i); });
      } else {
        reader.write(kind == kQ ? kDq : kDk, j, Tile::of([&](int r, int i) {
                       return directory.norms[kind][row_of(r)] * (key_sum(kind, j, r, i) - along[r] * unit(r, i));
                     }));
      }
    }
    if (round == 1) break;
    sums.offer(along);
    __syncthreads();
    unrolled<4>([&](int r) { along[r] = sums.total(row_of(r)); });
  }
}

__device__ void prefetch(const Items& items, int64_t item) {
  for (int at = 128 * threadIdx.x; at < items.item_bytes; at += 128 * blockDim.x) gpu::prefetch_to_l2(items[item] + at);
}

template <int Planes>
__global__ void __launch_bounds__(32 * kChunkWarps)
    differentiate_chunk(const __grid_constant__ Job job, const Chunks chunks) {
  __shared__ Directory directory;
  __shared__ StepSums scalar_sums[kScalars], norm_sums[2];
  const auto k_heads = static_cast<uint32_t>(job.sizes.k_heads);
  const int64_t number = blockIdx.x / k_heads,
                columns = job.raw_gate ? parameter_columns(job.sizes, job.bias_by_channel) : 0;
  const int group = job.steps.k_group(), first_head = blockIdx.x % k_heads * group;
  const Span chunk = chunks.find(job, number);
  float* parameters = chunks.parameter_parts + number * columns;
  if (chunk.begin >= chunk.end) {
    for (int64_t i = blockIdx.x % k_heads * blockDim.x + threadIdx.x; i < columns; i += k_heads * blockDim.x)
      parameters[i] = 0;
    return;
  }
  for (int head = first_head; head < first_head + group; ++head) {
    const int64_t item = chunks.item(number, head);
    const Kept kept{chunks.d_o[item],      chunks.d_z[item],         chunks.z[item],     chunks.states[item],
                    chunks.d_states[item], chunks.record.key_blocks, chunks.value_blocks};
    for (const Items& items : {chunks.d_o, chunks.d_z, chunks.z, chunks.states, chunks.d_states}) prefetch(items, item);
    __syncthreads();
    directory.fill(job, chunk, head, kKinds);
    if (warp() < 2)
      directory.norms[warp()][lane()] =
          reinterpret_cast<const float*>(chunks.records[item] + chunks.record.norms())[threadIdx.x];
    const Reader reader(job, directory, head);
    __syncthreads();

    Writer writer(job, reader, parameters, head);
    write_values<Planes>(reader, kept, writer);
    write_keys<Planes>(job, reader, kept, writer, head);
    writer.write_scalars(scalar_sums, directory);
#pragma unroll 1
    for (int kind = kQ; kind <= kK; ++kind) {
      if ((head + 1) % (kind == kQ ? job.steps.q_group() : group) == 0)
        write_key_sums(static_cast<Kind>(kind), job, reader, directory, norm_sums[kind]);
    }
  }
}

}  // namespace

void differentiate(const Call& call, const Job& job, const Chunks& chunks) {
  const int sums_bytes = 2 * kChunk * 16 * chunks.record.key_blocks * sizeof(float);
  gpu::launch(
      chunks.record.planes == 1 ? differentiate_chunk<1> : differentiate_chunk<2>,
      {.blocks = dim3(chunks.count * job.sizes.k_heads), .threads = 32 * kChunkWarps, .shared_bytes = sums_bytes}, call,
      job, chunks);
}

}  // namespace verglas::cuda_engine::delta_rule
