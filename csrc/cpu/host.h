// Host code of the ops that only the CPU has. It is part of backend.cpp.
#pragma once

#include <cstring>

#include "cpu/layers.h"
#include "resize_conv.h"

namespace modegan::cpu {

// With `grad`, returns the gradient of x in place of y.
inline Tensor attention(std::optional<Tensor> grad, Tensor x, int64_t keys, bool channels_last) {
  const Sizes sizes = sizes_of(x);
  check(sizes.size() == 4 && keys > 0 && keys <= (sizes[1] - 1) / 2,
        "x must have shape (batch, more than 2 x ", keys, ", height, width), got ", sizes);
  const Sizes y_sizes{sizes[0], sizes[1] - 2 * keys, sizes[2], sizes[3]};
  const ScalarType type = x.scalar_type();
  Attention args{dtype_of("x", x), keys};
  x = expect("x", x, sizes, type, channels_last);
  if (grad) grad = expect("grad", *grad, y_sizes, type, channels_last);
  const Tensor result = allocate(grad ? sizes : y_sizes, type, channels_last);
  args.x = image_of(x), args.y = image_of(grad.value_or(result));
  if (grad) args.grad_x = image_of(result);
  if (x.numel() > 0) run(args);
  return result;
}

inline Tensor attention_forward(Tensor x, int64_t keys, bool channels_last) {
  return attention({}, x, keys, channels_last);
}

inline Tensor attention_backward(Tensor grad, Tensor x, int64_t keys, bool channels_last) {
  return attention(grad, x, keys, channels_last);
}

// Makes the tensors dense, and returns the arguments that both directions have.
inline ClassBatchNorm batch_norm_of(Tensor& x, Tensor& weight, Tensor& bias, Tensor& labels,
                                    double eps, bool channels_last) {
  const Sizes sizes = sizes_of(x);
  check(sizes.size() == 4 && x.numel() > 0,
        "x must have shape (batch, channels, height, width) and not be empty, got ", sizes);
  const DType dtype = dtype_of("x", x);
  const int64_t classes = weight.defined() && weight.dim() ? weight.size(0) : 1;
  x = expect("x", x, sizes, x.scalar_type(), channels_last);
  weight = expect("weight", weight, {classes, sizes[1]}, wide_type(dtype));
  bias = expect("bias", bias, {classes, sizes[1]}, wide_type(dtype));
  labels = expect("labels", labels, {sizes[0]}, ScalarType::Long);
  const auto* rows = (const int64_t*)labels.const_data_ptr();
  for (int64_t n = 0; n < sizes[0]; ++n)
    check(rows[n] >= 0 && rows[n] < classes, "labels must be 0 to ", classes - 1, ", got ",
          rows[n]);
  const Shape shape = shape_of(sizes, channels_last);
  return {dtype, shape, eps, rows, x.data_ptr(), weight.data_ptr(), bias.data_ptr()};
}

inline std::tuple<Tensor, Tensor> batch_norm_forward(Tensor x, Tensor weight, Tensor bias,
                                                     Tensor labels, double eps,
                                                     bool channels_last) {
  ClassBatchNorm args = batch_norm_of(x, weight, bias, labels, eps, channels_last);
  const Tensor y = allocate(sizes_of(x), x.scalar_type(), channels_last);
  const Tensor moments = allocate({2, args.shape.channels}, weight.scalar_type());
  args.y = y.data_ptr(), args.moments = moments.data_ptr();
  run(args);
  return {y, moments};
}

inline std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(Tensor grad, Tensor moments, Tensor x,
                                                              Tensor weight, Tensor bias,
                                                              Tensor labels, double eps,
                                                              bool channels_last) {
  ClassBatchNorm args = batch_norm_of(x, weight, bias, labels, eps, channels_last);
  grad = expect("grad", grad, sizes_of(x), x.scalar_type(), channels_last);
  moments = expect("moments", moments, {2, args.shape.channels}, weight.scalar_type());
  const Tensor grad_x = allocate(sizes_of(x), x.scalar_type(), channels_last);
  const Tensor grad_weight = allocate(sizes_of(weight), weight.scalar_type());
  const Tensor grad_bias = allocate(sizes_of(weight), weight.scalar_type());
  args.y = grad.data_ptr(), args.moments = moments.data_ptr(), args.grad_x = grad_x.data_ptr();
  args.grad_weight = grad_weight.data_ptr(), args.grad_bias = grad_bias.data_ptr();
  for (void* sums : {args.grad_weight, args.grad_bias})
    std::memset(sums, 0, weight.numel() * weight.element_size());
  run(args);
  return {grad_x, grad_weight, grad_bias};
}

inline void implement_cpu_ops(StableLibrary& library) {
  library.impl("attention", TORCH_BOX(&attention_forward));
  library.impl("attention_backward", TORCH_BOX(&attention_backward));
  library.impl("class_batch_norm", TORCH_BOX(&batch_norm_forward));
  library.impl("class_batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}

}  // namespace modegan::cpu
