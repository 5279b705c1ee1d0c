// The gradients of dt, A, dt_bias and D, from the terms that the gradient kernel of either engine leaves. Over a span:
//
//   da = suffix_sum(rowsum F - colsum F + rowsum(C * R)) + exclusive_prefix_sum(d rowsum(X * V)) + exp(Gc) sum(S * E)
//   dd = rowsum(X * U) + A da        dA = sum(d da)
#include "device/mamba2/head_block.cuh"
#include "device/mamba2/kernels.cuh"
#include "device/sum_parts.h"
#include "device/vector.cuh"

namespace verglas::gpu::mamba2 {
namespace {

struct Params {
  Prepared prepared;
  Steps steps;
  AllStepTerms terms;
  Tensor<3> d_dt;
  /// [span, columns]: those of A, then from these columns on those of dt_bias and of D, or -1.
  float* parts;
  int columns, bias_column, skip_column;
};

struct alignas(16) Quad {
  float values[4] = {};

  __device__ static Quad at(const float* values, int index) { return reinterpret_cast<const Quad*>(values)[index]; }
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float sum() const { return values[0] + values[1] + values[2] + values[3]; }
  __device__ void operator+=(const Quad& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += other.values[i];
  }
};

// A lane's share of a head's terms, summed over its slices and column parts.
struct Totals {
  Quad pairs[2], singles[2];
  float skip = 0, overlap = 0;

  __device__ Totals(const Params& a, int span, int head) {
    const Extents& sizes = a.prepared.sizes;
    const int lane = HeadBlock::lane();
    const StepTerms* sides = a.terms.at(sizes, span, head * sizes.row_tiles);
    for (int part = 0; part < sizes.row_tiles * a.terms.column_parts; ++part, sides += 2) {
      const Quad across = Quad::at(sides[lane < 16 ? kSideB : kSideC].across, lane % 16);
#pragma unroll
      for (const int side : {kSideC, kSideB}) {
        pairs[side] += Quad::at(sides[side].pairs, lane);
        singles[side] += Quad::at(sides[side].singles, lane);
      }
      lane < 16 ? pairs[kSideB] += across : pairs[kSideC] += across;
      if (lane < 6) overlap += sides[lane / 3].overlap[lane % 3];
      if (lane < kSpan / 16 && part % a.terms.column_parts == 0) skip += sides[kSideB].skip[lane];
    }
    skip = lane_sum(skip), overlap = lane_sum(overlap);
  }
};

struct HeadSums {
  float rate = 0, bias = 0, skip = 0;
};

// The lane's da, for its tokens in one run. `whole` is the term that all of them get.
__device__ void differentiate_log_decays(Quad& d_logs, Run run, Totals& totals, Quad steps, float whole) {
  const auto is_in_run = [&](int i) { return run.has(4 * HeadBlock::lane() + i); };
  Quad ahead, behind;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    ahead[i] = is_in_run(i) ? totals.pairs[kSideC][i] - steps[i] * totals.pairs[kSideB][i] : 0;
    behind[i] = is_in_run(i) ? steps[i] * totals.singles[kSideB][i] : 0;
  }
  ahead[3] += sum_of_other_lanes<32, true>(ahead.sum());
  ahead[2] += ahead[3], ahead[1] += ahead[2], ahead[0] += ahead[1];
  float before = sum_of_other_lanes<32>(behind.sum()) + whole;
#pragma unroll
  for (int i = 0; i < 4; before += behind[i++]) {
    if (is_in_run(i)) d_logs[i] = ahead[i] + before;
  }
}

// `slopes` receives the gradients of dt. `kept` is 1 where the log decay has a gradient, and otherwise 0.
__device__ HeadSums differentiate_head(const Params& a, int index, const Span& span, int head, Quad kept,
                                       Quad& slopes) {
  const Gates* gates = a.prepared.gates_of(index, head);
  Quad steps = Quad::at(gates[HeadBlock::lane() / 16].steps, HeadBlock::lane() % 16), d_logs;
  const float log2_decay = gates[0].total() + gates[1].total();
  Totals totals(a, index, head);
  const float whole = span.has_resets ? 0 : fast_exp2(log2_decay) * totals.overlap;
  a.prepared.runs_of(index, span.has_resets).each(span.tokens(), false, [&](Run run) {
    differentiate_log_decays(d_logs, run, totals, steps, whole);
  });
  const float rate = a.steps.head(head).rate;
  float d_rate = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float d_step = totals.pairs[kSideB][i] + totals.singles[kSideB][i] + totals.singles[kSideC][i];
    if (kept[i] != 0) {
      d_step += rate * d_logs[i];
      d_rate += steps[i] * d_logs[i] * (a.steps.rates_are_logs ? rate : 1);
    }
    slopes[i] = 4 * HeadBlock::lane() + i < span.size ? slopes[i] * d_step : 0;
  }
  return {lane_sum(d_rate), lane_sum(slopes.sum()), totals.skip};
}

__device__ void store_parts(const Params& a, int span, int head, const HeadSums& sums) {
  if (HeadBlock::lane() != 0 || head >= a.prepared.sizes.heads) return;
  float* row = a.parts + int64_t{span} * a.columns + head;
  row[0] = sums.rate;
  if (a.bias_column >= 0) row[a.bias_column] = sums.bias;
  if (a.skip_column >= 0) row[a.skip_column] = sums.skip;
}

// The bytes from `begin` up to `end`.
__device__ void prefetch(const void* begin, const void* end) {
  constexpr int kLine = 128;
  for (const auto* line = static_cast<const std::byte*>(begin) + threadIdx.x * kLine; line < end;
       line += HeadBlock::kThreads * kLine)
    prefetch_to_l2(line);
}

__global__ void __launch_bounds__(HeadBlock::kThreads, 4) mamba2_step_gradients(const __grid_constant__ Params a) {
  __shared__ HeadBlock::Table slopes, kept;
  const int heads = a.prepared.sizes.heads;
  const HeadBlock block(a.prepared.sizes);
  await_previous_kernel();
  const Span span = a.prepared.spans[block.span];
  if (!span.has_tokens())
    return unrolled<HeadBlock::kHeadsPerWarp>([&](int j) { store_parts(a, block.span, block.warp_head(j), {}); });
  const auto terms_of = [&](int head) {
    return a.terms.at(a.prepared.sizes, block.span, head * a.prepared.sizes.row_tiles);
  };
  const int last_head = min(block.first_head + HeadBlock::kHeads, heads);
  prefetch(terms_of(block.first_head), terms_of(last_head));
  prefetch(a.prepared.gates_of(block.span, block.first_head), a.prepared.gates_of(block.span, last_head));

  Step steps[HeadBlock::kTokensEach];
  block.load_steps(steps, a.steps, span, heads);
  const Runs runs = a.prepared.runs_of(block.span, span.has_resets);
#pragma unroll
  for (int i = 0; i < HeadBlock::kTokensEach; ++i) {
    const int token = HeadBlock::token(i);
    HeadBlock::element(slopes, i) = steps[i].slope;
    HeadBlock::element(kept, i) = steps[i].forgets() || runs.resets_at(token) || token >= span.size ? 0 : 1;
  }
  __syncthreads();
#pragma unroll 1
  for (int j = 0; j < HeadBlock::kHeadsPerWarp && block.warp_head(j) < heads; ++j) {
    const auto quad = [j](HeadBlock::Table& table) -> Quad& {
      return reinterpret_cast<Quad&>(HeadBlock::quad(table, j));
    };
    const int head = block.warp_head(j);
    store_parts(a, block.span, head, differentiate_head(a, block.span, span, head, quad(kept), quad(slopes)));
  }
  __syncthreads();
  if (block.head() >= heads) return;
  with_float_type(a.d_dt.dtype, [&]<class T>(T) {
    T* first = a.d_dt.as<T>() + a.d_dt.offset(span.batch, span.begin, block.head());
    unrolled<HeadBlock::kTokensEach>([&](int i) {
      if (HeadBlock::token(i) < span.size)
        first[HeadBlock::token(i) * a.d_dt.strides[1]] = static_cast<T>(HeadBlock::element(slopes, i));
    });
  });
}

// For a D with a value for each channel. A block has one span of one head.
__global__ void mamba2_skip_gradients(const __grid_constant__ Prepared p, Tensor<4> x, Tensor<4> d_y, float* parts,
                                      int columns) {
  constexpr int kInFlight = 8;
  const int index = blockIdx.x / p.sizes.heads, head = blockIdx.x % p.sizes.heads;
  await_previous_kernel();
  const Span span = p.spans[index];
  for (int channel = threadIdx.x; channel < p.sizes.head_size; channel += blockDim.x) {
    const auto line = [&](const Tensor<4>& of) {
      return Line(of, of.offset(span.batch, span.begin, head, channel), 1);
    };
    float sum = 0;
    for (int first = 0; span.sequence >= 0 && first < span.size; first += kInFlight) {
      Fetched xs[kInFlight], gradients[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= span.size) continue;
        xs[i] = line(x)[first + i], gradients[i] = line(d_y)[first + i];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sum += xs[i].value(x.dtype) * gradients[i].value(x.dtype);
    }
    parts[int64_t{index} * columns + channel * p.sizes.heads + head] = sum;
  }
}

}  // namespace

void differentiate_steps(const Call& call, const Prepared& prepared, const Mamba2& op, const Inputs& in,
                         const TensorView& d_y, const AllStepTerms& terms, float* parts,
                         const Mamba2Backward::Outputs<TensorView>& out) {
  const Extents& sizes = prepared.sizes;
  const auto columns = static_cast<int>(parameter_columns(in.A, in.dt_bias, in.D));
  const int skip_column = in.dt_bias ? 2 * sizes.heads : sizes.heads;
  launch(mamba2_step_gradients, HeadBlock::grid(sizes, sizes.spans), call,
         Params{prepared,
                {op, in},
                terms,
                Tensor<3>(out.d_dt),
                parts,
                columns,
                in.dt_bias ? sizes.heads : -1,
                in.D.rank() == 1 ? skip_column : -1});
  if (in.D.rank() == 2) {
    launch(mamba2_skip_gradients, {.blocks = dim3(sizes.spans * sizes.heads), .threads = kTile, .starts_early = true},
           call, prepared, Tensor<4>(in.x), Tensor<4>(d_y), parts + skip_column, columns);
  }
  sum_parts(call, parts, sizes.spans, columns, {out.d_A, out.d_dt_bias, out.d_D});
}

}  // namespace verglas::gpu::mamba2
