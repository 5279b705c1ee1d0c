// The epilogue ops, on a part of one row that stays in the L1 cache between them.
#pragma once

#include "engines/cpu/matmul/spans.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {

/// A multiple of every block.
constexpr int kSegment = 512;

/// Values past a span's count are scratch.
using Segment = std::array<float, kSegment>;

/// x = prob activation(source).
void glu_forward(Segment& x, const EpilogueOps& s, const Span& at, float prob);

/// Stores dc and the activation, and gives this span's part of dprob. Rows that are not `live` get zeros.
float glu_backward(const Segment& dy, const EpilogueOps& s, const Span& at, float prob, bool live);

/// Hadamard and quantisation, where the work has them.
void rotate_and_quantize(Segment& x, const Work& work, const Span& at);

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
