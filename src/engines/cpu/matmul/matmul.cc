// GEMMs on the CPU. Both operands are widened to float32 with k contiguous, which is how weights are stored, and the
// vectors run along k. So nothing is transposed in a forward GEMM, and one row costs no more than reading the
// weights.
#include <utility>

#include "engines/cpu/matmul/spans.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "engines/cpu/simd/vector.h"
#include "host/indices.h"
#include "host/workspace_allocator.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

// The rows of a stay in the L2 cache, and four rows of b at a time in L1.
constexpr int64_t kRows = 132, kColumns = 256, kDepth = 512, kPanel = 32;
constexpr int kRowsAtOnce = kRegisters == 32 ? 6 : 3;
// An odd number of cache lines spreads the rows over the cache's sets.
constexpr int64_t kPitch = kDepth + 16;

struct alignas(64) Scratch {
  float a[kRows][kPitch], b[kPanel][kPitch], acc[kRows][kColumns];
};

// In each group of four lanes, the sums of adjacent pairs of x and then of y.
template <size_t... Lane>
Vec add_pairs(Vec x, Vec y, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(x, y, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2 * kLanes)...) +
         __builtin_shufflevector(x, y, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2 * kLanes + 1)...);
}

// acc[i][j] += a[i] . b[j], for four j.
template <int Rows>
void add_dots(float* acc, const float* a, const float* b, int64_t depth) {
  Vec dots[Rows][4] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    Vec rows[Rows];
    for (int i = 0; i < Rows; ++i) rows[i] = load(a + i * kPitch + k);
    for (int j = 0; j < 4; ++j) {
      const Vec column = load(b + j * kPitch + k);
      for (int i = 0; i < Rows; ++i) dots[i][j] += rows[i] * column;
    }
  }
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  constexpr auto kAll = std::make_index_sequence<kLanes>{};
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    const Vec groups =
        add_pairs(add_pairs(dots[i][0], dots[i][1], kAll), add_pairs(dots[i][2], dots[i][3], kAll), kAll);
    Four& total = *reinterpret_cast<Four*>(acc + i * kColumns);
    for (int lane = 0; lane < kLanes; lane += 4)
      total += Four{groups[lane], groups[lane + 1], groups[lane + 2], groups[lane + 3]};
  }
}

// With `tokens`, the span's row is the one that they name.
void load_line(float* values, const Matrix& m, const TensorView& tokens, const Span& at) {
  if (const std::optional<int64_t> row = tokens ? host::index_below(m.rows, tokens, at.row) : at.row) {
    load_span(values, m, {at.batch, *row, at.column, at.count});
  } else {
    std::fill_n(values, at.count, 0.0F);
  }
}

// `rows` rows from that of `at`, padded with zeros to whole vectors.
void load_panel(float (*panel)[kPitch], const Matrix& m, const TensorView& tokens, bool is_wgrad, const Span& at,
                int64_t rows) {
  if (tokens ? is_wgrad : !m.is_scaled() && std::abs(m.row_stride) < std::abs(m.column_stride) && rows > 1) {
    const Matrix other = transposed(m);
    std::array<float, kRows> line;
    for (int64_t k = 0; k < at.count; ++k) {
      load_line(line.data(), other, tokens, {at.batch, at.column + k, at.row, rows});
      for (int64_t i = 0; i < rows; ++i) panel[i][k] = line[i];
    }
  } else {
    for (int64_t i = 0; i < rows; ++i) load_line(panel[i], m, tokens, {at.batch, at.row + i, at.column, at.count});
  }
  for (int64_t i = 0; i < rows; ++i) std::fill(panel[i] + at.count, panel[i] + padded(at.count), 0.0F);
}

struct Task {
  RowTile tile;
  int64_t column, columns, k_begin, k_end;
};

void accumulate(Scratch& s, const Gemm& p, const Task& task) {
  const RowTile& tile = task.tile;
  for (int i = 0; i < tile.rows; ++i) std::ranges::fill(s.acc[i], 0.0F);
  for (int64_t k = task.k_begin; k < task.k_end; k += kDepth) {
    const int64_t depth = std::min(kDepth, task.k_end - k);
    load_panel(s.a, p.a, p.a_tokens, p.is_wgrad, {0, tile.begin, k, depth}, tile.rows);
    for (int64_t first = 0; first < task.columns; first += kPanel) {
      const int64_t columns = std::min(kPanel, task.columns - first);
      load_panel(s.b, p.b, p.b_tokens, p.is_wgrad, {tile.expert, task.column + first, k, depth}, columns);
      for (int64_t j = columns; j % 4 != 0; ++j) std::ranges::fill(s.b[j], 0.0F);
      for (int64_t j = 0; j < columns; j += 4) {
        int i = 0;
        for (; i + kRowsAtOnce <= tile.rows; i += kRowsAtOnce)
          add_dots<kRowsAtOnce>(&s.acc[i][first + j], s.a[i], s.b[j], depth);
        for (; i < tile.rows; ++i) add_dots<1>(&s.acc[i][first + j], s.a[i], s.b[j], depth);
      }
    }
  }
}

void finish(Scratch& s, const Work& work, const Task& task) {
  const Gemm& p = *work.gemm;
  const int e = task.tile.expert;
  const auto factor = [](const TensorView& x, int64_t i) { return x ? static_cast<float>(host::at(x, i)) : 1.0F; };
  const auto alpha_of = [&](int64_t column) {
    return task.k_begin < task.k_end ? factor(p.alpha, e) / p.a.norm(0) / p.b.norm(e, column) : 0;
  };
  // The two halves of the columns may have different norms.
  const std::array alphas{alpha_of(0), alpha_of(p.b.rows - 1)};
  const int64_t second_half = p.b.rows / 2 - task.column;
  std::array<float, kColumns> added{};
  if (p.bias) load_span(added.data(), matrix_of({p.bias}), {0, e, task.column, task.columns});
  for (int i = 0; i < task.tile.rows; ++i) {
    const Span at{e, task.tile.begin + i, task.column, task.columns};
    if (p.accumulates) load_span(added.data(), work.epilogue.copy, at);
    const float prob = factor(p.prob, at.row);
    const float scale = prob * factor(p.row_scale, at.row), added_scale = prob * factor(p.bias_scale, at.row);
    for (int64_t j = 0; j < task.columns; ++j)
      s.acc[i][j] = scale * (j < second_half ? alphas[0] : alphas[1]) * s.acc[i][j] + added_scale * added[j];
    store_span(s.acc[i], work.epilogue.copy, at);
  }
}

constexpr Tiling kTiling{kRows, kRowsAtOnce};

struct Memory {
  Scratch* scratch;
  RowTile* tiles;

  Memory(WorkspaceAllocator& allocator, const Work& work, int threads)
      : scratch(allocator.allocate<Scratch>(threads)),
        tiles(
            allocator.allocate<RowTile>(work.gemm->is_wgrad ? 0 : kTiling.bound(work.epilogue.rows, work.experts()))) {}
};

void multiply(const Work& work, const Memory& memory, int threads) {
  const Gemm& p = *work.gemm;
  const int64_t rows = work.epilogue.rows, width = work.epilogue.width, depth = p.depth();
  const int64_t each = kTiling.count(rows), across = blocks_of(width, kColumns);
  const int64_t row_tiles = p.is_wgrad ? p.experts * each : find_tiles(memory.tiles, kTiling, work, rows);
  parallel_for(row_tiles * across, threads, [&](int64_t index, int thread) {
    const int64_t row_tile = index / across, column = index % across * kColumns;
    Task task{{}, column, std::min(kColumns, width - column), 0, depth};
    if (p.is_wgrad) {
      const int e = static_cast<int>(row_tile / each);
      task.tile = kTiling.tile(e, 0, rows, row_tile % each);
      task.k_begin = expert_end(work.offsets, e - 1, depth);
      task.k_end = expert_end(work.offsets, e, depth);
    } else {
      task.tile = memory.tiles[row_tile];
    }
    accumulate(memory.scratch[thread], p, task);
    finish(memory.scratch[thread], work, task);
  });
  if (p.is_wgrad) return;
  const std::array<float, kColumns> zeros{};
  const int64_t end = row_tiles > 0 ? memory.tiles[row_tiles - 1].begin + memory.tiles[row_tiles - 1].rows : 0;
  for (int64_t row = end; row < rows; ++row) {
    for (int64_t j = 0; j < width; j += kColumns)
      store_span(zeros.data(), work.epilogue.copy, {0, row, j, std::min(kColumns, width - j)});
  }
}

Decision configure(const Problem& problem) {
  if (problem.nodes.size() > 1) return refuse("it runs a GEMM alone, since arithmetic and not memory bounds that");
  const Chain chain(problem);
  const int threads = problem.device.processors;
  const auto run = [chain, threads](const Call& call) {
    const Work work = chain.bind(call);
    WorkspaceAllocator allocator(call.workspace());
    multiply(work, Memory(allocator, work, threads), threads);
  };
  WorkspaceAllocator measure;
  const Memory measured(measure, chain.planned(), threads);
  return Launch{run, measure.bytes(), std::string(kIsaName)};
}

}  // namespace
}  // namespace verglas::cpu::VERGLAS_ISA::gemm

void verglas::cpu::VERGLAS_ISA::add_matmul(std::vector<Kernel>& kernels) {
  matmul::add_gemm_chains(kernels, gemm::configure);
  gemm::add_epilogue_kernels(kernels);
}
