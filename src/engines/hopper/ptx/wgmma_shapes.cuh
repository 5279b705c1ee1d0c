// The wgmma instruction, spelled out for each width N. Kernels use it through wgmma.cuh.
#pragma once

#include <cuda_fp8.h>

#include "device/math.cuh"

namespace verglas::hopper::detail {

template <int N>
struct Wgmma;

// The accumulators, as text and as operands. A thread holds N / 2 of them.
#define VERGLAS_SUMS_8 "%0,%1,%2,%3"
#define VERGLAS_SUMS_16 VERGLAS_SUMS_8 ",%4,%5,%6,%7"
#define VERGLAS_SUMS_32 VERGLAS_SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define VERGLAS_SUMS_64 VERGLAS_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define VERGLAS_SUMS_128                                             \
  VERGLAS_SUMS_64                                                    \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define VERGLAS_SUMS_48 VERGLAS_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define VERGLAS_SUMS_80 VERGLAS_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define VERGLAS_SUMS_96 VERGLAS_SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define VERGLAS_SUMS_112 VERGLAS_SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define VERGLAS_SUMS_144 VERGLAS_SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define VERGLAS_SUMS_160 VERGLAS_SUMS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define VERGLAS_BIND_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define VERGLAS_BIND_16(i) VERGLAS_BIND_8(i), VERGLAS_BIND_8((i) + 4)
#define VERGLAS_BIND_32(i) VERGLAS_BIND_16(i), VERGLAS_BIND_16((i) + 8)
#define VERGLAS_BIND_64(i) VERGLAS_BIND_32(i), VERGLAS_BIND_32((i) + 16)
#define VERGLAS_BIND_128(i) VERGLAS_BIND_64(i), VERGLAS_BIND_64((i) + 32)
#define VERGLAS_BIND_48(i) VERGLAS_BIND_32(i), VERGLAS_BIND_16((i) + 16)
#define VERGLAS_BIND_80(i) VERGLAS_BIND_64(i), VERGLAS_BIND_16((i) + 32)
#define VERGLAS_BIND_96(i) VERGLAS_BIND_80(i), VERGLAS_BIND_16((i) + 40)
#define VERGLAS_BIND_112(i) VERGLAS_BIND_96(i), VERGLAS_BIND_16((i) + 48)
#define VERGLAS_BIND_144(i) VERGLAS_BIND_128(i), VERGLAS_BIND_16((i) + 64)
#define VERGLAS_BIND_160(i) VERGLAS_BIND_144(i), VERGLAS_BIND_16((i) + 72)

#define VERGLAS_ISSUE(N, TYPES, ADD, A_AND_B, MAJORS, ...)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES \
               " {" VERGLAS_SUMS_##N "}, " A_AND_B ", p, 1, 1" MAJORS "; }"                            \
               : VERGLAS_BIND_##N(0)                                                                   \
               : __VA_ARGS__)

#define VERGLAS_ISSUE_BY_TYPE(N, ADD, A_AND_B, MAJORS, ...)                   \
  if constexpr (std::is_same_v<T, gpu::bf16>) {                               \
    VERGLAS_ISSUE(N, "k16.f32.bf16.bf16", ADD, A_AND_B, MAJORS, __VA_ARGS__); \
  } else if constexpr (std::is_same_v<T, gpu::fp16>) {                        \
    VERGLAS_ISSUE(N, "k16.f32.f16.f16", ADD, A_AND_B, MAJORS, __VA_ARGS__);   \
  } else {                                                                    \
    static_assert(std::is_same_v<T, __nv_fp8_e4m3>);                          \
    VERGLAS_ISSUE(N, "k32.f32.e4m3.e4m3", ADD, A_AND_B, "", __VA_ARGS__);     \
  }

// P0 to P6 are the numbers of the operands that follow the accumulators.
#define VERGLAS_WGMMA(N, P0, P1, P2, P3, P4, P5, P6)                                                                \
  template <>                                                                                                       \
  struct Wgmma<N> {                                                                                                 \
    template <class T, int MajorA, int MajorB>                                                                      \
    static __device__ void issue(float* d, uint64_t a, uint64_t b, int add) {                                       \
      VERGLAS_ISSUE_BY_TYPE(N, P0, P1 ", " P2, ", " P3 ", " P4, "r"(add), "l"(a), "l"(b), "n"(MajorA), "n"(MajorB)) \
    }                                                                                                               \
    template <class T, int MajorB>                                                                                  \
    static __device__ void issue(float* d, const uint32_t (&a)[4], uint64_t b, int add) {                           \
      VERGLAS_ISSUE_BY_TYPE(N, P0, "{" P1 "," P2 "," P3 "," P4 "}, " P5, ", " P6, "r"(add), "r"(a[0]), "r"(a[1]),   \
                            "r"(a[2]), "r"(a[3]), "l"(b), "n"(MajorB))                                              \
    }                                                                                                               \
  };

VERGLAS_WGMMA(8, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
VERGLAS_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
VERGLAS_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
VERGLAS_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
VERGLAS_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
VERGLAS_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
VERGLAS_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
VERGLAS_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
VERGLAS_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
VERGLAS_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
VERGLAS_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")

}  // namespace verglas::hopper::detail
