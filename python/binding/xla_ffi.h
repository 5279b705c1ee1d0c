// The part of XLA's foreign function interface that the handler uses. It is a stable C ABI, declared here so that the
// build needs no JAX. XLA's own declarations are in xla/ffi/api/c_api.h. A struct here may stop before its last fields.
#pragma once

#include <cstddef>
#include <cstdint>

namespace verglas::xla {

/// The newest version against which these declarations have been checked. XLA refuses a handler that is too old for it.
constexpr int kMajorVersion = 0, kMinorVersion = 4;

struct Error;
struct Context;

struct Extension {
  static constexpr int kMetadata = 1;
  size_t size;
  int type;
  Extension* next;
};

/// Most structs start with their size, by which XLA tells their versions apart.
struct Header {
  size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

/// At registration XLA calls the handler with this extension, and with no operands.
struct MetadataExtension {
  struct Metadata {
    size_t size;
    Version version;
    uint32_t traits;
  };
  Extension base;
  Metadata* metadata;
};

// NOLINTNEXTLINE(performance-enum-size): the ABI fixes it.
enum class Type : int { pred = 1, s8 = 2, s16 = 3, s32 = 4, s64 = 5, u8 = 6, f16 = 10, f32 = 11, f64 = 12, bf16 = 16 };

/// A dense row-major array.
struct Buffer {
  Header header;
  Type type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t size;
};

struct Scalar {
  Type type;
  const void* value;
};

struct Attributes {
  static constexpr int kScalar = 3, kText = 4;
  Header header;
  int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct NewError {
  static constexpr int kInvalidArgument = 3, kInternal = 13;
  Header header;
  const char* message;
  int code;
};

template <class T>
struct Query {
  Header header;
  Context* context;
  T result;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(NewError*);
  const void* errors_and_registration[3];  // NOLINT(modernize-avoid-c-arrays)
  Error* (*get_stream)(Query<void*>*);
  const void* state_memory_threads_and_futures[12];  // NOLINT(modernize-avoid-c-arrays)
  Error* (*get_device_ordinal)(Query<int32_t>*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace verglas::xla
