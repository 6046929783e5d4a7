#include "bindings/python/extension/tensors.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "bindings/python/extension/handover.hpp"
#include "collectives/device/context.hpp"
#include "collectives/device/cuda.hpp"
#include "gradwire/error.hpp"

namespace gradwire::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<DType, Code>, 10> kCodes = {{{DType::kFloat32, Code::Float},
                                                            {DType::kFloat16, Code::Float},
                                                            {DType::kBFloat16, Code::Bfloat},
                                                            {DType::kFloat64, Code::Float},
                                                            {DType::kInt8, Code::Int},
                                                            {DType::kUInt8, Code::UInt},
                                                            {DType::kInt16, Code::Int},
                                                            {DType::kInt32, Code::Int},
                                                            {DType::kInt64, Code::Int},
                                                            {DType::kBool, Code::Bool}}};

nb::dlpack::dtype as_dlpack(const std::pair<DType, Code>& entry) {
  return {static_cast<std::uint8_t>(entry.second),
          static_cast<std::uint8_t>(8 * size_of(entry.first)), 1};
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// Null unless the program has imported it.
nb::handle loaded_module(const char* name) {
  return PyDict_GetItemString(PyImport_GetModuleDict(), name);
}

[[noreturn]] void refuse_type(nb::handle object) {
  std::string what = nb::inst_name(object).c_str();
  if (nb::hasattr(object, "dtype")) what += " of " + text_of(object.attr("dtype"));
  throw InvalidArgument(
      "cannot use this " + what +
      " as a tensor: pass an array with the buffer protocol or DLPack, in native byte order, of "
      "float16, bfloat16, float32, float64, int8, uint8, int16, int32, int64 or bool");
}

Device device_of(const nb::ndarray<nb::ro>& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
      return {DeviceKind::kCuda, array.device_id()};
    case nb::device::cuda_managed::value:  // whose device_id is always zero
      return {DeviceKind::kCuda, gpu::gpu_of_managed(array.data())};
    default:
      throw InvalidArgument("the tensor is on a device (DLPack type " +
                            std::to_string(array.device_type()) +
                            ") that is neither the host nor a CUDA GPU: copy it to one of them");
  }
}

TensorView view_of(nb::handle object, nb::ndarray<nb::ro> array, nb::object storage = {}) {
  const auto* entry = std::find_if(kCodes.begin(), kCodes.end(), [&](const auto& candidate) {
    return as_dlpack(candidate) == array.dtype();
  });
  if (entry == kCodes.end()) refuse_type(object);

  TensorView tensor{.data = const_cast<void*>(array.data()),
                    .dtype = entry->first,
                    .shape = Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                    .device = device_of(array)};
  // Dense tensors, by far the commonest, carry no strides.
  std::int64_t dense = 1;
  for (std::size_t i = array.ndim(); i-- > 0; dense *= tensor.shape[i]) {
    if (tensor.shape[i] != 1 && array.stride(i) != dense) {
      tensor.strides.assign(array.stride_ptr(), array.stride_ptr() + array.ndim());
      break;
    }
  }
  tensor.owner = lend(std::move(array), std::move(storage));
  return tensor;
}

// PyTorch's own __dlpack__ is slow Python code, and refuses tensors that require a gradient. We
// reach its exporter by name, and so never build against libtorch.
class Torch {
 public:
  /// Null until the program has imported PyTorch.
  static const Torch* get() {
    static const Torch* torch = nullptr;  // guarded by the GIL; outlives the interpreter
    if (torch == nullptr) {
      const nb::handle dlpack = loaded_module("torch.utils.dlpack");
      if (dlpack && nb::hasattr(dlpack, "to_dlpack")) torch = new Torch(dlpack);
    }
    return torch;
  }

  [[nodiscard]] bool made(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  [[nodiscard]] static void* current_stream(Device device) {
    const nb::object stream =
        nb::module_::import_("torch.cuda").attr("current_stream")(device.index);
    return stream_at(nb::cast<std::uintptr_t>(stream.attr("cuda_stream")));
  }

  [[nodiscard]] TensorView view(nb::handle tensor) const try {
    if (is_neg_(tensor).is(Py_True)) {
      throw InvalidArgument("the tensor is a lazily negated view: pass tensor.resolve_neg()");
    }
    // Assigning to tensor.data swaps a tensor's memory, so holding the tensor is not enough.
    nb::object storage = untyped_storage_(tensor);
    auto array = nb::cast<nb::ndarray<nb::ro>>(to_dlpack_(tensor), false);
    // A DTensor only wraps its memory, and FSDP frees a parameter's and leaves its shape.
    if (array.size() > 0 && nb::cast<std::uintptr_t>(storage.attr("data_ptr")()) == 0) {
      throw InvalidArgument(std::string("this ") + nb::inst_name(tensor).c_str() +
                            " has no memory of its own: pass a tensor that holds the values");
    }
    TensorView made = view_of(tensor, std::move(array), std::move(storage));
    if (made.device.kind == DeviceKind::kCuda) made.stream = current_stream(made.device);
    return made;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw InvalidArgument("only a dense tensor with memory of its own can be sent, and this one (" +
                          text_of(tensor.attr("layout")) + " on " + text_of(tensor.attr("device")) +
                          ") gave: " + text_of(error.value()));
  }

 private:
  explicit Torch(nb::handle dlpack)
      : tensor_type_(nb::module_::import_("torch").attr("Tensor")),
        to_dlpack_(dlpack.attr("to_dlpack")),
        untyped_storage_(tensor_type_.attr("untyped_storage")),
        is_neg_(tensor_type_.attr("is_neg")) {}

  nb::object tensor_type_;
  nb::object to_dlpack_;
  nb::object untyped_storage_;
  nb::object is_neg_;
};

// PyTorch has no public list of its process groups.
bool torch_has_nccl_group() {
  const nb::handle c10d = loaded_module("torch.distributed.distributed_c10d");
  if (!c10d) return false;
  const nb::dict backends(c10d.attr("_world").attr("pg_backend_config"));
  // NOLINTNEXTLINE(readability-use-anyofallof): nanobind's iterators are not a standard range
  for (const auto [group, config] : backends) {
    if (text_of(config).find(":nccl") != std::string::npos) return true;
  }
  return false;
}

// Whoever asks for a result will read it on the stream that is current now.
void note_current_streams(const TensorView& result) {
  if (Torch::get() != nullptr &&
      nb::cast<bool>(loaded_module("torch.cuda").attr("is_initialized")())) {
    gpu::Context::note_use(result, Torch::current_stream(result.device));
  }
  if (const nb::handle cupy = loaded_module("cupy.cuda")) {
    const nb::object stream = cupy.attr("get_current_stream")(result.device.index);
    gpu::Context::note_use(result, stream_at(nb::cast<std::uintptr_t>(stream.attr("ptr"))));
  }
}

// The bfloat16 that ml_dtypes adds to NumPy can be exported by neither protocol.
bool is_numpy_bfloat16(nb::handle object) {
  return nb::hasattr(object, "__array_interface__") && nb::hasattr(object, "dtype") &&
         text_of(object.attr("dtype")) == "bfloat16";
}

// ctypes leaves out a buffer's strides, which nanobind needs and a memoryview fills in.
nb::object with_strides(nb::handle object) {
  static PyObject* const kDLPack = PyUnicode_InternFromString("__dlpack__");
  if (PyObject_CheckBuffer(object.ptr()) == 0 || nb::hasattr(object.type(), kDLPack)) {
    return nb::borrow(object);
  }
  nb::object buffer = nb::steal(PyMemoryView_FromObject(object.ptr()));
  if (!buffer) throw nb::python_error();
  return buffer;
}

// Asked for no stream, a DLPack producer makes the default one wait for its work.
std::optional<TensorView> view_by_protocol(nb::handle object) {
  const nb::object source = with_strides(object);
  if (nb::ndarray<> writable; nb::try_cast(source, writable, false) && writable.is_valid()) {
    return view_of(object, nb::ndarray<nb::ro>(writable));
  }
  if (nb::ndarray<nb::ro> frozen; nb::try_cast(source, frozen, false) && frozen.is_valid()) {
    TensorView tensor = view_of(object, std::move(frozen));
    tensor.read_only = true;
    return tensor;
  }
  return std::nullopt;
}

TensorView view_of_any(nb::handle object) {
  if (const Torch* torch = Torch::get(); torch != nullptr && torch->made(object)) {
    return torch->view(object);
  }
  std::optional<TensorView> tensor = view_by_protocol(object);
  if (!tensor && is_numpy_bfloat16(object)) {
    tensor = view_by_protocol(object.attr("view")("int16"));
    if (tensor) tensor->dtype = DType::kBFloat16;
  }
  if (!tensor) refuse_type(object);
  return *std::move(tensor);
}

}  // namespace

TensorView import_tensor(nb::handle object) {
  release_returned();
  TensorView tensor = view_of_any(object);
  if (tensor.device.kind == DeviceKind::kCuda) gpu::has_foreign_nccl() = torch_has_nccl_group();
  return tensor;
}

std::optional<TensorView> import_out(nb::handle out, nb::handle tensor, const TensorView& input) {
  if (out.is_none()) return std::nullopt;
  return out.is(tensor) ? input : import_tensor(out);
}

nb::object export_tensor(const TensorView& tensor) {
  if (tensor.device.kind == DeviceKind::kCuda) note_current_streams(tensor);
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(tensor.owner),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const auto* entry = std::find_if(kCodes.begin(), kCodes.end(), [&](const auto& candidate) {
    return candidate.first == tensor.dtype;
  });
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const bool on_host = tensor.device.kind == DeviceKind::kHost;
  // Several libraries take a null pointer to mean "allocate for me", even with no elements.
  static std::max_align_t nothing;
  return nb::ndarray<nb::array_api>(
             tensor.data == nullptr && on_host ? &nothing : tensor.data, shape.size(), shape.data(),
             owner, tensor.strides.empty() ? nullptr : tensor.strides.data(), as_dlpack(*entry),
             on_host ? nb::device::cpu::value : nb::device::cuda::value, tensor.device.index)
      .cast();
}

}  // namespace gradwire::python
