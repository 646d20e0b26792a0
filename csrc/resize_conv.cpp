// Schemas and host code of resize-conv. The kernels read every tensor in the layout that it has.
#include "tensors.h"

namespace modegan {
namespace {

struct Options {
  int64_t scale;
  bool bilinear, align_corners;
  int64_t padding;
};

// Checks the arguments, and holds dense tensors for as long as a kernel reads them.
class Problem {
 public:
  Problem(const Tensor& x, const Tensor& weight, Options options) : type_(x.scalar_type()) {
    const Sizes in = sizes_of(x), w = sizes_of(weight);
    check(in.size() == 4 && in[1] * in[2] * in[3] > 0,
          "x must have shape (batch, channels, height, width), got ", in);
    check(w.size() == 4 && w[0] > 0 && w[2] % 2 && w[3] % 2,
          "weight must have 4 dimensions and an odd kernel, got shape ", w);
    check(options.scale >= 1 && options.scale <= 8, "scale must be 1 to 8, got ", options.scale);
    check(options.padding >= 0 && options.padding <= 2, "padding must be 0 to 2, got ",
          options.padding);
    y_sizes = {in[0], w[0], in[2] * options.scale, in[3] * options.scale};
    const auto axis = [&](int d) {
      check(Padding(options.padding) != Padding::reflect || w[d] / 2 < y_sizes[d],
            "cannot reflect ", w[d] / 2, " pixels in a side of ", y_sizes[d]);
      return Axis{in[d],
                  w[d],
                  options.scale,
                  options.bilinear,
                  options.align_corners,
                  Padding(options.padding)};
    };
    args = {dtype_of("x", x),
            axis(2),
            axis(3),
            read("x", x, in),
            read("weight", weight, {w[0], in[1], w[2], w[3]}),
            {},
            nullptr};
  }

  Image read(const char* name, const Tensor& t, const Sizes& sizes) {
    const bool channels_last = t.dim() == 4 && !t.is_contiguous() && t.stride(1) == 1;
    held_.push_back(expect(name, t, sizes, type_, channels_last));
    return {const_cast<void*>(held_.back().const_data_ptr()), shape_of(sizes, channels_last)};
  }

  // An output that is not wanted is an empty tensor and a null buffer.
  std::pair<Tensor, Image> output(const Sizes& sizes, bool channels_last,
                                  bool wanted = true) const {
    const Tensor t = allocate(wanted ? sizes : Sizes{0}, type_, channels_last);
    return {t, {wanted ? t.mutable_data_ptr() : nullptr, shape_of(sizes, channels_last)}};
  }

  ResizeConv args;
  Sizes y_sizes;

 private:
  ScalarType type_;
  Tensors held_;
};

Tensor resize_conv2d(Tensor x, Tensor weight, std::optional<Tensor> bias, int64_t scale,
                     bool bilinear, bool align_corners, int64_t padding, bool channels_last) {
  Problem problem(x, weight, {scale, bilinear, align_corners, padding});
  if (bias) problem.args.bias = problem.read("bias", *bias, {weight.size(0)}).data;
  const auto [y, image] = problem.output(problem.y_sizes, channels_last);
  problem.args.y = image;
  if (y.numel() > 0) cpu::run(problem.args);
  return y;
}

std::tuple<Tensor, Tensor, Tensor> resize_conv2d_backward(Tensor grad, Tensor x, Tensor weight,
                                                          int64_t scale, bool bilinear,
                                                          bool align_corners, int64_t padding,
                                                          bool x_channels_last,
                                                          bool weight_channels_last, bool for_x,
                                                          bool for_weight, bool for_bias) {
  Problem problem(x, weight, {scale, bilinear, align_corners, padding});
  problem.args.y = problem.read("grad", grad, problem.y_sizes);
  auto [grad_x, x_image] = problem.output(sizes_of(x), x_channels_last, for_x);
  auto [grad_weight, weight_image] =
      problem.output(sizes_of(weight), weight_channels_last, for_weight);
  auto [grad_bias, bias_image] = problem.output({weight.size(0)}, false, for_bias);
  if (grad.numel() > 0) {
    cpu::run(ResizeConvBackward{problem.args, x_image, weight_image, bias_image.data});
  } else {
    torch::stable::zero_(grad_weight);
    torch::stable::zero_(grad_bias);
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(modegan, m) {
  m.def(
      "resize_conv2d(Tensor x, Tensor weight, Tensor? bias, int scale, bool bilinear, bool "
      "align_corners, int padding, bool channels_last) -> Tensor");
  m.def(
      "resize_conv2d_backward(Tensor grad, Tensor x, Tensor weight, int scale, bool bilinear, bool "
      "align_corners, int padding, bool x_channels_last, bool weight_channels_last, bool for_x, "
      "bool for_weight, bool for_bias) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(modegan, CPU, m) {
  m.impl("resize_conv2d", TORCH_BOX(&resize_conv2d));
  m.impl("resize_conv2d_backward", TORCH_BOX(&resize_conv2d_backward));
}

}  // namespace modegan
