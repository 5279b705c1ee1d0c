#include "verglas/ops/hadamard.h"

#include "ops/matmul/operands.h"
#include "verglas/ops/hadamard_backward.h"

namespace verglas {
namespace {

void check_block(std::string_view name, int64_t size) {
  require(size == 16 || size == 32 || size == 64 || size == 128, name, " is ", size,
          ", but it must be 16, 32, 64 or 128");
}

}  // namespace

Hadamard::Outputs<TensorSpec> Hadamard::infer(const Inputs<Operand>& in) const {
  check_block("size", size);
  if (pad_to) check_block("pad_to", *pad_to);
  require_axes(in.x, "[M,K]");
  require_float(in.x);
  matmul::check_factor(in.signs, "[size]", {size});
  const int64_t experts = matmul::check_offsets(in.offsets);

  Outputs<TensorSpec> out;
  Dims shape = in.x.shape;
  if (axis == Axis::features) {
    require(!pad_to, "pad_to must not be given along features");
    require(shape[1] % size == 0, in.x.name, " has ", shape[1], " features, which is not a multiple of size, ", size);
  } else {
    shape[0] = matmul::padded_rows(shape[0], experts, std::max(size, pad_to.value_or(0)));
    if (in.offsets) out.padded_offsets = TensorSpec::contiguous(in.offsets.dtype, {experts}, in.x.device);
  }
  out.y = TensorSpec::contiguous(in.x.dtype, shape, in.x.device);
  return out;
}

void Hadamard::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.x.shape[0], read);
}

HadamardBackward::Outputs<TensorSpec> HadamardBackward::infer(const Inputs<Operand>& in) const {
  return {.d_x = Hadamard{size}.infer({in.d_y, in.signs}).y};
}

HadamardBackward::Outputs<Value> HadamardBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  const Value rotated = graph.add(Hadamard{size}, in.d_y);
  return {.d_x = in.signs ? graph.add(FlipSigns{}, {rotated, in.signs}).y : rotated};
}

FlipSigns::Outputs<TensorSpec> FlipSigns::infer(const Inputs<Operand>& in) const {
  require_axes(in.signs, "[size]");
  return {.y = Hadamard{in.signs.shape[0]}.infer({in.x, in.signs}).y};
}

}  // namespace verglas
