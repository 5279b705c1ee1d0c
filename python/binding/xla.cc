// A call's attributes are the op's options, and these:
//
//   op, engine, threads   as in `OpCall`
//   inputs, outputs       the names of its arguments and of its results, with commas between them
//
// The workspace is a last result. A result that has an input's name is that input, which the op writes in place.
#include "xla.h"

#include <algorithm>
#include <cstring>

#include "verglas/plan_cache.h"
#include "xla_ffi.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

DType dtype_of(xla::Type type) {
  switch (type) {
    using enum xla::Type;
    case pred:
      return DType::boolean;
    case s8:
      return DType::int8;
    case s16:
      return DType::int16;
    case s32:
      return DType::int32;
    case s64:
      return DType::int64;
    case u8:
      return DType::uint8;
    case f16:
      return DType::float16;
    case f32:
      return DType::float32;
    case f64:
      return DType::float64;
    case bf16:
      return DType::bfloat16;
  }
  throw InvalidDType(concat("XLA's type ", static_cast<int>(type), " is not supported"));
}

std::string_view text_of(const void* text) {
  const auto& [data, size] = *static_cast<const xla::Text*>(text);
  return {data, size};
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

OptionValue option_of(std::string_view name, int kind, const void* value) {
  if (kind == xla::Attributes::kText) return std::string(text_of(value));
  require(kind == xla::Attributes::kScalar, name, " must be a scalar or a string");
  const auto& scalar = *static_cast<const xla::Scalar*>(value);
  if (scalar.type == xla::Type::pred) return read<bool>(scalar.value);
  if (scalar.type == xla::Type::s64) return read<int64_t>(scalar.value);
  require(scalar.type == xla::Type::f64, name, " must be a bool, an int64 or a float64");
  return read<double>(scalar.value);
}

struct Attributes {
  std::string_view op, engine, inputs, outputs;
  int threads = 0;
  std::vector<NamedOption> options;
};

Attributes parse(const xla::Attributes& given) {
  Attributes parsed;
  for (int64_t i = 0; i < given.count; ++i) {
    const std::string_view name = text_of(given.names[i]);
    std::string_view* text = name == "op"        ? &parsed.op
                             : name == "engine"  ? &parsed.engine
                             : name == "inputs"  ? &parsed.inputs
                             : name == "outputs" ? &parsed.outputs
                                                 : nullptr;
    if (text != nullptr && given.kinds[i] == xla::Attributes::kText) {
      *text = text_of(given.values[i]);
    } else if (OptionValue value = option_of(name, given.kinds[i], given.values[i]); name == "threads") {
      parsed.threads = static_cast<int>(std::get<int64_t>(value));
    } else {
      parsed.options.push_back({name, std::move(value)});
    }
  }
  return parsed;
}

// Appends the first `count` buffers, but for those whose name is bound already.
void bind(std::vector<Binding>& bindings, std::string_view names, const xla::Buffers& buffers, int64_t count,
          Device device) {
  const std::vector<std::string_view> split = detail::split_names(names);
  require(std::ssize(split) == count, "there are ", count, " buffers for the names ", names);
  for (int64_t i = 0; i < count; ++i) {
    if (std::ranges::count(bindings, split[i], &Binding::name) > 0) continue;
    const xla::Buffer& x = *buffers.items[i];
    const Dims shape(std::span(x.shape, x.rank));
    bindings.push_back({split[i], {x.data, TensorSpec::contiguous(dtype_of(x.type), shape, device)}});
  }
}

void run(const xla::CallFrame& frame, Device device, Stream stream) {
  static PlanCache plans;
  const Attributes given = parse(frame.attributes);
  std::vector<Binding> bindings;
  bind(bindings, given.inputs, frame.arguments, frame.arguments.count, device);
  const size_t inputs = bindings.size();
  bind(bindings, given.outputs, frame.results, frame.results.count - 1, device);
  const Plan plan = plans.plan({.op = given.op,
                                .options = given.options,
                                .inputs = std::span(bindings).first(inputs),
                                .outputs = std::span(bindings).subspan(inputs),
                                .engine = given.engine,
                                .threads = given.threads});
  const xla::Buffer& workspace = *frame.results.items[frame.results.count - 1];
  plan.run(bindings, {workspace.data, workspace.shape[0]}, stream);
}

xla::Error* error(const xla::CallFrame& frame, int code, const char* message) {
  xla::NewError arguments{{sizeof(arguments)}, message, code};
  return frame.api->create_error(&arguments);
}

void describe(const xla::Api& api, xla::MetadataExtension::Metadata& metadata) {
  metadata.version = {{sizeof(xla::Version)}, xla::kMajorVersion, std::min(api.version.minor, xla::kMinorVersion)};
  metadata.traits = 0;
}

template <DeviceType kType>
xla::Error* handle(xla::CallFrame* frame) noexcept {
  if (xla::Extension* extension = frame->header.extension; extension && extension->type == xla::Extension::kMetadata) {
    describe(*frame->api, *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata);
    return nullptr;
  }
  xla::Query<void*> stream{{sizeof(stream)}, frame->context, nullptr};
  xla::Query<int32_t> ordinal{{sizeof(ordinal)}, frame->context, 0};
  if constexpr (kType == DeviceType::cuda) {
    if (xla::Error* failure = frame->api->get_stream(&stream)) return failure;
    if (xla::Error* failure = frame->api->get_device_ordinal(&ordinal)) return failure;
  }
  try {
    run(*frame, kType == DeviceType::cuda ? Device::cuda(ordinal.result) : Device::cpu(), stream.result);
    return nullptr;
  } catch (const InvalidArgument& wrong) {
    return error(*frame, xla::NewError::kInvalidArgument, wrong.what());
  } catch (const std::exception& failure) {
    return error(*frame, xla::NewError::kInternal, failure.what());
  }
}

}  // namespace

void bind_xla(nb::module_& module) {
  const auto handler = [](bool is_gpu) {
    return nb::capsule(reinterpret_cast<void*>(is_gpu ? &handle<DeviceType::cuda> : &handle<DeviceType::cpu>), nullptr,
                       nullptr);
  };
  module.def("_xla_handler", handler, "is_gpu"_a, nb::sig("def _xla_handler(is_gpu: bool) -> object"),
             "A capsule for `jax.ffi.register_ffi_target`.");
}

}  // namespace verglas::python
