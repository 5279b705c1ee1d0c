// GLU, Hadamard, quantise, dequantise and amax, alone and in chains.
#include "engines/cpu/matmul/segment.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "host/elements.h"
#include "host/workspace_allocator.h"
#include "verglas/ops/hadamard_backward.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

constexpr int64_t kRowsPerTask = 16, kSquare = 128;

// Calls `visit(batch, row)` for every row.
template <class Visit>
void for_each_row(int64_t batch, int64_t rows, int threads, const Visit& visit) {
  parallel_for(blocks_of(batch * rows, kRowsPerTask), threads, [&](int64_t task, int) {
    for (int64_t i = task * kRowsPerTask; i < std::min((task + 1) * kRowsPerTask, batch * rows); ++i)
      visit(i / rows, i % rows);
  });
}

template <class Visit>
void for_each_segment(int64_t batch, int64_t row, int64_t width, const Visit& visit) {
  for (int64_t column = 0; column < width; column += kSegment)
    visit(Span{batch, row, column, std::min<int64_t>(kSegment, width - column)});
}

int64_t live_rows(const TensorView& offsets, int64_t rows) {
  return expert_end(offsets, offsets ? offsets.shape[0] - 1 : 0, rows);
}

// `amax` is [1], [batch], or one for each offset. `row_amax` has room for every row.
void find_amax(const Matrix& x, const TensorView& offsets, const TensorView& amax, float* row_amax, int threads) {
  const int64_t rows = live_rows(offsets, x.rows);
  for_each_row(x.batch, rows, threads, [&](int64_t b, int64_t row) {
    float largest = 0;
    for_each_segment(b, row, x.columns, [&](const Span& at) {
      Segment values;
      load_span(values.data(), x, at);
      for (int64_t i = 0; i < at.count; ++i) values[i] = std::abs(values[i]) < kInfinity ? values[i] : 0;
      largest = std::max(largest, amax_of(values.data(), at.count));
    });
    row_amax[b * rows + row] = largest;
  });
  const bool by_expert = amax.shape[0] > x.batch;
  for (int64_t i = 0; i < amax.shape[0]; ++i) {
    const int64_t begin = by_expert ? expert_end(offsets, i - 1, rows) : i * rows;
    host::put(amax, amax_of(row_amax + begin, by_expert ? expert_end(offsets, i, rows) - begin : rows), i);
  }
}

void along_features(const Work& work, int threads) {
  const EpilogueOps& s = work.epilogue;
  const int64_t end = live_rows(work.offsets, s.rows);
  for_each_row(s.batch, s.rows, threads, [&](int64_t b, int64_t row) {
    const bool live = row < end;
    const float prob = live && work.prob ? static_cast<float>(host::at(work.prob, row)) : 1;
    float dprob = 0;
    Segment x{};
    for_each_segment(b, row, s.width, [&](const Span& at) {
      if (!live) {
        x.fill(0);
      } else if (s.glu == GluPass::forward) {
        glu_forward(x, s, at, prob);
      } else {
        load_span(x.data(), s.source, at, s.source.norm(b, row));
      }
      if (s.glu == GluPass::backward) {
        dprob += glu_backward(x, s, at, prob, live);
      } else {
        store_span(x.data(), s.glu == GluPass::forward ? s.activated : s.copy, at);
        rotate_and_quantize(x, work, at);
      }
    });
    if (work.dprob) host::put(work.dprob, dprob, row);
  });
}

// A task takes few tokens, so that their cache lines last from one feature to the next.
void along_tokens(const Work& work, RowTile* blocks, int threads) {
  const EpilogueOps& s = work.epilogue;
  const int64_t count = work.padding > 0 ? find_tiles(blocks, {work.padding, work.padding}, work, s.source.columns) : 0;
  parallel_for(blocks_of(s.width, kSquare), threads, [&](int64_t task, int) {
    Segment x;
    for (Span at{0, 0, task * kSquare, std::min(kSquare, s.width - task * kSquare)}; at.row < s.rows; ++at.row) {
      if (work.padding == 0) {
        load_span(x.data(), s.source, at, s.source.norm(0));
        store_span(x.data(), s.copy, at);
        continue;
      }
      std::fill_n(x.begin(), at.count, 0.0F);
      for (int64_t i = 0; i < at.count && (at.column + i) / work.padding < count; i += work.padding) {
        const RowTile& block = blocks[(at.column + i) / work.padding];
        load_span(&x[i], s.source, {0, at.row, block.begin, block.rows});
      }
      rotate_and_quantize(x, work, at);
    }
  });
}

// Expert weights in `fp8_block`.
void quantize_squares(const EpilogueOps& s, int threads) {
  const int64_t across = blocks_of(s.width, kSquare), down = blocks_of(s.rows, kSquare);
  parallel_for(s.batch * down * across, threads, [&](int64_t task, int) {
    const int64_t top = task / across % down * kSquare, left = task % across * kSquare;
    Segment x;
    const auto for_each_line = [&](auto visit) {
      for (Span at{task / across / down, top, left, std::min(kSquare, s.width - left)};
           at.row < std::min(top + kSquare, s.rows); ++at.row) {
        load_span(x.data(), s.source, at);
        visit(at);
      }
    };
    float amax = 0;
    for_each_line([&](const Span& at) { amax = std::max(amax, amax_of(x.data(), at.count)); });
    for_each_line([&](const Span& at) { store_block(x.data(), s.quantized, at, amax); });
  });
}

void sum_dbias(const Work& work, int threads) {
  const Matrix& dc = work.epilogue.dc;
  const int64_t segments = blocks_of(dc.columns, kSegment);
  parallel_for(work.experts() * segments, threads, [&](int64_t task, int) {
    const int64_t e = task / segments, column = task % segments * kSegment,
                  count = std::min<int64_t>(kSegment, dc.columns - column);
    Segment sums{}, x;
    for (int64_t row = expert_end(work.offsets, e - 1, dc.rows); row < expert_end(work.offsets, e, dc.rows); ++row) {
      load_span(x.data(), dc, {0, row, column, count});
      for (int64_t i = 0; i < count; ++i) sums[i] += x[i];
    }
    store_span(sums.data(), matrix_of({work.dbias}), {0, e, column, count});
  });
}

struct Scratch {
  Matrix untransposed;
  float* row_amax;
  RowTile* blocks;

  Scratch(WorkspaceAllocator& allocator, const Work& work)
      : untransposed(work.axis == Axis::tokens ? transposed(work.epilogue.source) : work.epilogue.source),
        row_amax(allocator.allocate<float>(work.found_norm ? untransposed.batch * untransposed.rows : 0)),
        blocks(allocator.allocate<RowTile>(work.padding > 0 ? work.epilogue.width / work.padding : 0)) {}
};

void run_epilogue(const Work& work, const Scratch& scratch, int threads) {
  const Matrix& q = work.epilogue.quantized;
  if (work.found_norm) {
    find_amax(scratch.untransposed, work.offsets, work.found_norm, scratch.row_amax, threads);
    for (int64_t b = 0; b < q.batch; ++b) host::put(work.found_norm, norm_for(q.encoding, q.norm(b)), b);
  }
  if (work.pads_scales()) host::fill(work.scales, 0);
  if (work.axis == Axis::tokens) {
    along_tokens(work, scratch.blocks, threads);
  } else if (q.scale_row_shift != 0) {
    quantize_squares(work.epilogue, threads);
  } else {
    along_features(work, threads);
  }
  if (work.dbias) sum_dbias(work, threads);
}

Decision configure_epilogue(const Problem& problem) {
  const Chain chain(problem);
  const auto run = [chain, threads = problem.device.processors](const Call& call) {
    const Work work = chain.bind(call);
    WorkspaceAllocator allocator(call.workspace());
    run_epilogue(work, Scratch(allocator, work), threads);
  };
  WorkspaceAllocator measure;
  const Scratch measured(measure, chain.planned());
  return Launch{run, measure.bytes(), std::string(kIsaName)};
}

Decision configure_amax(const Problem& problem) {
  const auto run = [threads = problem.device.processors](const Call& call) {
    const auto in = call.inputs<Amax>();
    find_amax(matrix_of({in.x}), in.offsets, call.outputs<Amax>().amax, reinterpret_cast<float*>(call.workspace()),
              threads);
  };
  const Operand x = problem.inputs<Amax>().x;
  return Launch{run, (x.rank() == 3 ? x.shape[0] : 1) * x.shape[-2] * size_of(DType::float32), std::string(kIsaName)};
}

void flip_signs(const Call& call, int threads) {
  const auto in = call.inputs<FlipSigns>();
  const Matrix x = matrix_of({in.x}), y = matrix_of({call.outputs<FlipSigns>().y});
  Segment signs;
  for (int i = 0; i < kSegment; ++i) signs[i] = host::at(in.signs, i % in.signs.shape[0]) < 0 ? -1 : 1;
  for_each_row(1, x.rows, threads, [&](int64_t, int64_t row) {
    for_each_segment(0, row, x.columns, [&](const Span& at) {
      Segment values;
      load_span(values.data(), x, at);
      for (int64_t i = 0; i < at.count; ++i) values[i] *= signs[i];
      store_span(values.data(), y, at);
    });
  });
}

Decision configure_flip_signs(const Problem& problem) {
  const auto run = [threads = problem.device.processors](const Call& call) { flip_signs(call, threads); };
  return Launch{run, 0, std::string(kIsaName)};
}

}  // namespace

void add_epilogue_kernels(std::vector<Kernel>& kernels) {
  add_epilogue_chains(kernels, configure_epilogue);
  kernels.push_back({.name = "amax", .chain = {Amax::kName}, .configure = configure_amax});
  kernels.push_back({.name = "flip_signs", .chain = {FlipSigns::kName}, .configure = configure_flip_signs});
}

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
