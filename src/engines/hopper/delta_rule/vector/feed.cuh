// The feed for a vector gate, which loads operands that an earlier kernel made for all chunks at once.
//
// G is the prefix sum of a chunk's log decays, for each channel, and q and k are scaled and normalised:
//
//   Q = q * exp(G)    E = b * k * exp(G)    K = k * exp(G[63] - G)
//   T = inverse(I + A), where A[i][j] = sum(b[i] * k[i] * k[j] * exp(G[i] - G[j])) for j < i
//   P[i][j] = sum(q[i] * k[j] * exp(G[i] - G[j])) for j <= i
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"
#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

struct VectorFactors {
  PerToken decay[kHeadPanels];  // exp G[63], by channel
  PerToken write;               // beta, or 1 for GDN-2
  Ones erase, read, carry;
};

/// The blocks of T and P that are above the diagonal are neither written nor read.
struct ChunkRecord {
  Tiled<kChunk, kChunk> t, p;
  VectorFactors factors;
  Tiled<kChunk, kHead> e, k, q;
};

/// The part of a record that one lane copies: a row of tiles of T or P up to the diagonal, or all the rest.
struct RecordPiece {
  int offset, bytes;

  __device__ RecordPiece(int index, bool with_q) {
    constexpr int kRows = kChunk / 8, kRowBytes = sizeof(ChunkRecord::t) / kRows;
    if (index < 2 * kRows) {
      offset = index * kRowBytes;
      bytes = with_q || index < kRows ? (index % kRows / 2 + 1) * kRowBytes / kBlocks : 0;
    } else {
      offset = offsetof(ChunkRecord, factors);
      bytes = index == 2 * kRows ? (with_q ? sizeof(ChunkRecord) : offsetof(ChunkRecord, q)) - offset : 0;
    }
  }
};

/// Writes the record of every chunk and value head.
template <class T>
void launch_records(const KeyInputs& in, ChunkRecord* records, int slots, const Call& call);

template <class Config>
struct VectorFeed {
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 40;
  static constexpr bool kWithW = !Config::kReverse;
  static constexpr int kStages = 2;

  ChunkRecord records[kStages];
  Barrier loaded[kStages], consumed[kStages];

  __device__ void init_barriers() {
    for (Barrier& barrier : loaded) barrier.init(kBlocks);
    for (Barrier& barrier : consumed) barrier.init(kWarpgroupThreads * Config::kValuePanels);
  }

  __device__ void run(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (ChunkRecord& record : records) clear(record.t), clear(record.p);
    fence_for_async_readers();
    sync_threads(1, kWarpgroupThreads);

    // A warp issues its lanes' copies one by one, so the pieces are dealt out to all four.
    const RecordPiece piece(lane_index() * kBlocks + warp, Config::kReadsQ);
    const int total = __reduce_add_sync(gpu::kAllLanes, piece.bytes);
    const auto source = [&](unsigned step) {
      return reinterpret_cast<const std::byte*>(args.records + task.place(in, step)) + piece.offset;
    };
    for (unsigned step = 0; step < task.steps(); ++step) {
      const int stage = step % kStages;
      consumed[stage].wait(step / kStages - 1);
      if (lane_index() == 0) loaded[stage].arrive_expecting(total);
      __syncwarp();
      if (piece.bytes == 0) continue;
      bulk_load(reinterpret_cast<std::byte*>(&records[stage]) + piece.offset, source(step), piece.bytes, loaded[stage]);
      // Two stages leave a load only one step to arrive.
      if (step + 1 < task.steps()) bulk_prefetch_to_l2(source(step + 1), piece.bytes);
    }
  }

  __device__ ChunkOperands<Tiled<kChunk, kHead>, Tiled<kChunk, kChunk>, VectorFactors> acquire(unsigned step) const {
    const ChunkRecord& record = records[step % kStages];
    loaded[step % kStages].wait(step / kStages);
    return {.q = &record.q, .e = &record.e, .k = &record.k, .t = &record.t, .p = &record.p, .factors = record.factors};
  }

  __device__ void release(const KeyInputs& /*in*/, const Task<Config>& /*task*/, unsigned step, bool /*refills*/) {
    consumed[step % kStages].arrive();
  }
};

}  // namespace verglas::hopper::delta_rule
