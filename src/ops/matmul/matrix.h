// A batch of matrices, float or block-scaled, as host code and GPU kernels address it.
#pragma once

#include "ops/matmul/codes.h"

namespace verglas::matmul {

/// [batch, rows, columns], with blocks along the columns. A lone matrix has batch stride 0, so it takes any batch
/// index.
struct Matrix {
  std::byte* data = nullptr;
  int64_t batch = 0, rows = 0, columns = 0;
  /// In bytes. For 4-bit data the last is that of a pair of columns.
  int64_t batch_stride = 0, row_stride = 0, column_stride = 0;
  /// If set, the address of each matrix, in place of `data` and `batch_stride`.
  std::byte* const* pointers = nullptr;

  std::byte* scales = nullptr;
  /// In bytes: batch, row and column; swizzled, batch, 128 rows, 4 columns, and one of the 512.
  int64_t scale_strides[4] = {};
  std::byte* const* scale_pointers = nullptr;
  float* norms = nullptr;
  int64_t norm_stride = 0;
  /// If not 0, the second half of the rows has a norm of its own, this far from that of the first.
  int64_t second_norm = 0;
  const uint8_t* zeros = nullptr;
  int64_t zero_strides[3] = {};

  DType dtype = DType::none;
  Format format = Format::none;
  Encoding encoding{};
  /// log2 of the rows that share a scale.
  uint8_t scale_row_shift = 0;
  bool swizzled = false;
  bool has_pointers = false;
  /// Each row, or each column, is contiguous and starts at a multiple of 16 bytes.
  bool dense_rows = false, dense_columns = false;
  /// Of the address of the first scale of every row, in bytes.
  uint8_t scale_alignment = 0;

  VERGLAS_PORTABLE explicit operator bool() const { return dtype != DType::none; }
  VERGLAS_PORTABLE bool is_scaled() const { return format != Format::none; }

  VERGLAS_PORTABLE std::byte* base(int64_t b) const { return has_pointers ? pointers[b] : data + b * batch_stride; }
  VERGLAS_PORTABLE std::byte* address(int64_t b, int64_t row, int64_t column) const {
    return base(b) + row * row_stride + (column >> encoding.packing()) * column_stride;
  }

  /// From the first scale of a row to its scale number `block`.
  VERGLAS_PORTABLE int64_t scale_offset(int64_t block) const {
    return swizzled ? (block >> 2) * scale_strides[2] + (block & 3) * scale_strides[3] : block * scale_strides[2];
  }
  VERGLAS_PORTABLE int64_t scale_row_offset(int64_t row) const {
    const int64_t r = row >> scale_row_shift;
    return swizzled ? (r >> 7) * scale_strides[1] + ((r & 31) * 16 + (r >> 5 & 3) * 4) * scale_strides[3]
                    : r * scale_strides[1];
  }
  VERGLAS_PORTABLE std::byte* first_scale(int64_t b) const {
    return has_pointers ? scale_pointers[b] : scales + b * scale_strides[0];
  }
  VERGLAS_PORTABLE std::byte* row_scales(int64_t b, int64_t row) const {
    return first_scale(b) + scale_row_offset(row);
  }
  VERGLAS_PORTABLE std::byte* scale_address(int64_t b, int64_t row, int64_t column) const {
    return row_scales(b, row) + scale_offset(column >> encoding.block_shift);
  }

  /// The value of the scale at an address.
  VERGLAS_PORTABLE float scale_at(const std::byte* at) const {
    const int bits = bits_in(encoding.scale);
    if (bits == 32) return *reinterpret_cast<const float*>(at);
    return decode(encoding.scale, bits == 16 ? *reinterpret_cast<const uint16_t*>(at) : static_cast<uint32_t>(*at));
  }
  VERGLAS_PORTABLE float scale(int64_t b, int64_t row, int64_t column) const {
    return scale_at(scale_address(b, row, column));
  }
  VERGLAS_PORTABLE void set_scale(int64_t b, int64_t row, int64_t column, uint32_t code) const {
    std::byte* at = scale_address(b, row, column);
    if (encoding.scale == Number::float32) {
      *reinterpret_cast<float*>(at) = float_of(code);
    } else if (encoding.scale == Number::bfloat16) {
      *reinterpret_cast<uint16_t*>(at) = static_cast<uint16_t>(code);
    } else {
      *at = static_cast<std::byte>(code);
    }
  }
  VERGLAS_PORTABLE float norm(int64_t b) const { return norms != nullptr ? norms[b * norm_stride] : 1.0F; }
  VERGLAS_PORTABLE float norm(int64_t b, int64_t row) const {
    return second_norm != 0 && 2 * row >= rows ? norms[b * norm_stride + second_norm] : norm(b);
  }

  /// What to subtract from the decoded data of a block, before it is scaled.
  VERGLAS_PORTABLE float zero_offset(int64_t b, int64_t row, int64_t column) const {
    if (encoding.data != Number::int4 || zeros == nullptr) return 0;
    const int64_t block = column >> encoding.block_shift;
    return decode(Number::int4, zeros[b * zero_strides[0] + row * zero_strides[1] + block * zero_strides[2]] & 15);
  }

  /// The code of one value of block-scaled data.
  VERGLAS_PORTABLE uint32_t code(int64_t b, int64_t row, int64_t column) const {
    const auto byte = static_cast<uint32_t>(*address(b, row, column));
    return encoding.packing() == 0 ? byte : byte >> (column & 1) * 4 & 15;
  }
  /// That value before it is scaled.
  VERGLAS_PORTABLE float element(int64_t b, int64_t row, int64_t column) const {
    return decode(encoding.data, code(b, row, column)) - zero_offset(b, row, column);
  }
};

/// The operands of one float or block-scaled tensor. At planning time their addresses are null.
struct Parts {
  TensorView data{}, scales{}, norm{}, zeros{}, pointers{}, scale_pointers{};
};

/// Along tokens, the matrix is the transpose of the tensor. It is absent if the data is.
Matrix matrix_of(const Parts& parts, Format format = Format::none, Axis axis = Axis::features);

/// Of a float matrix.
Matrix transposed(Matrix x);

/// Rows that are each padded to 16 bytes.
Matrix dense_matrix(std::byte* data, DType dtype, int64_t batch, int64_t rows, int64_t columns);

}  // namespace verglas::matmul
