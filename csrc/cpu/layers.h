// The arguments of the kernels that only the CPU has. They follow the rules of args.h.
#pragma once

#include "args.h"

namespace modegan::cpu {

// Each pixel of x holds a query and a key of `keys` channels, and then a value.
struct Attention {
  DType dtype;
  int64_t keys;
  Image x, y;
  Image grad_x;  // If it is not null, the pass is backward, and reads the gradient of y from `y`.
};

// Batch norm in training, with a weight and a bias for each class. Parameters are wide.
struct ClassBatchNorm {
  DType dtype;
  Shape shape;
  double eps;
  const int64_t* labels;
  void *x, *weight, *bias, *y;
  void* moments;  // [mean, biased variance][channels]. The forward pass writes them.
  // If grad_x is not null, the pass is backward, and reads the gradient of y from `y`. It adds
  // to the parameters' gradients.
  void *grad_x, *grad_weight, *grad_bias;
};

}  // namespace modegan::cpu
