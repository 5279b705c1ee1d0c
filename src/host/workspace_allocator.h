#pragma once

#include <cstddef>
#include <cstdint>

namespace verglas {

/// A bump allocator for a kernel's workspace. The same allocations on an allocator with no memory measure the
/// workspace, so the size that a kernel asks for and the layout that it uses come from the same code.
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* allocate(int64_t count) {
    T* array = memory_ != nullptr ? reinterpret_cast<T*>(memory_ + bytes_) : nullptr;
    bytes_ += (count * static_cast<int64_t>(sizeof(T)) + kAlignment - 1) / kAlignment * kAlignment;
    return array;
  }
  int64_t bytes() const { return bytes_; }

 private:
  static constexpr int64_t kAlignment = 256;
  std::byte* memory_;
  int64_t bytes_ = 0;
};

}  // namespace verglas
