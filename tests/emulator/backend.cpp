// Stands in for csrc/cuda/backend.cpp: the CUDA library's host code and kernels, on CPU tensors.
#include <cuda/platform.h>
#include <pybind11/pybind11.h>

#include "tensors.h"

namespace modegan {

std::shared_ptr<void> backend::enter(const Tensor&) { return nullptr; }

bool backend::is_on_current_device(const Tensor& t) { return t.is_cpu(); }

// Memory that a kernel fails to write holds NaN.
Tensor backend::empty(const Sizes& sizes, const Sizes& strides, int32_t dtype) {
  const Tensor t = empty_on(aoti_torch_device_type_cpu(), 0, sizes, strides, dtype);
  std::fill_n(static_cast<char*>(t.data_ptr()), t.numel() * t.element_size(), -1);
  return t;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static std::unique_ptr<StableLibrary> library;
  module.def("start", [](int64_t most_blocks, int64_t largest_int, std::string fault,
                         int64_t sound_launches) {
    emulator::most_blocks = most_blocks, emulator::largest_int = largest_int;
    emulator::fault = fault, emulator::sound_launches = sound_launches;
    library = std::make_unique<StableLibrary>(StableLibrary::Kind::IMPL, "modegan", "CPU", __FILE__,
                                              __LINE__);
    implement_ops(*library);
  });
  module.def("stop", [] { library.reset(); });
}

}  // namespace modegan
