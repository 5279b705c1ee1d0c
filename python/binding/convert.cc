#include "convert.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <charconv>

namespace nb = nanobind;

namespace verglas::python {
namespace {

using enum nb::dlpack::dtype_code;

struct Entry {
  nb::dlpack::dtype_code code;
  DType dtype;
  int lanes = 1;
};
constexpr std::array<Entry, 14> kEntries{{
    {Bfloat, DType::bfloat16},
    {Float, DType::float16},
    {Float, DType::float32},
    {Float, DType::float64},
    {Int, DType::int8},
    {Int, DType::int16},
    {Int, DType::int32},
    {Int, DType::int64},
    {UInt, DType::uint8},
    {Bool, DType::boolean},
    {Float8_E4M3FN, DType::float8_e4m3fn},
    {Float8_E5M2, DType::float8_e5m2},
    {Float8_E8M0FNU, DType::float8_e8m0fnu},
    {Float4_E2M1FN, DType::float4_e2m1fn_x2, 2},
}};

DType dtype_of(std::string_view name, nb::dlpack::dtype dtype) {
  for (const Entry& entry : kEntries) {
    if (dtype.code == static_cast<uint8_t>(entry.code) && dtype.lanes == entry.lanes &&
        int64_t{dtype.bits} * dtype.lanes == 8 * size_of(entry.dtype)) {
      return entry.dtype;
    }
  }
  throw InvalidDType(concat(name, " has a dtype that is not supported: DLPack type code ", int{dtype.code}, " with ",
                            int{dtype.bits}, " bits"));
}

Device device_of(std::string_view name, const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  require(type == nb::device::cuda::value || type == nb::device::cuda_managed::value, name,
          " is on a device of DLPack type ", type, ", but it must be on the CPU or an NVIDIA GPU");
  return Device::cuda(array.device_id());
}

}  // namespace

ImportedArray import_array(std::string_view name, nb::handle object, bool writable) {
  ImportedArray array;
  nb::ndarray<> mutable_array;
  if (writable && nb::try_cast(object, mutable_array, false)) {
    array.owner = nb::ndarray<nb::ro>(mutable_array);
  } else {
    require<InvalidDType>(nb::try_cast(object, array.owner, false) && array.owner.is_valid(), name, " has type ",
                          nb::inst_name(object).c_str(), ", and cannot be read as a DLPack array");
    require(!writable, name, " is read-only, but the plan writes it");
  }
  const auto& owner = array.owner;
  require(owner.ndim() <= Dims::kMaxRank, name, " has ", owner.ndim(), " axes, but the limit is ", Dims::kMaxRank);
  array.view = TensorView(owner.data(), {.dtype = dtype_of(name, owner.dtype()),
                                         .shape = Dims(std::span(owner.shape_ptr(), owner.ndim())),
                                         .strides = Dims(std::span(owner.stride_ptr(), owner.ndim())),
                                         .device = device_of(name, owner)});
  return array;
}

BoundArrays::BoundArrays(const Plan& plan, const Arrays& tensors, nb::handle scratch,
                         std::optional<uintptr_t> given_stream) {
  nb::list on_device;
  for (const auto& [name, object] : tensors) {
    const auto port = std::ranges::find(plan.ports(), name, &Port::name);
    owners.push_back(import_array(name, object, port != plan.ports().end() && port->is_written));
    bindings.push_back({name, owners.back().view});
    if (owners.back().view.device == plan.device()) on_device.append(object);
  }
  if (!scratch.is_none()) {
    const TensorView& view = owners.emplace_back(import_array("workspace", scratch, true)).view;
    require(view.is_contiguous() && view.device == plan.device(), "workspace is ", view,
            ", but it must be contiguous and on ", plan.device());
    workspace = {view.data, view.elements() * size_of(view.dtype)};
    on_device.append(scratch);
  }
  if (plan.device().type == DeviceType::cpu) return;
  const nb::object ordered_stream = nb::module_::import_("verglas._streams").attr("ordered_stream");
  stream = pointer(nb::cast<uintptr_t>(ordered_stream(on_device, plan.device().index, given_stream)));
}

nb::object export_array(const TensorView& view) {
  const Entry& entry = *std::ranges::find(kEntries, view.dtype, &Entry::dtype);
  const nb::dlpack::dtype dtype{static_cast<uint8_t>(entry.code),
                                static_cast<uint8_t>(8 * size_of(view.dtype) / entry.lanes),
                                static_cast<uint16_t>(entry.lanes)};
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  const int type = view.device.type == DeviceType::cpu ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), {}, view.strides.begin(), dtype, type,
                                    view.device.index)
      .cast(nb::rv_policy::reference);
}

DType parse_dtype(std::string_view name, std::string_view dtype) {
  const DType found = dtype_named(dtype);
  require<InvalidDType>(found != DType::none, name, " has dtype ", dtype, ", which is not supported");
  return found;
}

Device parse_device(std::string_view name, std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cpu") return Device::cpu();
  if (device == "cuda") return Device::cuda();
  int index = -1;
  const char* end = device.data() + device.size();
  const bool parsed =
      device.starts_with(kPrefix) && std::from_chars(device.data() + kPrefix.size(), end, index).ptr == end;
  require(parsed && index >= 0, name, " is on ", device, ", but it must be on cpu or cuda:N");
  return Device::cuda(index);
}

OptionValue parse_option(std::string_view name, nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (PyFloat_CheckExact(object.ptr())) return nb::cast<double>(object);
  if (int64_t integer = 0; nb::hasattr(object, "__index__") && nb::try_cast(object, integer)) return integer;
  if (double number = 0; nb::try_cast(object, number)) return number;
  throw InvalidArgument(
      concat(name, " is ", nb::repr(object).c_str(), ", but an option is a number, a bool or a string"));
}

nb::object call_with(nb::handle function, nb::handle arguments, nb::handle keywords) {
  PyObject* result = PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::typed<nb::tuple, int64_t, nb::ellipsis> to_tuple(const Dims& dims) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  for (int axis = 0; axis < dims.size(); ++axis) PyTuple_SetItem(sizes.ptr(), axis, PyLong_FromLongLong(dims[axis]));
  return sizes;
}

}  // namespace verglas::python
