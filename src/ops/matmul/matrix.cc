#include "ops/matmul/matrix.h"

#include "core/extent.h"

namespace verglas::matmul {
namespace {

// In bytes, and zero for an axis that has one element or is not there.
int64_t stride_of(const TensorSpec& x, int from_end) {
  return -from_end <= x.rank() && x.shape[from_end] > 1 ? x.strides[from_end] * size_of(x.dtype) : 0;
}

void describe_scales(Matrix& m, const Parts& parts, bool flipped) {
  const TensorView& scales = parts.scales;
  m.scales = scales.as<std::byte>();
  m.scale_pointers = parts.scale_pointers.as<std::byte* const>();
  m.swizzled = scales.rank() > parts.data.rank();
  int64_t* strides = m.scale_strides;
  const int axes = m.swizzled ? 4 : 3;
  for (int axis = 0; axis < axes; ++axis) strides[axis] = stride_of(scales, axis - axes);
  if (flipped && !m.swizzled) std::swap(strides[1], strides[2]);
  m.scale_alignment = alignment_of(scales.alignment | strides[0] | strides[1] | (m.swizzled ? strides[2] | 4 : 0));

  const FormatTraits traits = encoding_of(m.format);
  if (traits.has_free_scales) m.encoding.scale = free_scale_type(scales.dtype);
  if (m.swizzled) {
    m.scale_row_shift = traits.has_tall_blocks && (parts.data.rank() == 3 || m.has_pointers) ? 7 : 0;
  } else if (traits.has_free_scales) {
    const int64_t down = scales.shape[flipped ? -1 : -2];
    m.encoding.block_shift = free_block_shift(m.columns, scales.shape[flipped ? -2 : -1]);
    m.scale_row_shift = down == m.rows ? 0 : free_block_shift(m.rows, down);
  }
}

void describe_norms_and_zeros(Matrix& m, const Parts& parts) {
  m.norms = parts.norm.as<float>();
  if (parts.norm && parts.norm.elements() > 1) {
    m.norm_stride = parts.norm.strides[0];
    m.second_norm = parts.norm.rank() == 2 ? parts.norm.strides[1] : 0;
  }
  m.zeros = parts.zeros.as<uint8_t>();
  for (int axis = 0; axis < 3; ++axis) m.zero_strides[axis] = stride_of(parts.zeros, axis - 3);
}

}  // namespace

Matrix matrix_of(const Parts& parts, Format format, Axis axis) {
  const TensorView& data = parts.data;
  if (!data) return {};
  const bool flipped = axis == Axis::tokens;
  const int row_axis = flipped ? -1 : -2;
  const int column_axis = flipped ? -2 : -1;
  Matrix m;
  m.data = data.as<std::byte>();
  m.dtype = data.dtype;
  m.format = format;
  m.encoding = encoding_of(format);
  m.has_pointers = static_cast<bool>(parts.pointers);
  m.pointers = parts.pointers.as<std::byte* const>();
  m.batch = m.has_pointers ? parts.pointers.shape[0] : data.rank() == 3 ? data.shape[0] : 1;
  m.rows = data.shape[row_axis];
  m.columns = data.shape[column_axis] << m.encoding.packing();
  m.batch_stride = stride_of(data, -3);
  m.row_stride = stride_of(data, row_axis);
  m.column_stride = stride_of(data, column_axis);
  const auto dense = [&](int64_t along, int64_t across) {
    return along == size_of(data.dtype) && alignment_of(data.alignment | m.batch_stride | across) == 16;
  };
  m.dense_rows = dense(m.column_stride, m.row_stride);
  m.dense_columns = dense(m.row_stride, m.column_stride);
  if (m.is_scaled()) describe_scales(m, parts, flipped);
  describe_norms_and_zeros(m, parts);
  return m;
}

Matrix transposed(Matrix x) {
  std::swap(x.rows, x.columns);
  std::swap(x.row_stride, x.column_stride);
  std::swap(x.dense_rows, x.dense_columns);
  return x;
}

Matrix dense_matrix(std::byte* data, DType dtype, int64_t batch, int64_t rows, int64_t columns) {
  const int64_t row_bytes = blocks_of(columns * size_of(dtype), 16) * 16;
  return {.data = data,
          .batch = batch,
          .rows = rows,
          .columns = columns,
          .batch_stride = batch > 1 ? rows * row_bytes : 0,
          .row_stride = row_bytes,
          .column_stride = size_of(dtype),
          .dtype = dtype,
          .dense_rows = true};
}

}  // namespace verglas::matmul
