#include "property/cases.h"

namespace verglas::test {
namespace {

// x's values, repeated or cut to fill a shape.
Array reshaped(const Array& x, const Dims& shape) {
  const std::vector<double> values = x.values();
  return Array::generate(x.dtype, shape, [&](int64_t i) { return values.empty() ? 0 : values[i % values.size()]; });
}

Array with_other_shape(const Array& x, Draw& draw) {
  const int64_t changed = draw.integer(0, x.rank());
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.shape[axis];
    // -1 drops the axis.
    const int64_t other = axis == changed ? draw.among<int64_t>({-1, 0, 1, size - 1, size + 1, 2 * size}) : size;
    if (other >= 0) shape.push_back(other);
  }
  if (changed == x.rank()) shape.push_back(1);
  return reshaped(x, shape);
}

Array with_other_dtype(const Array& x, Draw& draw) {
  const auto dtype = static_cast<DType>(draw.integer(1, static_cast<int>(DType::float4_e2m1fn_x2)));
  const bool is_float = dtype >= DType::float16 && dtype <= DType::float64;
  return (is_float ? x : x.map([](double value) { return std::abs(value) < 100 ? std::abs(value) : 1; })).to(dtype);
}

Array broadcast(const Array& x, Draw& draw) {
  Dims strides = x.strides;
  if (x.rank() > 0) strides[static_cast<int>(draw.integer(0, x.rank() - 1))] = 0;
  return x.viewed(x.shape, strides);
}

std::string change_an_option(Op& op, Draw& draw) {
  const auto number = draw.integer(0, std::ssize(op.option_names()) - 1);
  const std::string_view name = op.option_names()[number];
  // Without the norm, random keys make the state grow without bound.
  if (name == "use_qk_l2norm_in_kernel" || name.starts_with("use_gate") || name.starts_with("use_beta"))
    return "nothing";
  const auto value = draw.among<OptionValue>(
      {{}, false, true, int64_t{-1}, int64_t{0}, int64_t{3}, int64_t{64}, INT64_MAX, -1.0, std::nan(""), "none"});
  op.set_option(name, value);
  return concat("the option ", name);
}

}  // namespace

Array with_a_wild_index(const Array& x, Draw& draw) {
  std::vector<double> values = x.values();
  const auto any = [&]() -> double& { return values[draw.integer(0, std::ssize(values) - 1)]; };
  const double limit = x.dtype == DType::int32 ? INT32_MAX : 0x1p62, other = any();
  // Cut to 32 bits, this one would pass for the other.
  const double wrapping = x.dtype == DType::int32 ? -limit - 1 : 0x1p32 + other;
  any() = draw.among<double>({-1, 0, 1, 1000, limit, -limit, other, other + 1, wrapping});
  return Array::generate(x.dtype, x.shape, [&](int64_t i) { return values[i]; });
}

void rearrange(Case& call, Draw& draw) {
  const bool all_dense = draw.integer(0, 2) == 0;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Array& x = call.inputs[i];
    // A layer's saved projection is the one operand that must be dense.
    if (!x || all_dense || draw.chance() || call.op.input_names()[i] == "projection") continue;
    x = draw.chance() ? draw.scattered(x) : x.with_strides(x.strides, 1);
  }
}

std::string mutate(Case& call, Draw& draw) {
  if (!call.op.option_names().empty() && draw.integer(0, 7) == 0) return change_an_option(call.op, draw);
  const auto pick = [&] { return draw.integer(0, std::ssize(call.inputs) - 1); };
  int64_t number = pick();
  if (!call.inputs[number]) number = pick();
  Array& x = call.inputs[number];
  const std::string_view name = call.op.input_names()[number];
  if (!x) {
    // Nothing can check a table of addresses.
    if (!name.ends_with("_pointers")) x = call.inputs[pick()];
    return concat("the presence of ", name);
  }
  if (has_indices(x) && draw.chance()) return x = with_a_wild_index(x, draw), concat("an index in ", name);
  const int64_t kind = draw.integer(0, 7);
  x = kind == 0   ? Array{}
      : kind == 1 ? broadcast(x, draw)
      : kind <= 3 ? with_other_dtype(x, draw)
                  : with_other_shape(x, draw);
  return concat(name, ", to ", static_cast<const TensorSpec&>(x));
}

}  // namespace verglas::test
