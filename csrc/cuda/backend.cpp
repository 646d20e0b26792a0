// The CUDA backend's device, stream and memory. The tests' emulator has its own version.
#include <torch/csrc/stable/accelerator.h>

#include "cuda/runtime.h"
#include "tensors.h"

namespace modegan {

using torch::stable::accelerator::getCurrentDeviceIndex;

std::shared_ptr<void> backend::enter(const Tensor& t) {
  check(t.is_cuda(), "all tensors must be on one CUDA device, but the first is not on any");
  return std::make_shared<torch::stable::accelerator::DeviceGuard>(t.get_device_index());
}

bool backend::is_on_current_device(const Tensor& t) {
  return t.is_cuda() && t.get_device_index() == getCurrentDeviceIndex();
}

Tensor backend::empty(const Sizes& sizes, const Sizes& strides, int32_t dtype) {
  return empty_on(aoti_torch_device_type_cuda(), getCurrentDeviceIndex(), sizes, strides, dtype);
}

void* cuda::current_stream() {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(getCurrentDeviceIndex(), &stream));
  return stream;
}

STABLE_TORCH_LIBRARY_IMPL(modegan, CUDA, m) { implement_ops(m); }

// The architectures that the build compiled for, as "sm_80 sm_90".
extern "C" __attribute__((visibility("default"))) const char* modegan_cuda_archs() {
  return MODEGAN_ARCHS;
}

}  // namespace modegan
