// Decides whether one of CUTLASS's kernels takes a grouped matmul, and runs it between our own passes.
#include "engines/blackwell/engine.h"
#include "engines/blackwell/passes.h"

namespace verglas::blackwell {
namespace {

using matmul::blocks_of, matmul::Gemm, matmul::Matrix, matmul::Work;

int64_t atoms_of(const Matrix& m) { return m.is_scaled() ? blocks_of(m.columns, kAtomBlocks * m.encoding.block()) : 0; }

std::string why_unmappable(const Matrix& m, std::string_view name) {
  const int64_t row_bytes = (m.columns >> m.encoding.packing()) * size_of(m.dtype);
  if (!m.dense_rows || row_bytes % 16 != 0)
    return concat("TMA needs rows of ", name, " that are contiguous, aligned to 16 bytes and a multiple of that long");
  if (m.rows > 1 && (m.row_stride < row_bytes || m.row_stride >= int64_t{1} << 40))
    return concat("TMA needs rows of ", name, " that ascend without overlap, and are under 2^40 bytes apart");
  // CUTLASS's shapes, and the strides of its scales, are 32-bit.
  if (m.rows == 0 || m.columns == 0 || std::max(m.rows, m.columns) >= 1 << 30)
    return concat(name, " is ", m.rows, " x ", m.columns, ", and it needs sizes from 1 to 2^30");
  if (blocks_of(m.rows, kTileRows) * atoms_of(m) * kAtomBytes > INT32_MAX)
    return concat("it needs under 2 GiB of scales in ", name);
  return {};
}

std::string why_unfit(const Work& work) {
  const Gemm& p = *work.gemm;
  if (p.a_tokens) return "it does not gather rows";
  if (work.epilogue.dtype != DType::bfloat16) return "it needs a bfloat16 result";
  for (const auto& [matrix, name] : {std::pair{&p.a, "x"}, {&p.b, "w"}, {&work.epilogue.copy, "y"}}) {
    if (std::string reason = why_unmappable(*matrix, name); !reason.empty()) return reason;
  }
  return {};
}

// Whether the tensor cores can read w's scales where they are. Padding along N reaches only columns that are not
// stored, but that along K would reach them all.
bool are_in_place(const Matrix& w, const TensorSpec& scales) {
  const int64_t atoms = atoms_of(w);
  const int64_t* strides = w.scale_strides;
  const bool is_dense = strides[3] == 1 && (atoms == 1 || strides[2] == kAtomBytes) &&
                        (w.rows <= kTileRows || strides[1] == atoms * kAtomBytes);
  return w.swizzled && is_dense && scales.alignment >= 16 && strides[0] % 16 == 0 &&
         blocks_of(w.columns, w.encoding.block()) % kAtomBlocks == 0;
}

struct Method {
  GroupedKernel kernel;
  int processors;
  bool copies_w_scales;
};

struct Buffers {
  matmul::TileTable table;
  Groups groups;
  ScaleCopy x_scales{}, w_scales{};
  std::byte* tensor_maps;

  Buffers(WorkspaceAllocator& allocator, const Gemm& p, const Method& method)
      : table(allocator, kTiling, kTiling.bound(p.rows(), p.experts)),
        groups(allocate_groups(allocator, static_cast<int>(p.experts))),
        tensor_maps(allocator.allocate<std::byte>(method.kernel.workspace_bytes(method.processors))) {
    const auto room = [&](const Matrix& m, int64_t tiles) {
      return ScaleCopy{allocator.allocate<std::byte>(tiles * atoms_of(m) * kAtomBytes), atoms_of(m)};
    };
    x_scales = room(p.a, table.capacity);
    if (method.copies_w_scales) w_scales = room(p.b, p.experts * kTiling.count(p.b.rows));
  }

  static constexpr matmul::Tiling kTiling{kTileRows, kTileRows};
};

void run(const Work& work, const Method& method, const Call& call) {
  const Gemm& p = *work.gemm;
  WorkspaceAllocator allocator(call.workspace());
  const Buffers buffers(allocator, p, method);
  matmul::launch_tile_table(buffers.table, work, p.rows(), call);
  launch_copy_of_x_scales(p.a, buffers.table, buffers.x_scales, call);
  if (method.copies_w_scales) launch_copy_of_w_scales(p.b, buffers.table, buffers.w_scales, call);
  launch_setup(buffers.groups, work, buffers.table, buffers.x_scales, buffers.w_scales, call);
  method.kernel.launch(buffers.groups, method.processors, buffers.tensor_maps, call);
  launch_finish(work, buffers.table, call);
}

Decision configure(const Problem& problem, std::span<const FormatKernel> kernels) {
  const matmul::Chain chain(problem);
  const Gemm& p = *chain.planned().gemm;
  const auto found = std::ranges::find(kernels, p.a.format, &FormatKernel::format);
  if (found == kernels.end() || p.a.format != p.b.format) {
    std::string formats;
    for (const FormatKernel& built : kernels) formats += concat(formats.empty() ? "" : ", ", format_name(built.format));
    return refuse("x is in ", format_name(p.a.format), " and w in ", format_name(p.b.format),
                  ", and it needs both in one of the formats that it was built for: ", formats);
  }
  if (std::string reason = why_unfit(chain.planned()); !reason.empty()) return Refusal{reason};
  if (problem.device.shared_memory_per_block < found->kernel.shared_bytes) {
    return refuse("it needs ", found->kernel.shared_bytes, " bytes of shared memory, and the GPU has ",
                  problem.device.shared_memory_per_block);
  }
  const Method method{found->kernel, problem.device.processors,
                      p.b.is_scaled() && !are_in_place(p.b, problem.inputs<GroupedMatmul>().w_scales)};
  WorkspaceAllocator measure;
  const Buffers buffers(measure, p, method);
  return Launch{.run = [chain, method](const Call& call) { run(chain.bind(call), method, call); },
                .workspace_bytes = measure.bytes(),
                .detail = concat("128 x 128 tiles in ", format_name(p.a.format),
                                 method.copies_w_scales ? ", after a copy of w's scales" : "",
                                 needs_factor_pass(p) ? ", then a pass for the factors" : ""),
                .checks_indices = true};
}

}  // namespace

Kernel grouped_matmul(std::vector<FormatKernel> kernels) {
  return {.name = std::string(GroupedMatmul::kName),
          .chain = {GroupedMatmul::kName},
          .configure = [kernels = std::move(kernels)](const Problem& problem) { return configure(problem, kernels); }};
}

}  // namespace verglas::blackwell
