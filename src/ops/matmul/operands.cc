#include "ops/matmul/operands.h"

#include "verglas/ops/matmul.h"

namespace verglas::matmul {
namespace {

void require_codes(const Operand& x, Number number) {
  require_present(x);
  if (number == Number::float32 || number == Number::ue5m3) {
    require_dtype(x, {dtype_of(number)});
  } else {
    require_dtype(x, {dtype_of(number), DType::uint8});
  }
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

Dims check_tensor(const Operand& data, const Operand& scales, const Operand& norm, Format format, Axis axis,
                  std::optional<int64_t> experts) {
  check_norm(norm, format, experts.value_or(1));
  if (format == Format::none) {
    require_absent(scales, "without a format");
    require_float(data);
    return data.shape;
  }
  const Encoding encoding = encoding_of(format);
  require_codes(data, encoding.data);
  require_codes(scales, encoding.scale);
  Dims shape = data.shape;
  shape[axis == Axis::features ? -1 : -2] <<= encoding.packing();

  const bool may_be_tall = format == Format::fp8_block;
  const Dims flat = scales_shape(shape, format, ScaleLayout::row_major, axis, false);
  const Dims tall = scales_shape(shape, format, ScaleLayout::row_major, axis, may_be_tall);
  const Dims swizzled = scales_shape(shape, format, ScaleLayout::swizzled, axis, may_be_tall && experts);
  if (scales.shape != flat && scales.shape != tall && scales.shape != swizzled) {
    throw InvalidArgument(concat(scales.name, " has shape ", scales.shape, ", but for values of shape ", shape,
                                 " it must be ", flat, tall != flat ? concat(" or ", tall) : "", ", or swizzled ",
                                 swizzled));
  }
  return shape;
}

}  // namespace verglas::matmul
