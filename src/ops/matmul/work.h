// A chain of this family's ops as engines read it: an optional GEMM, then the epilogue ops.
#pragma once

#include "ops/matmul/activation.h"
#include "ops/matmul/matrix.h"
#include "verglas/engine.h"
#include "verglas/ops/hadamard.h"
#include "verglas/ops/matmul.h"

namespace verglas::matmul {

/// result[e][i, j] = sum over k of a[i, k] b[e][j, k]. The offsets divide i among the experts, or k in a weight
/// gradient.
struct Gemm {
  Matrix a{}, b{};
  /// If present, the index in a, or in b, of each position on the axis that the offsets divide.
  TensorView a_tokens{}, b_tokens{};
  int64_t experts = 1;
  bool is_wgrad = false;
  /// Add to the stored result.
  bool accumulates = false;
  /// `bias` is [E,N], for the dense op too.
  TensorView prob{}, alpha{}, row_scale{}, bias{}, bias_scale{};

  /// The ranges of i and of k.
  int64_t rows() const { return a_tokens && !is_wgrad ? a_tokens.shape[0] : a.rows; }
  int64_t depth() const { return a_tokens && is_wgrad ? a_tokens.shape[0] : a.columns; }
};

enum class GluPass : uint8_t { none, forward, backward };

/// GLU, Hadamard and quantisation, each optional, in that order. A result that need not be stored is absent.
/// Along tokens every matrix is transposed.
struct EpilogueOps {
  /// Of every float value in the chain. Each op rounds to it.
  DType dtype = DType::none;
  /// Of the last result, in values.
  int64_t batch = 1, rows = 0, width = 0;
  /// What the first op reads, unless a GEMM gives it.
  Matrix source{};
  /// The GEMM, or the dequantised source.
  Matrix copy{};

  GluPass glu = GluPass::none;
  GluOptions options{};
  Matrix activated{};
  /// For the backward pass.
  Matrix c{}, dc{};

  /// The size, or 0.
  int hadamard = 0;
  /// 1 / sqrt(size).
  float hadamard_factor = 1;
  Matrix rotated{};

  Matrix quantized{};

  /// Whether two columns of the source give one of the result.
  VERGLAS_PORTABLE bool halves_width() const { return glu == GluPass::forward && options.is_gated(); }
  /// The most adjacent results that depend on each other.
  int group() const { return std::max(hadamard, quantized.encoding.block()); }
};

struct Work {
  std::optional<Gemm> gemm{};
  EpilogueOps epilogue{};
  TensorView offsets{};
  TensorView prob{}, dprob{}, dbias{}, signs{};
  /// All the scales that are written, and the norm if the quantiser must find it.
  TensorView scales{}, found_norm{};

  Axis axis = Axis::features;
  /// Along tokens: each expert is padded to a multiple of this. It is 0 for `Dequantize`.
  int padding = 0;
  TensorView padded_offsets{};
  /// Along tokens, optional: [M,1], the token of the source that each position takes.
  TensorView source_rows{};

  /// Along tokens: how many there are before the padding.
  int64_t source_tokens() const { return source_rows ? source_rows.shape[0] : epilogue.source.columns; }
  int64_t experts() const { return offsets ? offsets.shape[0] : 1; }
  /// Whether `scales` has entries that belong to no block.
  bool pads_scales() const {
    const Matrix& q = epilogue.quantized;
    return q.swizzled &&
           q.batch * blocks_of(q.rows, 1 << q.scale_row_shift) * blocks_of(q.columns, q.encoding.block()) <
               scales.elements();
  }
};

/// Reads a problem's chain, and then each of its calls.
class Chain {
 public:
  explicit Chain(const Problem& problem);

  /// With null addresses.
  const Work& planned() const { return planned_; }
  Work bind(const Call& call) const;

 private:
  std::vector<Op> ops_;
  Work planned_;
};

using Configure = Decision (*)(const Problem&);

/// Appends a kernel for each chain that starts with a GEMM. `configure` sees only chains that are wired to fuse.
void add_gemm_chains(std::vector<Kernel>& kernels, Configure configure);
/// Likewise for the chains without a GEMM.
void add_epilogue_chains(std::vector<Kernel>& kernels, Configure configure);

}  // namespace verglas::matmul
