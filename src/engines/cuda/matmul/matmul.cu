// The `cuda` engine's one matmul kernel. Four warps compute a 128 x 128 tile from a ring of three steps in shared
// memory. It needs 99 KB, which every supported GPU has, and the larger ones hold two blocks, so that one's epilogue
// hides under the other's mainloop.
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/matmul/staged_tile.cuh"
#include "engines/cuda/engine.h"
#include "engines/cuda/matmul/multiply.cuh"

namespace verglas::cuda_engine::gemm {
namespace {

constexpr int kRingSteps = 3;

struct Shared {
  alignas(128) std::byte ring[kRingSteps][2][kPanelBytes];
  RowFactors<kTile> factors;
};

// How the operands are multiplied.
struct Method {
  DType dtype;
  bool full_precision;
  Source a, b;
};

struct Arguments {
  Method method;
  Schedule schedule;
  Linear linear;
  Epilogue epilogue;
};

// This warp's halves of a slot.
__device__ uint32_t a_half(Shared& shared, int slot) {
  return gpu::shared_address(shared.ring[slot][0]) + threadIdx.x / 64 * kHalfBytes;
}
__device__ uint32_t b_half(Shared& shared, int slot) {
  return gpu::shared_address(shared.ring[slot][1]) + threadIdx.x / 32 % 2 * kHalfBytes;
}
__device__ int next_slot(int slot) { return slot + 1 == kRingSteps ? 0 : slot + 1; }
__device__ bool warp_has_rows(const Tile& tile) { return threadIdx.x / 64 * 64 < tile.rows; }

// For 16-bit operands that are copied as they are. Each slice is read under the products of the one before, also across
// the barrier between steps.
template <class T, bool TransposedA, bool TransposedB>
__device__ __forceinline__ void accumulate_copies(Sums& sums, Shared& shared, Panel<true>& a, Panel<false>& b,
                                                  const Tile& tile) {
  int left = tile.k_end - tile.k_begin;
  a.start<TransposedA>(tile.k_begin, left);
  b.start<TransposedB>(tile.k_begin, left);
#pragma unroll 1
  for (int slot = 0; slot < kRingSteps - 1; ++slot, left -= 64) {
    a.copy<TransposedA>(shared.ring[slot][0], tile.k_end - left, left);
    b.copy<TransposedB>(shared.ring[slot][1], tile.k_end - left, left);
    gpu::commit_copies();
  }
  gpu::wait_for_copies<kRingSteps - 2>();
  __syncthreads();
  Slice<T, TransposedA, TransposedB> slices[2];
  slices[0].load(a_half(shared, 0), b_half(shared, 0), 0);
#pragma unroll 1
  for (int slot = 0, free = kRingSteps - 1; left > -(kRingSteps - 1) * 64; left -= 64) {
    unrolled<4>([&](int i) {
      if (i == 3) {
        gpu::commit_copies();
        gpu::wait_for_copies<kRingSteps - 2>();
        __syncthreads();
        free = slot;
        slot = next_slot(slot);
      }
      slices[(i + 1) % 2].load(a_half(shared, slot), b_half(shared, slot), (i + 1) % 4);
      if (i == 0) a.copy<TransposedA>(shared.ring[free][0], tile.k_end - left, left);
      if (i == 1) b.copy<TransposedB>(shared.ring[free][1], tile.k_end - left, left);
      slices[i % 2].add_to(sums);
    });
  }
  gpu::wait_for_copies<0>();
}

__device__ __forceinline__ void multiply(Sums& sums, const Method& method, uint32_t a, uint32_t b) {
  if (method.dtype == DType::float32) {
    return method.full_precision ? multiply_floats<true>(sums, a, b) : multiply_floats<false>(sums, a, b);
  }
  with_half_type(method.dtype, [&]<class T>(T) {
    method.b.loading == Loading::transposed ? multiply_halves<T, true>(sums, a, b)
                                            : multiply_halves<T, false>(sums, a, b);
  });
}

__device__ __forceinline__ void accumulate_any(Sums& sums, Shared& shared, Panel<true>& a, Panel<false>& b,
                                               const Method& method, const Tile& tile) {
  const int depth = method.dtype == DType::float32 ? 32 : 64;
  const int64_t lead = (kRingSteps - 1) * depth;
  const auto left = [&](int64_t k) -> int { return min(tile.k_end - k, int64_t{2 * depth}); };
  a.start_any(tile.k_begin, left(tile.k_begin));
  b.start_any(tile.k_begin, left(tile.k_begin));
  int slot = 0;
#pragma unroll 1
  for (int64_t k = tile.k_begin; k < tile.k_end + lead; k += depth) {
    gpu::wait_for_copies<kRingSteps - 2>();
    __syncthreads();
    if (k < tile.k_end) {
      a.load(shared.ring[slot][0], method.dtype, k, left(k));
      b.load(shared.ring[slot][1], method.dtype, k, left(k));
    }
    gpu::commit_copies();
    // The slot that is filled next holds the oldest step.
    slot = next_slot(slot);
    if (k >= tile.k_begin + lead && warp_has_rows(tile))
      multiply(sums, method, a_half(shared, slot), b_half(shared, slot));
  }
}

template <bool Usual>
__device__ __forceinline__ void accumulate(Sums& sums, Shared& shared, const Arguments& args, const Tile& tile) {
  const Method& method = args.method;
  Panel<true> a(method.a, tile, tile.begin, tile.begin + 64, tile.begin + tile.rows);
  Panel<false> b(method.b, tile, half_start<kTile>(args.epilogue, tile.column_tile, 0),
                 half_start<kTile>(args.epilogue, tile.column_tile, 1), method.b.m.rows);
  if constexpr (Usual) {
    with_half_type(method.dtype, [&]<class T>(T) VERGLAS_INLINED {
      if (method.b.loading == Loading::rows) {
        accumulate_copies<T, false, false>(sums, shared, a, b, tile);
      } else if (method.a.loading == Loading::rows) {
        accumulate_copies<T, false, true>(sums, shared, a, b, tile);
      } else {
        accumulate_copies<T, true, true>(sums, shared, a, b, tile);
      }
    });
  } else {
    accumulate_any(sums, shared, a, b, method, tile);
  }
}

__device__ __forceinline__ void stage(Sums& sums, const StagedRows<kTile>& staged, const RowFactors<kTile>& factors,
                                      const Arguments& args, const Tile& tile) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = warp / 2 * 64 + lane / 4, column = lane % 4 * 2;
  if (!args.linear.is_identity()) {
    const int64_t first = half_start<kTile>(args.epilogue, tile.column_tile, warp % 2) + column;
    unrolled<16>([&](int n) {
      const float bias = args.linear.bias(tile, first + n / 2 * 8 + n % 2);
      unrolled<8>([&](int m) {
        float& sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
        sum = fmaf(factors.scale[row + 8 * m], sum, factors.bias[row + 8 * m] * bias);
      });
    });
  }
  const auto for_each_pair = [&](auto put) {
    unrolled<64>([&](int n) {
      const int m = n / 8, j = n % 8;
      const float* pair = sums[m / 2][j] + m % 2 * 2;
      put(staged.memory + staged.offset(row + 8 * m, warp % 2 * 64 + 8 * j + column), pair[0], pair[1]);
    });
  };
  if (staged.dtype == DType::float32) {
    return for_each_pair([](std::byte* to, float x, float y) { *reinterpret_cast<float2*>(to) = {x, y}; });
  }
  with_half_type(staged.dtype, [&]<class T>(T) {
    for_each_pair([](std::byte* to, float x, float y) { *reinterpret_cast<uint32_t*>(to) = gpu::pack<T>(x, y); });
  });
}

// `Usual` promises 16-bit operands that need no conversion, a depth under 2^31, and dense results.
template <bool Usual>
__global__ void __launch_bounds__(kThreads) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const uint32_t row_tiles = args.schedule.row_tiles();
  if (blockIdx.x >= row_tiles * args.schedule.column_tiles()) return;
  const Tile tile = args.schedule.at(blockIdx.x, row_tiles);
  const StagedRows<kTile> staged{shared.ring[0][0], args.epilogue.dtype};
  if (tile.has_sums) {
    args.linear.find_factors(shared.factors, args.epilogue, tile, threadIdx.x);
    Sums sums = {};
    accumulate<Usual>(sums, shared, args, tile);
    __syncthreads();
    stage(sums, staged, shared.factors, args, tile);
    __syncthreads();
  }
  using Finisher = TileFinisher<kTile, kThreads, Usual, Usual>;
  const int rows = blocks_of(tile.rows, Finisher::kRows) * Finisher::kRows;
  using Known = std::conditional_t<Usual, Recipes<kPlain, kSwiglu, kSwigluForTraining, kSwigluBackward>, Recipes<>>;
  Known::dispatch(args.epilogue, [&](const Epilogue& e) VERGLAS_INLINED {
    Finisher(e, tile, threadIdx.x).finish({staged.memory, e.dtype}, 0, rows, shared.factors.prob);
  });
}

bool has_usual_shape(const Work& work) { return has_dense_runs(work.stages, 8) && work.product->depth() <= INT32_MAX; }

// An element times a narrow scale has at most six significant bits, so it is exact in bfloat16, and TF32 holds every
// 16-bit float. Only float32 scales are rounded, to eleven bits.
Method method_for(const Work& work) {
  const Product& p = *work.product;
  const auto needs = [](const Matrix& m) {
    return !m.is_scaled() ? m.dtype : m.format == Format::fp8_block ? DType::float32 : DType::bfloat16;
  };
  const DType dtype = needs(p.a) == needs(p.b) ? needs(p.a) : DType::float32;
  // Copies start at multiples of 16 bytes, which the first row of an expert need not be.
  const auto loading = [&](const Matrix& m, bool may_transpose) {
    const auto is_copied = [&](const Matrix& x) {
      return x.dtype == dtype && x.dense_rows && gpu::are_whole_copies(x.columns * x.column_stride, x.row_stride);
    };
    if (is_copied(m) && !p.is_wgrad) return Loading::rows;
    return is_copied(transposed(m)) && dtype != DType::float32 && may_transpose ? Loading::transposed
                                                                                : Loading::converted;
  };
  const Loading b = loading(p.b, !work.stages.halves_width() || work.stages.width % 8 == 0);
  const auto source = [&](const Matrix& m, Loading how, const TensorView& tokens) {
    return Source{m, how, {tokens, !tokens ? INT32_MAX : p.is_wgrad ? m.columns : m.rows}, p.is_wgrad && tokens};
  };
  return {dtype, p.a.dtype == DType::float32 || p.b.dtype == DType::float32,
          source(p.a, loading(p.a, p.is_wgrad && b == Loading::transposed && has_usual_shape(work)), p.a_tokens),
          source(p.b, b, p.b_tokens)};
}

bool is_usual(const Method& method, const Work& work) {
  return method.dtype != DType::float32 && method.a.loading != Loading::converted &&
         method.b.loading != Loading::converted && has_usual_shape(work);
}

Arguments arguments_for(const Work& work, Carver& carver) {
  const Product& p = *work.product;
  return {method_for(work), Schedule(carver, work, {kTile, kTile}, kTile), Linear(p),
          Epilogue(work, take_dprob_parts(carver, work))};
}

Decision configure(const Problem& problem) {
  const Chain chain(problem);
  if (std::string reason = why_too_narrow(chain.planned().stages, kTile); !reason.empty()) return Refusal{reason};
  if (problem.device.shared_memory_per_block < int64_t{sizeof(Shared)}) {
    return refuse("it needs ", sizeof(Shared), " bytes of shared memory, and the GPU has ",
                  problem.device.shared_memory_per_block);
  }
  const auto run = [chain](const Call& call) {
    const Work work = chain.bind(call);
    Carver carver(call.workspace());
    const Arguments args = arguments_for(work, carver);
    launch_before_stages(work, call);
    args.schedule.prepare(work, call);
    gpu::launch(is_usual(args.method, work) ? multiply_tiles<true> : multiply_tiles<false>,
                {dim3(args.schedule.most_tiles()), kThreads, sizeof(Shared)}, call, args);
    launch_after_stages(work, args.epilogue.dprob_parts, call);
  };
  Carver measure;
  const Method method = arguments_for(chain.planned(), measure).method;
  const std::string_view type = method.dtype != DType::float32 ? name_of(method.dtype)
                                : method.full_precision        ? "3 x TF32"
                                                               : "TF32";
  return Launch{run, measure.bytes(), concat("128 x 128 tiles in ", type)};
}

}  // namespace
}  // namespace verglas::cuda_engine::gemm

void verglas::cuda_engine::add_matmul(std::vector<Kernel>& kernels) {
  matmul::add_product_chains(kernels, gemm::configure);
  matmul::add_standalone_kernels(kernels);
}
