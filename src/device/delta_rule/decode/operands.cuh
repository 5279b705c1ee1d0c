// Tensors as the tiled decode kernel sees them. At small batches the kernel's time is that of one warp's instruction
// stream. So these types need few instructions, and none of them waits for one load before the next is issued.
#pragma once

#include "device/cp_async.cuh"
#include "device/math.cuh"

namespace verglas::gpu::delta_rule::decode {

/// Floats by batch, token, head and channel, with strides in bytes, all within 2 GiB of the first.
struct Floats {
  /// An input that is absent has the address of another, and reads as zero.
  char* data = nullptr;
  int32_t strides[4] = {};
  /// Where the bytes of a float32 or a bfloat16 go in a float32, for __byte_perm.
  uint32_t placement = 0x4444;
  uint32_t is_present = 0, is_float32 = 0, is_float16 = 0;

  __device__ explicit operator bool() const { return is_present != 0; }

  __device__ char* at(int batch, int token, int head, int channel) const {
    return data + (batch * strides[0] + token * strides[1] + head * strides[2] + channel * strides[3]);
  }

  /// The bits of an element, for `value`, so that the load is not waited for.
  __device__ uint32_t fetch(const char* source) const {
    return is_float32 != 0 ? *reinterpret_cast<const uint32_t*>(source) : *reinterpret_cast<const uint16_t*>(source);
  }

  __device__ float value(uint32_t bits) const {
    return is_float16 != 0 ? unpack<fp16>(bits).x : __uint_as_float(__byte_perm(bits, 0, placement));
  }

  /// The bits of x, rounded to the dtype.
  __device__ uint32_t bits_of(float x) const {
    const uint32_t narrow = is_float16 != 0 ? pack<fp16>(x, 0) : pack<bf16>(x, 0);
    return is_float32 != 0 ? __float_as_uint(x) : narrow;
  }

  __device__ float rounded(float x) const { return value(bits_of(x)); }

  __device__ void store(char* target, float x) const {
    const uint32_t bits = bits_of(x);
    if (is_float32 != 0) {
      *reinterpret_cast<uint32_t*>(target) = bits;
    } else {
      *reinterpret_cast<uint16_t*>(target) = bits;
    }
  }
};

/// One element on its way to a thread. Its address can be found before the previous kernel has ended.
struct Element {
  const char* address = nullptr;
  uint32_t bits = 0;

  /// When every thread of every block asks for one address, the requests queue up at L2. So few threads ask.
  __device__ void prefetch(const Floats& x) const {
    if ((x.strides[3] != 0 ? threadIdx.x % 8 : threadIdx.x) == 0) prefetch_to_l2(address);
  }
  __device__ void fetch(const Floats& x) { bits = x.fetch(address); }
};

/// The nearest cache that a load uses. A speculative load, before the previous kernel has ended, must leave no stale
/// line in L1, so it uses L2. The others use L1, because every warp asks for the same few lines of indices, and at L2
/// those requests queue up.
enum class Via : uint8_t { l1, l2 };

/// Indices or flags by sequence and column, with strides in bytes, all within 2 GiB of the first.
struct Integers {
  /// Null if the operand is absent.
  const char* data = nullptr;
  int32_t strides[2] = {};
  /// Where the upper half of an int64 lies. Zero for an int32.
  int32_t upper = 0;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  /// The halves of an index, for `value`.
  template <Via V>
  __device__ int2 fetch(int sequence, int column, int otherwise) const {
    const char* at = data + (sequence * strides[0] + column * strides[1]);
    if (data == nullptr) return {otherwise, 0};
    return {load<V, int>(at), upper != 0 ? load<V, int>(at + upper) : 0};
  }

  /// -1 for a negative index, and INT32_MAX for any from there on.
  __device__ int value(int2 halves) const {
    if ((upper != 0 ? halves.y : halves.x) < 0) return -1;
    return halves.y > 0 || halves.x < 0 ? INT32_MAX : halves.x;
  }

  template <Via V>
  __device__ bool flag(int sequence) const {
    return data == nullptr || load<V, char>(data + sequence * strides[0]) != 0;
  }

  template <Via V, class T>
  __device__ static T load(const char* at) {
    return V == Via::l1 ? __ldca(reinterpret_cast<const T*>(at)) : __ldcg(reinterpret_cast<const T*>(at));
  }
};

/// States whose lines, along the axis that is stored last, consist of aligned quads. Strides are in bytes.
struct Lines {
  char* data;
  int64_t slot_stride;
  int32_t head_stride, line_stride;
};

}  // namespace verglas::gpu::delta_rule::decode
