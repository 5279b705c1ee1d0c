// The chains that start with a matmul, as graphs.
#pragma once

#include "matmul/support.h"

namespace verglas::test {

struct ChainOptions {
  Format operands = Format::none;
  std::optional<Glu> glu{};
  int64_t hadamard = 0;
  Format format = Format::none;
  ScaleLayout scale_layout = ScaleLayout::row_major;
  bool keeps_intermediates = false;
};

/// Reads x, w and offsets, and whichever of the scales, bias, prob, signs and norm are there.
inline Builder chain_of(const ChainOptions& options) {
  return [options](Graph& graph, Values& in) {
    Values out;
    Value y = graph.add(GroupedMatmul{options.operands, options.operands}, {.x = in["x"],
                                                                            .w = in["w"],
                                                                            .offsets = in["offsets"],
                                                                            .x_scales = in["x_scales"],
                                                                            .x_norm = in["x_norm"],
                                                                            .w_scales = in["w_scales"],
                                                                            .w_norm = in["w_norm"],
                                                                            .bias = in["bias"]});
    const auto then = [&](const char* name, Value next) {
      if (options.keeps_intermediates) out[name] = y;
      y = next;
    };
    if (options.glu) then("c", graph.add(*options.glu, {y, in["prob"], in["offsets"]}));
    if (options.hadamard != 0) then("before_hadamard", graph.add(Hadamard{options.hadamard}, {y, in["signs"]}));
    if (options.format != Format::none) {
      const auto q = graph.add(Quantize{options.format, options.scale_layout}, {y, in["norm"]});
      then("before_quantize", q.data);
      out["scales"] = q.scales;
    }
    out["y"] = y;
    return out;
  };
}

/// matmul -> GLU backward. Reads c and prob too.
inline Builder backward_chain(const GluBackward& op) {
  return [op](Graph& graph, Values& in) {
    const Value d_y = graph.add(GroupedMatmul{}, {.x = in["x"], .w = in["w"], .offsets = in["offsets"]});
    const auto out = graph.add(op, {d_y, in["c"], in["prob"], in["offsets"]});
    return Values{{"d_c", out.d_c}, {"d_prob", out.d_prob}, {"d_bias", out.d_bias}, {"y", out.y}};
  };
}

}  // namespace verglas::test
