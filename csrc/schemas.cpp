// The operators. A `channels_last` argument names the layout in which an op returns its results.
#include <torch/csrc/stable/library.h>

#include <string>

STABLE_TORCH_LIBRARY_FRAGMENT(modegan, m) {
  const auto define = [&](const std::string& schema) { m.def(schema.c_str()); };

  const auto layer = [&](const std::string& name, const std::string& options) {
    const std::string rest = "Tensor x, " + options + ", bool channels_last) -> ";
    define(name + "(" + rest + "Tensor");
    define(name + "_backward(Tensor grad, " + rest + "Tensor");
    define(name + "_double_backward(Tensor grad_grad, Tensor grad, " + rest + "(Tensor, Tensor)");
  };
  layer("pixel_norm", "float eps, float negative_slope");
  layer("minibatch_stddev", "Tensor? labels, int group_size, float eps");

  // The loss returns the distances too, for its backward.
  const std::string draws =
      "Tensor[] fakes, Tensor[] latents, float eps, bool per_condition, bool channels_last) -> ";
  define("mode_seeking(" + draws + "(Tensor, Tensor)");
  define("mode_seeking_backward(Tensor grad, Tensor distances, " + draws + "Tensor[]");

  const std::string resize = "int scale, bool bilinear, bool align_corners, int padding, ";
  define("resize_conv2d(Tensor x, Tensor weight, Tensor? bias, " + resize +
         "bool channels_last) -> Tensor");
  define("resize_conv2d_backward(Tensor grad, Tensor x, Tensor weight, " + resize +
         "bool x_channels_last, bool weight_channels_last, bool for_x, bool for_weight, bool "
         "for_bias) -> (Tensor, Tensor, Tensor)");

  // Only the CPU has these. The norm returns the batch's mean and variance too.
  define("attention(Tensor x, int keys, bool channels_last) -> Tensor");
  define("attention_backward(Tensor grad, Tensor x, int keys, bool channels_last) -> Tensor");
  const std::string norm =
      "Tensor x, Tensor weight, Tensor bias, Tensor labels, float eps, bool channels_last)";
  define("class_batch_norm(" + norm + " -> (Tensor, Tensor)");
  define("class_batch_norm_backward(Tensor grad, Tensor moments, " + norm +
         " -> (Tensor, Tensor, Tensor)");
}
