// Shares tasks among threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace verglas::cpu::VERGLAS_ISA {

/// While it lives, this thread treats denormal floats as zero. On x86 they are a hundred times slower than others.
class FlushDenormals {
 public:
#ifdef __x86_64__
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  unsigned saved_;
#endif
};

/// Calls `body(task, thread)` for each task, on up to `threads` threads. `thread` picks that thread's scratch memory,
/// and must not affect the result. `body` must not throw.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  const int workers = static_cast<int>(std::clamp<int64_t>(tasks, 1, threads));
#pragma omp parallel for num_threads(workers) schedule(dynamic)
  for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
}

}  // namespace verglas::cpu::VERGLAS_ISA
