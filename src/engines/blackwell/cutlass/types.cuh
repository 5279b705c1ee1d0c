// The types of the arrays in `Groups`.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

namespace verglas::blackwell {

/// M, N and K.
using GroupShape = cute::Shape<int, int, int>;

/// In elements: of a row, a column and a batch.
using RowStride = cute::Stride<int64_t, cute::Int<1>, cute::Int<0>>;

/// The arithmetic of scales whose blocks are `Block` long.
template <int Block>
using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<Block>;

/// Maps a row and a column of the data to the place of its scale.
template <int Block>
using ScaleMap = typename ScaleConfig<Block>::LayoutSF;

}  // namespace verglas::blackwell
