#include "ops/matmul/operands.h"

#include "verglas/ops/matmul.h"

namespace verglas::matmul {
namespace {

void require_codes(const Operand& x, Number number) {
  require_present(x);
  if (dtype_of(number) == DType::uint8) {
    require_dtype(x, {dtype_of(number)});
  } else {
    require_dtype(x, {dtype_of(number), DType::uint8});
  }
}

void check_free_scale_dtype(const Operand& scales, bool allows_e8m0) {
  using enum DType;
  require_present(scales);
  allows_e8m0 ? require_dtype(scales, {float32, bfloat16, float16, float8_e8m0fnu, uint8}) : require_float(scales);
}

// Whether row-major scales have one of the shapes that free scales may have.
bool has_free_blocks(const Dims& scales, const Dims& shape, Axis axis, bool may_be_tall) {
  const int along = axis == Axis::features ? -1 : -2, across = -3 - along;
  if (scales.size() != shape.size() || (shape.size() == 3 && scales[0] != shape[0])) return false;
  return free_block_shift(shape[along], scales[along]) >= 0 &&
         (scales[across] == shape[across] || (may_be_tall && free_block_shift(shape[across], scales[across]) >= 0));
}

void check_scales(const Encoded<Operand>& x, const Dims& shape, Axis axis, bool is_weights) {
  const FormatTraits traits = encoding_of(x.format);
  const Operand& scales = x.scales;
  if (traits.has_free_scales) {
    check_free_scale_dtype(scales, traits.has_tall_blocks);
    if (has_free_blocks(scales.shape, shape, axis, traits.has_tall_blocks)) return;
  } else {
    require_codes(scales, traits.scale);
  }
  const Dims flat = scales_shape(shape, x.format, ScaleLayout::row_major, axis, false);
  const Dims tall = scales_shape(shape, x.format, ScaleLayout::row_major, axis, traits.has_tall_blocks);
  const Dims swizzled =
      scales_shape(shape, x.format, ScaleLayout::swizzled, axis, traits.has_tall_blocks && is_weights);
  const bool may_be_swizzled = x.format != Format::int4;
  if (scales.shape == flat || (may_be_swizzled && scales.shape == swizzled)) return;
  throw InvalidArgument(concat(scales.name, " has shape ", scales.shape, ", but for values of shape ", shape,
                               " it must be ", flat, tall != flat ? concat(" or ", tall) : "",
                               may_be_swizzled ? concat(", or swizzled ", swizzled) : "",
                               traits.has_free_scales ? ", or that of blocks of 32, of 64 or of a whole axis" : ""));
}

void check_stored_norm(const Encoded<Operand>& x, std::optional<int64_t> experts) {
  if (!experts || !encoding_of(x.format).has_norm || x.norm.shape != Dims{*experts, 2}) {
    return check_norm(x.norm, x.format, experts.value_or(1));
  }
  require_dtype(x.norm, {DType::float32});
  require(x.data.shape[-2] % 2 == 0, x.norm.name, " is [E,2], one for each half of an expert's rows, but ", x.data.name,
          " has ", x.data.shape[-2], " rows");
}

void check_zeros(const Encoded<Operand>& x, Axis axis, std::optional<int64_t> experts) {
  if (!x.zeros) return;
  if (!encoding_of(x.format).has_zeros || axis != Axis::features) {
    require_absent(x.zeros, "unless the format is int4, along features");
  }
  require_dtype(x.zeros, {DType::uint8});
  const int64_t rows = x.scales.shape[-2], blocks = x.scales.shape[-1];
  require_shape(x.zeros, experts ? "[E,N,blocks]" : "[N,blocks]",
                experts ? Dims{*experts, rows, blocks} : Dims{rows, blocks});
}

}  // namespace

int64_t check_offsets(const Operand& offsets) {
  if (!offsets) return 0;
  require_axes(offsets, "[E]");
  require_index(offsets);
  require_range("the number of experts", offsets.shape[0], 1, kMaxExperts);
  return offsets.shape[0];
}

void check_factor(const Operand& factor, std::string_view axes, const Dims& shape) {
  if (factor) require_shape(factor, axes, shape);
  require_float(factor);
}

void check_out_dtype(DType dtype) {
  require<InvalidDType>(dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float32, "out_dtype is ",
                        dtype, ", but it must be bfloat16 or float16 or float32");
}

void check_norm(const Operand& norm, Format format, int64_t experts) {
  if (!norm) return;
  if (!encoding_of(format).has_norm) require_absent(norm, "unless the format is nvfp4 or nvfp4_e5m3");
  require_dtype(norm, {DType::float32});
  require(norm.elements() == 1 || norm.shape == Dims{experts}, norm.name, " has shape ", norm.shape,
          ", but it must have one element", experts > 1 ? concat(" or be [E] = ", Dims{experts}) : "");
}

Dims scales_shape(const Dims& shape, Format format, ScaleLayout layout, Axis axis, bool tall) {
  const int along = axis == Axis::features ? -1 : -2;
  const int across = -3 - along;
  Dims result = shape;
  result[along] = blocks_of(shape[along], encoding_of(format).block());
  if (tall) result[across] = blocks_of(shape[across], 128);
  if (layout == ScaleLayout::swizzled) {
    const int64_t rows = result[across], columns = result[along];
    result[-2] = blocks_of(rows, 128);
    result[-1] = blocks_of(columns, 4);
    result.push_back(512);
  }
  return result;
}

Dims check_tensor(const Encoded<Operand>& x, Axis axis, std::optional<int64_t> experts) {
  check_stored_norm(x, experts);
  Dims shape = x.data.shape;
  if (x.format == Format::none) {
    require_absent(x.scales, "without a format");
    require_float(x.data);
  } else {
    const Encoding encoding = encoding_of(x.format);
    require_codes(x.data, encoding.data);
    shape[axis == Axis::features ? -1 : -2] <<= encoding.packing();
    check_scales(x, shape, axis, experts.has_value());
  }
  check_zeros(x, axis, experts);
  return shape;
}

}  // namespace verglas::matmul
