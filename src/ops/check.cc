#include "ops/check.h"

#include <algorithm>

#include "core/text.h"

namespace verglas {

void require_present(const Operand& x) { require(static_cast<bool>(x), x.name, " is missing"); }

void require_absent(const Operand& x, std::string_view when) { require(!x, x.name, " must not be given ", when); }

void require_axes(const Operand& x, std::string_view axes) {
  require_present(x);
  require(x.rank() == std::ranges::count(axes, ',') + 1, x.name, " has shape ", x.shape, ", but it must be ", axes);
}

void require_shape(const Operand& x, std::string_view axes, const Dims& shape) {
  require_present(x);
  require(x.shape == shape, x.name, " has shape ", x.shape, ", but it must be ", axes, " = ", shape);
}

void require_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
  require(least <= value && value <= most, what, " is ", value, ", but it must be from ", least, " to ", most);
}

void require_dtype(const Operand& x, std::initializer_list<DType> allowed) {
  if (!x || std::ranges::count(allowed, x.dtype) > 0) return;
  throw InvalidDType(concat(x.name, " has dtype ", x.dtype, ", but it must be ", join(allowed, " or ")));
}

void require_float(const Operand& x) { require_dtype(x, {DType::bfloat16, DType::float16, DType::float32}); }

void require_index(const Operand& x) { require_dtype(x, {DType::int32, DType::int64}); }

void require_same_dtype(const Operand& x, const Operand& like) {
  require<InvalidDType>(!x || x.dtype == like.dtype, x.name, " has dtype ", x.dtype, ", but it must have ", like.name,
                        "'s, ", like.dtype);
}

void require_float32_or_same_dtype(const Operand& x, const Operand& like) {
  require<InvalidDType>(!x || x.dtype == DType::float32 || x.dtype == like.dtype, x.name, " has dtype ", x.dtype,
                        ", but it must be float32 or ", like.name, "'s, ", like.dtype);
}

void require_packing(const Operand& cu_seqlens, const Operand& x) {
  require_axes(cu_seqlens, "[N+1]");
  require_index(cu_seqlens);
  require(cu_seqlens.shape[0] >= 1, "cu_seqlens has 0 offsets, but it needs one more than there are sequences");
  require(x.shape[0] == 1, x.name, " has batch size ", x.shape[0], ", but with cu_seqlens it must be 1");
}

TensorSpec dense_like(const Operand& x) {
  return x ? TensorSpec::contiguous(x.dtype, x.shape, x.device) : TensorSpec{};
}

}  // namespace verglas
