// Host code of resize-conv.
#include "resize_conv.h"

namespace modegan {

ResizeProblem::ResizeProblem(const Tensor& given_x, const Tensor& given_weight, int64_t scale,
                             bool bilinear, bool align_corners, int64_t padding) {
  const Sizes in = sizes_of(given_x), w = sizes_of(given_weight);
  check(in.size() == 4 && in[1] && in[2] && in[3],
        "x must have shape (batch, channels, height, width), got ", in);
  check(w.size() == 4 && w[0] > 0 && w[2] % 2 && w[3] % 2,
        "weight must have 4 dimensions and an odd kernel, got shape ", w);
  check(scale >= 1 && scale <= 8, "scale must be 1 to 8, got ", scale);
  check(padding >= 0 && padding <= 2, "padding must be 0 to 2, got ", padding);
  const auto axis = [&](int d) {
    check(in[d] <= INT32_MAX / scale, "a side of the output must be under 2^31, got ", in[d], " x ",
          scale);
    check(Padding(padding) != Padding::reflect || w[d] / 2 < in[d] * scale, "cannot reflect ",
          w[d] / 2, " pixels in a side of ", in[d] * scale);
    return Axis{in[d], w[d], scale, bilinear, align_corners, Padding(padding)};
  };
  const Axis rows = axis(2), columns = axis(3);  // Before anything is copied.
  type = given_x.scalar_type();
  x = dense("x", given_x, in);
  weight = dense("weight", given_weight, {w[0], in[1], w[2], w[3]});
  args = {dtype_of("x", x), rows, columns, image_of(x), image_of(weight), {}, nullptr};
  y_sizes = {in[0], w[0], in[2] * scale, in[3] * scale};
}

Tensor ResizeProblem::dense(const char* name, const Tensor& t, const Sizes& sizes) const {
  return expect(name, t, sizes, type, t.dim() == 4 && !t.is_contiguous() && t.stride(1) == 1);
}

namespace {

Tensor resize_conv2d(Tensor x, Tensor weight, std::optional<Tensor> bias, int64_t scale,
                     bool bilinear, bool align_corners, int64_t padding, bool channels_last) {
  const auto device = backend::enter(x);
  const ResizeProblem problem(x, weight, scale, bilinear, align_corners, padding);
  if (bias) bias = problem.dense("bias", *bias, {weight.size(0)});
  if (x.numel() == 0) return allocate(problem.y_sizes, problem.type, channels_last);
  return backend::resize_conv(problem, bias, channels_last);
}

// A gradient that is not wanted is an empty tensor.
std::tuple<Tensor, Tensor, Tensor> resize_conv2d_backward(Tensor grad, Tensor x, Tensor weight,
                                                          int64_t scale, bool bilinear,
                                                          bool align_corners, int64_t padding,
                                                          bool x_channels_last,
                                                          bool weight_channels_last, bool for_x,
                                                          bool for_weight, bool for_bias) {
  const auto device = backend::enter(x);
  const ResizeProblem problem(x, weight, scale, bilinear, align_corners, padding);
  grad = problem.dense("grad", grad, problem.y_sizes);
  const std::array<ResizeGradient, 3> gradients{
      {{for_x, x_channels_last}, {for_weight, weight_channels_last}, {for_bias, false}}};
  const Sizes sizes[] = {sizes_of(x), sizes_of(weight), {weight.size(0)}};
  std::array<Tensor, 3> results;
  if (x.numel() > 0) results = backend::resize_conv_backward(problem, grad, gradients);
  for (int i = 0; i < 3; ++i) {
    if (!gradients[i].wanted) {
      results[i] = allocate({0}, problem.type);
    } else if (x.numel() == 0) {
      results[i] = allocate(sizes[i], problem.type, gradients[i].channels_last);
      torch::stable::zero_(results[i]);
    }
  }
  return {results[0], results[1], results[2]};
}

}  // namespace

void implement_resize_conv(StableLibrary& library) {
  library.impl("resize_conv2d", TORCH_BOX(&resize_conv2d));
  library.impl("resize_conv2d_backward", TORCH_BOX(&resize_conv2d_backward));
}

}  // namespace modegan
