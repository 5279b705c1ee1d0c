// The epilogue ops along tokens. A tile is transposed in shared memory, so that a run is 16 tokens of one feature.
#include "device/cp_async.cuh"
#include "device/indices.cuh"
#include "device/launch.cuh"
#include "device/matmul/epilogue.cuh"
#include "device/matmul/schedule.cuh"
#include "device/opaque.cuh"

namespace verglas::matmul {
namespace {

constexpr int kThreads = 256, kTokens = 128, kFeatures = 128;

// Values of the chain's dtype. A warp reads four adjacent features at tokens that are 16 apart, so each group of 16
// tokens permutes the 16-byte vectors of its rows.
struct TokenTile {
  std::byte* memory;
  DType dtype;

  __device__ int size() const { return dtype == DType::float32 ? 4 : 2; }
  /// Token `i` of a group.
  __device__ std::byte* at(int group, int i, int feature, int vec = 0) const {
    return memory + (16 * group + i) * kFeatures * size() + ((feature * size() + 16 * vec) ^ group << 4);
  }

  /// Calls `visit(i, value)` for one feature of each token of a group.
  template <class Visit>
  __device__ __forceinline__ void for_each_token(int group, int feature, Visit visit) const {
    const auto visit_as = [&]<class T>(T) {
      unrolled<16>([&](int i) { visit(i, reinterpret_cast<T*>(at(group, 0, feature))[i * kFeatures]); });
    };
    dtype == DType::float32 ? visit_as(float{}) : with_half_type(dtype, visit_as);
  }
};

struct Arguments {
  Epilogue e;
  /// The float tensors, as [tokens, features].
  Matrix input, output;
  /// If present, the token of the input that each position takes.
  gpu::Indices<2> tokens;
  const RowTile* blocks;
  int block_shift;
  uint32_t feature_tiles;
};

// Rows move in runs of eight features. Each warp moves one group of tokens, two at a time.
struct RowRuns {
  int group = threadIdx.x / 32, first = threadIdx.x / 16 % 2, feature = threadIdx.x % 16 * 8;
};

// Gathers the tokens of padded blocks.
template <bool Dense>
__device__ __forceinline__ void fill(const TokenTile& tile, const Arguments& a, int64_t first_token,
                                     int64_t first_feature) {
  const RowRuns own;
  const int64_t padded = first_token + 16 * own.group;
  const RowTile block = a.blocks[min(padded, a.e.width - 1) >> a.block_shift];
  const int within = padded & ((1 << a.block_shift) - 1);
  const int64_t begin = block.begin + within;
  const int count = min(int64_t{block.rows - within}, a.e.width - padded), lane = threadIdx.x % 16;
  // Lane i has the row of token i of the group, counted from that of `origin`, or a negative number.
  const Span origin{0, a.tokens ? 0 : begin, first_feature + own.feature, a.e.rows};
  const int own_row = lane >= count ? -1 : a.tokens ? a.tokens.at(begin + lane, 0) : lane;
  const std::byte* first = address_of<true>(a.input, origin);
  const bool has_features = origin.column < origin.end;
#pragma unroll(Dense ? 8 : 1)
  for (int pair = 0; pair < 8; ++pair) {
    const int i = 2 * pair + own.first, row = __shfl_sync(gpu::kAllLanes, own_row, i);
    const bool present = row >= 0 && has_features;
    if constexpr (Dense) {
      for (int vec = 0; vec < tile.size() / 2; ++vec) {
        gpu::cp_async_zfill(gpu::shared_address(tile.at(own.group, i, own.feature, vec)),
                            first + row * a.input.row_stride + 16 * vec, present);
      }
    } else {
      const Span at{0, origin.row + row, origin.column, origin.end};
      pack_run(tile.dtype, present ? load_run<8, false>(a.input, at) : Run<8>{},
               [&](int vec, uint4 bits) { *reinterpret_cast<uint4*>(tile.at(own.group, i, own.feature, vec)) = bits; });
    }
  }
  gpu::cp_async_commit();
  gpu::cp_async_wait<0>();
}

template <bool Dense>
__device__ __forceinline__ void drain(const TokenTile& tile, const Arguments& a, int64_t first_token,
                                      int64_t first_feature) {
  const RowRuns own;
#pragma unroll(Dense ? 4 : 1)
  for (int pair = 0; pair < 8; ++pair) {
    const int i = 2 * pair + own.first;
    const Span at{0, first_token + 16 * own.group + i, first_feature + own.feature, a.e.rows};
    const Run<8> x = unpack_run<8>(
        tile.dtype, [&](int vec) { return *reinterpret_cast<const uint4*>(tile.at(own.group, i, own.feature, vec)); });
    store_run<8, Dense>(a.output, at, x, at.row < a.e.width && at.column < at.end);
  }
}

template <bool Dense>
__device__ __forceinline__ void run_columns(std::byte* memory, const Arguments& a, const Epilogue& e) {
  const TokenTile tile{memory, e.dtype};
  const bool gathers = !e.source.is_scaled(), stores_floats = e.copy || e.rotated;
  const int64_t first_token = int64_t{blockIdx.x / a.feature_tiles} * kTokens;
  const int64_t first_feature = int64_t{blockIdx.x % a.feature_tiles} * kFeatures;
  const int group = threadIdx.x % 8;
  Site<16> site(e, 0, first_token + 16 * group);
  if (gathers) {
    fill<Dense>(tile, a, first_token, first_feature);
    __syncthreads();
  }
#pragma unroll 1
  for (int feature = threadIdx.x / 8; feature < kFeatures; feature += kThreads / 8) {
    site.row = first_feature + feature;
    site.inside = site.row < e.rows && site.column < e.width;
    Run<16> x;
    if (gathers) {
      tile.for_each_token(group, feature, [&](int i, auto value) { x[i] = value; });
    } else if (site.inside) {
      x = load_scaled_run<16, Dense>(e.source, site.span(e), e.source.norm(0));
    }
    if (e.hadamard != 0) {
      rotate(e, site.flips, x);
      if (e.quantized) round_run(e.dtype, x);
    }
    if (stores_floats) tile.for_each_token(group, feature, [&](int i, auto& value) { value = x[i]; });
    if (e.quantized) quantize<16, Dense>(e, site, x);
  }
  if (!stores_floats) return;
  __syncthreads();
  drain<Dense>(tile, a, first_token, first_feature);
}

template <bool Dense, class Usual = EpilogueConfigs<>>
__global__ void __launch_bounds__(kThreads, 4) epilogue_columns(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) std::byte memory[];
  Usual::dispatch(a.e, [&](const Epilogue& e, auto /*config*/) VERGLAS_INLINED { run_columns<Dense>(memory, a, e); });
}

// One block of two adjacent features. Eight lanes have it, each with 16 tokens of both.
template <class T>
__device__ __forceinline__ void quantize_pair_to_fp8(const TokenTile& tile, const Matrix& q, int group, int feature,
                                                     Span at) {
  using Pair = std::conditional_t<std::is_same_v<T, gpu::bf16>, __nv_bfloat162, __half2>;
  const std::byte* first = tile.at(group, 0, feature);
  uint32_t pairs[16];
  Pair largest{};
  unrolled<16>([&](int i) {
    pairs[i] = *reinterpret_cast<const uint32_t*>(first + i * kFeatures * sizeof(T));
    largest = __hmax2_nan(largest, __habs2(reinterpret_cast<const Pair&>(pairs[i])));
  });
  unrolled<3>([&](int i) { largest = __hmax2_nan(largest, __shfl_xor_sync(gpu::kAllLanes, largest, 1 << i)); });
  const float2 amax = gpu::unpack<T>(reinterpret_cast<const uint32_t&>(largest));
  const uint32_t scale = scale_code(q.encoding, group % 2 == 0 ? amax.x : amax.y, 1);
  const bool exists = at.row < q.rows;
  if (exists && group < 2) q.set_scale(0, at.row + group, at.column, scale);
  unrolled<2>([&](int k) {
    Run<16> x;
    unrolled<16>([&](int i) { x[i] = k == 0 ? gpu::unpack<T>(pairs[i]).x : gpu::unpack<T>(pairs[i]).y; });
    const auto [a, b, c, d] = encode_halves_to_fp8(x, float_of(__shfl_sync(gpu::kAllLanes, scale, k, 8))).words;
    gpu::store_if(exists, address_of<true>(q, at) + k * q.row_stride, uint4{a, b, c, d});
  });
}

// FP8 training runs this four times in each step, and the general kernel is short of issue slots. Blocks go along the
// tokens first, so that a token which is gathered several times stays in the L2 cache.
template <class T>
__global__ void __launch_bounds__(kThreads, 5) quantize_to_fp8(const __grid_constant__ Arguments a) {
  __shared__ __align__(16) std::byte memory[kTokens * kFeatures * sizeof(T)];
  const TokenTile tile{memory, std::is_same_v<T, gpu::bf16> ? DType::bfloat16 : DType::float16};
  const int64_t first_token = int64_t{blockIdx.x} * kTokens, first_feature = int64_t{blockIdx.y} * kFeatures;
  Matrix q = a.e.quantized;
  assume_matrix<Format::fp8_block>(q, true);
  q.scale_row_shift = 0, q.column_stride = 1, q.swizzled = q.has_pointers = false;
  gpu::await_previous_kernel();
  fill<true>(tile, a, first_token, first_feature);
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < kFeatures; first += kThreads / 4) {
    // Addresses that were computed ahead of the loop would be spilled.
    const uint32_t thread = gpu::opaque_thread_index(), feature = first + thread / 8 * 2, group = thread % 8;
    quantize_pair_to_fp8<T>(tile, q, group, feature, {0, first_feature + feature, first_token + 16 * group});
  }
}

// Rows of whole blocks of 16 four-bit values are aligned to 8 bytes only, which is all that a run needs.
bool has_aligned_runs(const Matrix& q) {
  return !q || (q.column_stride == 1 &&
                (reinterpret_cast<intptr_t>(q.data) | q.row_stride) % (16 >> q.encoding.packing()) == 0);
}

using Usual =
    EpilogueConfigs<EpilogueConfig{.hadamard = 16}, EpilogueConfig{.result = Format::nvfp4},
                    EpilogueConfig{.hadamard = 16, .result = Format::nvfp4}, EpilogueConfig{.result = Format::mxfp8}>;

}  // namespace

void launch_along_tokens(const Work& work, const RowTile* blocks, const Call& call) {
  const EpilogueOps& s = work.epilogue;
  const Arguments a{.e = Epilogue(work, nullptr),
                    .input = s.source.is_scaled() ? Matrix{} : transposed(s.source),
                    .output = transposed(s.copy ? s.copy : s.rotated),
                    .tokens = {work.source_rows, s.source.columns},
                    .blocks = blocks,
                    .block_shift = std::countr_zero<unsigned>(work.padding),
                    .feature_tiles = static_cast<uint32_t>(blocks_of(s.rows, kFeatures))};
  const bool dense = s.rows % 8 == 0 && s.width % 16 == 0 && s.source.columns > 0 && is_dense(a.input) &&
                     is_dense(a.output) && has_aligned_runs(a.input ? s.quantized : s.source);
  if (dense && s.quantized.format == Format::fp8_block && !s.quantized.swizzled && s.hadamard == 0 &&
      s.dtype != DType::float32 && a.feature_tiles <= UINT16_MAX) {
    const dim3 grid(s.width / kTokens, a.feature_tiles);
    return gpu::launch(s.dtype == DType::bfloat16 ? quantize_to_fp8<gpu::bf16> : quantize_to_fp8<gpu::fp16>,
                       {.blocks = grid, .threads = kThreads, .starts_early = true}, call, a);
  }
  gpu::launch(dense ? epilogue_columns<true, Usual> : epilogue_columns<false>,
              {dim3(blocks_of(s.width, kTokens) * a.feature_tiles), kThreads,
               kTokens * kFeatures * static_cast<int>(size_of(s.dtype))},
              call, a);
}

}  // namespace verglas::matmul
