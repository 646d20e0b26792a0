// Host code of pixel norm and minibatch stddev.
#include "tensors.h"

namespace modegan {
namespace {

// Runs the derivative whose order the number of inputs gives. See Derivative for their meaning.
template <class Args>
Tensors derive(Args args, Tensors inputs, int64_t new_channels, bool channels_last) {
  const Tensor x = inputs[0];
  const Sizes x_sizes = sizes_of(x);
  check(x_sizes.size() >= 2, "x must have shape (batch, channels, ...), got ", x_sizes);
  check(x_sizes[1] < INT64_MAX, "shape ", x_sizes, " is too large");
  Sizes y_sizes = x_sizes;
  y_sizes[1] += new_channels;
  args.order = inputs.size() - 1;
  args.dtype = dtype_of("x", x);
  const char* names[] = {"x", "grad", "grad_grad"};
  for (int i = 0; i <= args.order; ++i) {
    inputs[i] =
        expect(names[i], inputs[i], i == 1 ? y_sizes : x_sizes, x.scalar_type(), channels_last);
    args.inputs[i] = inputs[i].const_data_ptr();
  }
  args.shape = shape_of(x_sizes, channels_last);  // Now known not to overflow.
  Tensors outputs;
  if (args.order != 0) outputs.push_back(allocate(x_sizes, x.scalar_type(), channels_last));
  if (args.order != 1) outputs.push_back(allocate(y_sizes, x.scalar_type(), channels_last));
  for (size_t i = 0; i < outputs.size(); ++i) args.outputs[i] = outputs[i].mutable_data_ptr();
  if (x.numel() > 0) run(args);
  return outputs;
}

Tensors pixel_norm_of(const Tensors& inputs, double eps, double slope, bool channels_last) {
  const auto device = backend::enter(inputs[0]);
  return derive(PixelNorm{{}, eps, slope}, inputs, 0, channels_last);
}

Tensors stddev_of(const Tensors& inputs, const std::optional<Tensor>& labels, int64_t group_size,
                  double eps, bool channels_last) {
  const auto device = backend::enter(inputs[0]);
  const Sizes sizes = sizes_of(inputs[0]);
  check(sizes.size() >= 2 && sizes[1] > 0, "x must have shape (batch, channels > 0, ...), got ",
        sizes);
  check(group_size >= 0, "group_size must not be negative, got ", group_size);
  const Labels dense(labels, sizes[0]);
  return derive(MinibatchStdDev{{}, dense.data(), group_size ? group_size : sizes[0], eps}, inputs,
                1, channels_last);
}

// Turns a function of a list of inputs into the three ops, whose options follow their tensors.
template <auto Function, class... Options>
struct Orders {
  static Tensor forward(Tensor x, Options... options) { return Function({x}, options...)[0]; }

  static Tensor backward(Tensor grad, Tensor x, Options... options) {
    return Function({x, grad}, options...)[0];
  }

  static std::tuple<Tensor, Tensor> double_backward(Tensor grad_grad, Tensor grad, Tensor x,
                                                    Options... options) {
    const Tensors outputs = Function({x, grad, grad_grad}, options...);
    return {outputs[1], outputs[0]};
  }

  static void implement(StableLibrary& library, const std::string& name) {
    library.impl(name.c_str(), TORCH_BOX(&forward));
    library.impl((name + "_backward").c_str(), TORCH_BOX(&backward));
    library.impl((name + "_double_backward").c_str(), TORCH_BOX(&double_backward));
  }
};

}  // namespace

void implement_layers(StableLibrary& library) {
  Orders<pixel_norm_of, double, double, bool>::implement(library, "pixel_norm");
  Orders<stddev_of, std::optional<Tensor>, int64_t, double, bool>::implement(library,
                                                                             "minibatch_stddev");
}

}  // namespace modegan
