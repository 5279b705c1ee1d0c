// The checks that ops share. Each message names the operand, the rule and the value; the core adds the op.
#pragma once

#include <initializer_list>

#include "verglas/op.h"

namespace verglas {

void require_present(const Operand& x);
/// `when` completes "... must not be given ".
void require_absent(const Operand& x, std::string_view when);

/// x is present, with one axis for each name in `axes`, such as "[B,T,C]".
void require_axes(const Operand& x, std::string_view axes);
/// x is present and has `shape`, whose axes are called `axes`.
void require_shape(const Operand& x, std::string_view axes, const Dims& shape);
void require_range(std::string_view what, int64_t value, int64_t least, int64_t most);

// These accept an absent operand.
void require_dtype(const Operand& x, std::initializer_list<DType> allowed);
/// bfloat16, float16 or float32.
void require_float(const Operand& x);
/// int32 or int64.
void require_index(const Operand& x);
void require_same_dtype(const Operand& x, const Operand& like);
void require_float32_or_same_dtype(const Operand& x, const Operand& like);

/// `cu_seqlens` is [N+1] indices, and `x`, whose tokens it divides, has batch size 1.
void require_packing(const Operand& cu_seqlens, const Operand& x);

/// A contiguous tensor with x's dtype and shape, such as its gradient. Absent if x is.
TensorSpec dense_like(const Operand& x);

/// For `check_indices`: the offsets, if they are at hand, never fall and lie in [0, `end`].
void require_offsets(std::string_view name, const TensorView& offsets, int64_t end, const HostReader& read);

}  // namespace verglas
