// The host code in this folder is compiled into each library. This is where it meets the backend,
// along with run() in args.h.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "args.h"

namespace modegan {

using torch::stable::Tensor;
using torch::stable::detail::StableLibrary;

void implement_layers(StableLibrary& library);
void implement_losses(StableLibrary& library);
void implement_resize_conv(StableLibrary& library);

// A backend calls this with its dispatch key.
inline void implement_ops(StableLibrary& library) {
  implement_layers(library);
  implement_losses(library);
  implement_resize_conv(library);
}

class ResizeProblem;

struct ResizeGradient {
  bool wanted, channels_last;
};

namespace backend {

// Makes t's device the current one, for as long as the result lives.
[[nodiscard]] std::shared_ptr<void> enter(const Tensor& t);
bool is_on_current_device(const Tensor& t);
Tensor empty(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides, int32_t dtype);

// These take tensors, so that a backend can hand parts of the work to PyTorch.
Tensor resize_conv(const ResizeProblem& problem, const std::optional<Tensor>& bias,
                   bool channels_last);
// Gradients of x, the weight and the bias. Those that are not wanted may be anything.
std::array<Tensor, 3> resize_conv_backward(const ResizeProblem& problem, const Tensor& grad,
                                           const std::array<ResizeGradient, 3>& gradients);

}  // namespace backend
}  // namespace modegan
