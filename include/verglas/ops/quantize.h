// Block-scaled formats. With Q the largest value of the data type and `norm` the tensor's constant, in float32:
//
//   s = to_scale_type(block_amax norm / Q)      q = to_data_type(x norm / s)      x ~ q s / norm
//
// A block-scaled tensor is up to four operands:
//
//   data    x's shape, with the blocked axis halved for 4-bit data (the even element is the low nibble)
//   scales  row-major: x's shape, with the blocked axis counted in blocks. Swizzled: [ceil(R/128), ceil(C/4), 512] for
//           each R x C matrix of scales, where C counts blocks. The rank tells the two apart.
//   norm    float32, one element or one for each expert; only for the `nvfp4` formats, and 1 if absent. Stored expert
//           weights may have [E,2]: one for the first half of an expert's rows, and one for the second
//   zeros   uint8, with the shape of the scales; only for stored `int4` weights. Then x ~ (code - zero) s. Only the low
//           four bits are read, and a zero point that is absent is 8
//
// Data and one-byte scales may also be given as uint8.
//
// `Quantize` gives the blocks and scales that `Format` lists. A stored tensor in `int4` or `fp8_block` may have others,
// which the shape and dtype of its row-major scales tell. Blocks are 32, 64 or 128 long, or a whole row. In `fp8_block`
// they are also 1, 32, 64 or 128 rows high, or the whole matrix. Scales are float32, bfloat16 or float16, or in
// `fp8_block` E8M0.
#pragma once

#include "verglas/op.h"

namespace verglas {

enum class Format : uint8_t {
  /// Not block-scaled: bfloat16, float16 or float32.
  none,
  /// E2M1 data, an E4M3 scale for 16.
  nvfp4,
  /// E2M1 data, a UE5M3 scale (held as uint8) for 16.
  nvfp4_e5m3,
  /// E2M1 data, an E8M0 scale for 32.
  mxfp4,
  /// E4M3 data, an E8M0 scale for 32.
  mxfp8,
  /// E5M2 data, an E8M0 scale for 32.
  mxfp8_e5m2,
  /// E4M3 data, a float32 scale for 1 x 128, or for 128 x 128 of expert weights.
  fp8_block,
  /// Integers, held in uint8 as codes from 0 to 15, and a bfloat16 scale for 128. Q is 7, and q is the code less 8.
  int4,
};

constexpr std::string_view enumerator_names(Format /*tag*/) {
  return "none, nvfp4, nvfp4_e5m3, mxfp4, mxfp8, mxfp8_e5m2, fp8_block, int4";
}

enum class ScaleLayout : uint8_t { row_major, swizzled };

constexpr std::string_view enumerator_names(ScaleLayout /*tag*/) { return "row_major, swizzled"; }

/// The axis of a [tokens, features] matrix that blocks run along.
///
/// Blocks along tokens never cross experts: each expert's rows are padded with zeros to whole blocks. The result has
/// M + E (block - 1) rows, or M without offsets, rounded up to a block. Those that no expert needs are zero.
enum class Axis : uint8_t { features, tokens };

constexpr std::string_view enumerator_names(Axis /*tag*/) { return "features, tokens"; }

/// E8M0 scales round up. Other scales, and the data, round to nearest even and saturate. A block with a NaN or an
/// infinity gets a NaN scale. Where the scale is zero or NaN, q is zero. `int4` has no swizzled scales.
struct Quantize {
  static constexpr std::string_view kName = "quantize";

  Format format = Format::none;
  ScaleLayout scale_layout = ScaleLayout::row_major;
  Axis axis = Axis::features;
  VERGLAS_FIELDS(format, scale_layout, axis)

  template <class T>
  struct Inputs {
    T x{};        ///< [M,K], or expert weights [E,N,K]
    T norm{};     ///< optional. If absent, Q times the largest scale over `Amax` of x (of each expert), or 1 for zero
    T offsets{};  ///< optional, for [M,K]: [E] end rows. Rows past the last count as zeros
    VERGLAS_FIELDS(x, norm, offsets)
  };

  template <class T>
  struct Outputs {
    T data{};            ///< the blocked axis is the contiguous one
    T scales{};          ///< the padding of swizzled scales is zero
    T norm{};            ///< [1] or [E], if the format has one and none was given
    T padded_offsets{};  ///< along tokens, with `offsets`: [E] end rows in the result
    VERGLAS_FIELDS(data, scales, norm, padded_offsets)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// y = q s / norm.
struct Dequantize {
  static constexpr std::string_view kName = "dequantize";

  Format format = Format::none;
  DType out_dtype = DType::bfloat16;
  Axis axis = Axis::features;
  VERGLAS_FIELDS(format, out_dtype, axis)

  template <class T>
  struct Inputs {
    T data{}, scales{}, norm{}, zeros{};
    VERGLAS_FIELDS(data, scales, norm, zeros)
  };

  template <class T>
  struct Outputs {
    T y{};
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// The largest finite magnitude of each expert, or zero if it has none.
struct Amax {
  static constexpr std::string_view kName = "amax";
  VERGLAS_FIELDS()

  template <class T>
  struct Inputs {
    T x{};        ///< [M,K], or expert weights [E,N,K]
    T offsets{};  ///< optional, for [M,K]: [E] end rows. Without them there is one expert
    VERGLAS_FIELDS(x, offsets)
  };

  template <class T>
  struct Outputs {
    T amax{};  ///< [E], float32
    VERGLAS_FIELDS(amax)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
