// The forward GEMM of two `fp8_block` operands, for weights whose blocks are under 64 rows high, such as 1 x 128.
#include "engines/hopper/matmul/fp8_row_scales.cuh"
#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/unpack.cuh"

namespace verglas::hopper::gemm {
namespace {

struct Fp8LowBlocks : Fp8RowScales {
  using Usual = EpilogueConfigs<kPlain, kSwigluToFp8>;
  static constexpr bool kFollowsScaleKernel = true;

  /// Lane i has the scales of the i-th quad's tokens, and the codes of every 32nd position of the columns.
  class Scales {
   public:
    __device__ __forceinline__ Scales(const Arguments& args, const WorkTile& tile)
        : x_scales_(token_scales_of(args, tile)) {}

    __device__ __forceinline__ void read(const Arguments& args, const WorkTile& tile, int k_tile) {
      const Matrix& w = args.w;
      const int own = RowScaling::column_at(gpu::opaque_thread_index() % 32), last = w.rows - 1;
      x_ = __ldcg(x_scales_[k_tile].of_quad + threadIdx.x % 32);
      const std::byte* first = w.first_scale(tile.expert) + w.scale_offset(k_tile);
      with_word_of(scale_bytes(w.encoding), [&]<class Word>(Word) {
        unrolled<kEach>([&](int i) {
          const int row = half_start<kColumns>(args.epilogue, tile.column_tile, i / 4) + i % 4 * 32 + own;
          const int scale_row = min(row, last) >> w.scale_row_shift;
          codes_[i] = __ldg(reinterpret_cast<const Word*>(first + scale_row * w.scale_strides[1]));
        });
      });
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& args, const WorkTile& /*tile*/,
                                            int /*k_tile*/) const {
      const int lane = threadIdx.x % 32;
      const float of_rows[4] = {x_.x, x_.y, x_.z, x_.w};
      unrolled<4>([&](int i) { extra.x[KTileScales::row_of(lane, i)] = of_rows[i]; });
      unrolled<kEach>([&](int i) {
        extra.w[32 * i + lane] =
            float_of(Unpack<Unpacking::e4m3, gpu::bf16>::factor(args.w.encoding.scale, codes_[i], 0));
      });
    }

   private:
    static constexpr int kEach = kColumns / 32;

    const KTileScales* x_scales_;
    float4 x_{};
    uint32_t codes_[kEach] = {};
  };
};

}  // namespace

Variant fp8_low_blocks() { return variant_of<Fp8LowBlocks>("FP8 operands, with a scale for each row of both"); }

}  // namespace verglas::hopper::gemm
