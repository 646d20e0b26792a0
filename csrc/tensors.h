// Checks on tensors, and their way into and out of the kernels' dense buffers.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "backend.h"

namespace modegan {

using torch::headeronly::ScalarType;

using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

inline std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
  out << '(';
  for (size_t i = 0; i < sizes.size(); ++i) out << (i ? ", " : "") << sizes[i];
  return out << ')';
}

// Python sees a ValueError. Some versions of torch drop the type, so the first word marks it.
template <class... Words>
void check(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  ((message << "modegan: ") << ... << words);
  throw std::invalid_argument(message.str());
}

inline Sizes sizes_of(const Tensor& t) { return t.sizes().vec(); }

inline DType dtype_of(const char* name, const Tensor& t) {
  const ScalarType type = t.scalar_type();
  if (type == ScalarType::Float) return DType::float32;
  if (type == ScalarType::Double) return DType::float64;
  if (type == ScalarType::BFloat16) return DType::bfloat16;
  check(type == ScalarType::Half, name, " must be floating point, got ", type);
  return DType::float16;
}

inline ScalarType wide_type(DType dtype) {
  return dtype == DType::float64 ? ScalarType::Double : ScalarType::Float;
}

inline Shape shape_of(const Sizes& sizes, bool channels_last) {
  Shape shape{sizes[0], sizes.size() > 1 ? sizes[1] : 1, 1, channels_last};
  for (size_t d = 2; d < sizes.size(); ++d) shape.pixels *= sizes[d];
  return shape;
}

inline Sizes dense_strides(const Sizes& sizes, bool channels_last) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  const auto place = [&](int64_t d) {
    strides[d] = stride;
    check(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[d], 1), &stride), "shape ", sizes,
          " is too large");
  };
  channels_last = channels_last && sizes.size() > 2;
  if (channels_last) place(1);
  for (int64_t d = sizes.size() - 1; d >= 0; --d)
    if (!channels_last || d != 1) place(d);
  return strides;
}

inline bool is_dense(const Tensor& t, bool channels_last) {
  const Sizes sizes = sizes_of(t), wanted = dense_strides(sizes, channels_last);
  const auto strides = t.strides();
  for (size_t d = 0; d < sizes.size(); ++d)
    if (sizes[d] > 1 && strides[d] != wanted[d]) return false;
  return true;
}

// The C interface turns exceptions into codes. Their text, which batch-size finders read, can be
// had from torch 2.13 on. The getter is looked up here because one build serves every version.
inline std::string torch_error(const std::string& before_2_13) {
  static const auto get =
      (const char* (*)())dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace");
  return get ? get() : before_2_13;
}

// For backend::empty().
inline Tensor empty_on(int32_t device_type, int32_t device_index, const Sizes& sizes,
                       const Sizes& strides, int32_t dtype) {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device_type,
                               device_index, &handle) == AOTI_TORCH_SUCCESS)
    return Tensor(handle);
  std::ostringstream message;
  message << torch_error(device_type == aoti_torch_device_type_cpu()
                             ? "DefaultCPUAllocator: can't allocate memory"
                             : "CUDA out of memory")
          << ". modegan asked for a tensor of shape " << sizes;
  throw std::runtime_error(message.str());
}

inline Tensor allocate(const Sizes& sizes, ScalarType type, bool channels_last = false) {
  // The C interface has its own numbers for types, which from() looks up.
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  return backend::empty(sizes, dense_strides(sizes, channels_last), code);
}

// Calls aten::<name>.<overload>, which must return `Results` tensors.
template <size_t Results = 1, class... Args>
std::array<Tensor, Results> aten(const std::string& name, const char* overload,
                                 const Args&... args) {
  StableIValue stack[] = {torch::stable::detail::from(args)...};
  if (torch_call_dispatcher(("aten::" + name).c_str(), overload, stack, TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS)
    throw std::runtime_error(torch_error("aten::" + name + " failed, and logged the cause"));
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return std::array<Tensor, Results>{torch::stable::detail::to<Tensor>(stack[I])...};
  }(std::make_index_sequence<Results>{});
}

// A tensor keeps its shape when its storage is shrunk, as sharded training does to parameters.
inline void check_storage(const char* name, const Tensor& t) {
  if (t.numel() == 0) return;
  const auto sizes = t.sizes(), strides = t.strides();
  int64_t last = t.storage_offset(), bytes;
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(t.get(), &bytes));
  check(last < bytes / int64_t(t.element_size()), name, " lies outside its storage of ", bytes,
        " bytes");
}

// Checks an argument and returns it dense in the given layout. Only a tensor that is not is copied.
inline Tensor expect(const char* name, const Tensor& t, const Sizes& sizes, ScalarType type,
                     bool channels_last = false) {
  check(t.defined(), name, " must be a tensor, got None");
  check(backend::is_on_current_device(t), name, " must be on the device of the other tensors");
  check(sizes_of(t) == sizes, name, " must have shape ", sizes, ", got ", sizes_of(t));
  check(t.scalar_type() == type, name, " must have dtype ", type, ", got ", t.scalar_type());
  check_storage(name, t);
  if (is_dense(t, channels_last)) return t;
  Tensor dense = allocate(sizes, type, channels_last);
  return torch::stable::copy_(dense, t);
}

// Holds optional labels for as long as a kernel reads them.
class Labels {
 public:
  Labels(const std::optional<Tensor>& labels, int64_t count) {
    if (labels) dense_ = expect("labels", *labels, {count}, ScalarType::Long);
  }
  const int64_t* data() const {
    return dense_ ? (const int64_t*)dense_->const_data_ptr() : nullptr;
  }

 private:
  std::optional<Tensor> dense_;
};

}  // namespace modegan
