#include "ops/matmul/operands.h"

namespace verglas {
namespace {

using namespace matmul;

void check_rank(const Operand& x, Axis axis) {
  require_present(x);
  if (axis == Axis::tokens) require_axes(x, "[M,K]");
  require(x.rank() == 2 || x.rank() == 3, x.name, " has shape ", x.shape, ", but it must be [M,K] or [E,N,K]");
}

// Gives the number of offsets.
int64_t check_values(const Operand& x, const Operand& offsets, Axis axis) {
  check_rank(x, axis);
  require_float(x);
  if (x.rank() == 3) require_absent(offsets, "with expert weights");
  return check_offsets(offsets);
}

void require_format(Format format) {
  require(format != Format::none, "format is none, but it must be a block-scaled format");
}

// Dense, with `axis` contiguous.
TensorSpec stored_along(Axis axis, DType dtype, const Dims& shape, Device device) {
  TensorSpec spec = TensorSpec::contiguous(dtype, shape, device);
  if (axis == Axis::tokens) spec.strides = {1, shape[0]};
  return spec;
}

}  // namespace

Quantize::Outputs<TensorSpec> Quantize::infer(const Inputs<Operand>& in) const {
  require_format(format);
  const int64_t experts = check_values(in.x, in.offsets, axis);
  const FormatTraits encoding = encoding_of(format);
  require(format != Format::int4 || scale_layout == ScaleLayout::row_major,
          "scale_layout is swizzled, but int4 has only row_major scales");
  const bool weights = in.x.rank() == 3;
  const int64_t matrices = weights ? in.x.shape[0] : 1;
  check_norm(in.norm, format, matrices);

  Dims shape = in.x.shape;
  if (axis == Axis::tokens) shape[0] = padded_rows(shape[0], experts, encoding.block());
  const Dims scales = scales_shape(shape, format, scale_layout, axis, weights && encoding.has_tall_blocks);
  int64_t& length = shape[axis == Axis::features ? -1 : -2];
  require(encoding.packing() == 0 || length % 2 == 0, "x has ", length,
          " features, but 4-bit data needs an even number");
  length >>= encoding.packing();

  const Device device = in.x.device;
  Outputs<TensorSpec> out;
  out.data = stored_along(axis, dtype_of(encoding.data), shape, device);
  out.scales = stored_along(scale_layout == ScaleLayout::swizzled ? Axis::features : axis, dtype_of(encoding.scale),
                            scales, device);
  if (encoding.has_norm && !in.norm) out.norm = TensorSpec::contiguous(DType::float32, {matrices}, device);
  if (axis == Axis::tokens && in.offsets)
    out.padded_offsets = TensorSpec::contiguous(in.offsets.dtype, {experts}, device);
  return out;
}

void Quantize::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.x.shape[0], read);
}

Dequantize::Outputs<TensorSpec> Dequantize::infer(const Inputs<Operand>& in) const {
  require_format(format);
  check_out_dtype(out_dtype);
  check_rank(in.data, axis);
  const auto experts = in.data.rank() == 3 ? std::optional(in.data.shape[0]) : std::nullopt;
  const Dims shape = check_tensor({format, in.data, in.scales, in.norm, in.zeros}, axis, experts);
  return {.y = TensorSpec::contiguous(out_dtype, shape, in.data.device)};
}

Amax::Outputs<TensorSpec> Amax::infer(const Inputs<Operand>& in) const {
  const int64_t offsets = check_values(in.x, in.offsets, Axis::features);
  const int64_t experts = in.x.rank() == 3 ? in.x.shape[0] : std::max<int64_t>(offsets, 1);
  return {.amax = TensorSpec::contiguous(DType::float32, {experts}, in.x.device)};
}

void Amax::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.x.shape[0], read);
}

}  // namespace verglas
