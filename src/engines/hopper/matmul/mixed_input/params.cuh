// The arguments of the mixed-input GEMM kernel, which kernel.cuh describes.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/linear.cuh"
#include "engines/hopper/matmul/unpack.cuh"
#include "engines/hopper/ptx/tensor_map.cuh"

namespace verglas::hopper::mixed_input {

using namespace matmul;
using gemm::Unpack, gemm::Unpacking;

/// A row tile has up to this many tokens of one expert: the first in a GEMM alone, and the second in a layer.
constexpr int kMostTokens = 64, kMostLayerTokens = 8;
/// A k-tile is this many bytes of each row of the weights. A consumer warp has `kWarpRows` rows.
constexpr int kTileBytes = 128, kWarpRows = 16;
constexpr int kMostStages = 7, kMostTokenWarps = 3, kMostThreads = 640;
/// The most choices, T k, that a block can sort by itself.
constexpr int kMostChoices = 1024;

/// A GEMM alone takes its row tiles from a table. The two passes of a layer take theirs from the router's choices, and
/// number their rows as the choices are numbered: token t's j-th choice is row t k + j.
enum class Pass : uint8_t { alone, up, down };

/// The operands that only a whole MoE layer has. `experts` and `weights` are the top-k indices and weights.
struct Layer {
  gpu::Indices<2> experts;
  gpu::Tensor<2> weights;
  int tokens = 0, top_k = 0;
  /// The weighted sum.
  Matrix y{};
  /// [token, column tile of the down pass]: how many of the token's rows are complete.
  int* arrivals = nullptr;
  int arrival_count = 0;
  /// 2^20 / k, rounded up, which divides exactly up to `kMostChoices`.
  uint32_t top_k_reciprocal = 0;

  __device__ uint32_t token_of(uint32_t choice) const { return choice * top_k_reciprocal >> 20; }
  __device__ int expert_of(uint32_t choice) const {
    return experts.at(token_of(choice), choice - token_of(choice) * top_k);
  }
  __device__ float weight_of(uint32_t choice) const {
    return weights.at(token_of(choice), choice - token_of(choice) * top_k);
  }
};

/// How the work is divided.
struct Partition {
  int consumer_warps = 0, token_warps = 0;
  /// 1 for split-K within the block: two warpgroups have the same rows of the weights, and take alternate k-tiles. A
  /// step of the mainloop then has two k-tiles.
  int split_shift = 0;
  /// A work tile has this many rows of the weights, which give this many columns of y, and up to this many tokens.
  int tile_rows = 0, tile_width = 0, tile_tokens = 0;
  int column_tiles = 0, steps = 0, blocks = 0;
  /// The quotient and remainder of `blocks` by `column_tiles`, so that a block finds its next work tile without
  /// dividing.
  int row_stride = 0, column_stride = 0;
  int stages = 0, stage_bytes = 0, shared_bytes = 0;

  /// A stage is [split][row][128 bytes] of the weights, and then the tokens of each split.
  __host__ __device__ int weight_bytes() const { return consumer_warps * kWarpRows * kTileBytes; }
};

/// A lane has two rows of the weights: a gate and its value, or else two rows that are two apart.
struct RowPairs {
  /// From the first to the second, in the weights and in a stage.
  int distance = 0, staged_distance = 0;
  /// Column c of y has its first row at `c + (c & spread)`.
  int spread = 0;
  /// From a work tile's first row of the weights to that of its second half.
  int second_half = 0;
};

__host__ __device__ constexpr Number usual_scale(Unpacking unpacking, bool for_bf16) {
  if (unpacking == Unpacking::int4) return for_bf16 ? Number::bfloat16 : Number::float16;
  return unpacking == Unpacking::nvfp4 ? Number::e4m3 : unpacking == Unpacking::e2m1 ? Number::e8m0 : Number::float32;
}

/// Where a row's scales are. Part p of a row is its p-th 32 weights, and has the scale or the two scales from number
/// `b = 2 p >> shift` on. They are `b stride + b / 4 jump` bytes from the row's first, in either layout.
struct ScaleSteps {
  uint32_t stride = 0, jump = 0, shift = 0, last_part = 0;
  /// Of a part's scales.
  int bytes = 0;
  /// Whether they have the type that is usual for the format and the tokens.
  int is_usual = 0;
};

struct Params {
  /// y is the activation if there is a GLU.
  Matrix x, w, y;
  Linear linear;
  bool has_glu = false;
  GluOptions options{};
  /// Whether x is quantised to `fp8_block` and back as it is loaded, which gives the values of an FP8 GEMM.
  bool quantizes_x = false;

  Pass pass = Pass::alone;
  /// These three are for a GEMM alone. `prob` multiplies the GLU's result.
  TileTable table{};
  gpu::Indices<1> x_rows{};
  gpu::Tensor<1> prob{};
  Layer layer{};

  Partition partition{};
  RowPairs pairs{};
  ScaleSteps scale_steps{};
  CUtensorMap w_map{};

  __host__ __device__ bool is_gated() const { return has_glu && options.is_gated(); }
};

/// Why the kernel cannot multiply these operands, or an empty string.
std::string why_unfit(const Matrix& x, const Matrix& w);

/// `rows` is the GEMM's M.
Partition partition_of(const Params& params, int64_t rows, int processors);

/// `params.partition` must be set. This fills in the members after it.
void launch(Params params, const Call& call);

/// The kernel for one type of x. Each has a translation unit of its own.
using KernelFunction = void (*)(Params);
template <class T>
KernelFunction kernel_for(Unpacking unpacking);

}  // namespace verglas::hopper::mixed_input
