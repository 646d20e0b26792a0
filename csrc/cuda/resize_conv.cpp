// The two routes of resize-conv on CUDA. Neither forms the upsampled tensor.
//   folded  nearest with zero padding: our fold, then one transposed convolution
//   taps    the rest: a 1x1 convolution to each tap's channels, then our shift and sum
// modegan/ops/resize_conv_cost.py estimates when each one beats PyTorch's own two calls.
// The convolutions are PyTorch's, so they follow its cuDNN settings, TF32 included.
#include "resize_conv.h"

#include "cuda/runtime.h"

namespace modegan {
namespace {

namespace stable = torch::stable;

Tensor in_layout(const Tensor& t, bool channels_last) {
  return expect("a result", t, sizes_of(t), t.scalar_type(), channels_last);
}

struct Convolution {
  Tensor weight;
  Sizes stride, padding;
  bool transposed;

  Tensor forward(const Tensor& x, const std::optional<Tensor>& bias) const {
    return aten("convolution", "", x, weight, bias, stride, padding, Sizes{1, 1}, transposed,
                Sizes{0, 0}, int64_t(1))[0];
  }

  std::array<Tensor, 3> backward(const Tensor& grad, const Tensor& x, bool for_x,
                                 bool for_weight) const {
    const bool wanted[] = {for_x, for_weight, false};
    return aten<3>("convolution_backward", "", grad, x, weight, std::optional<Sizes>(), stride,
                   padding, Sizes{1, 1}, transposed, Sizes{0, 0}, int64_t(1),
                   torch::headeronly::HeaderOnlyArrayRef<bool>(wanted));
  }
};

// A transposed convolution to a few channels, such as RGB, would leave tensor cores idle.
bool folds(const ResizeConv& args) {
  return !args.rows.linear && args.rows.padding == Padding::zeros && args.weight.shape.batch > 4;
}

Tensor fold(const ResizeConv& args, const Tensor& from, bool adjoint, bool channels_last) {
  const int64_t more = adjoint ? 0 : args.rows.scale - 1;
  const Tensor to =
      allocate({from.size(1), from.size(0), args.rows.taps + more, args.columns.taps + more},
               from.scalar_type(), channels_last);
  run(cuda::Fold{args.dtype, args.rows, args.columns, image_of(from), image_of(to), adjoint});
  return to;
}

Convolution folded(const ResizeProblem& problem, bool channels_last) {
  const ResizeConv& args = problem.args;
  return {fold(args, problem.weight, false, channels_last),
          Sizes(2, args.rows.scale),
          {args.rows.taps / 2, args.columns.taps / 2},
          true};
}

// Exchanges (out, in) with (tap row, tap column).
Tensor swap_taps(const Tensor& weight) {
  return stable::transpose(stable::transpose(weight, 0, 2), 1, 3);
}

Convolution by_tap(const ResizeProblem& problem) {
  const Tensor weight = in_layout(swap_taps(problem.weight), false);
  return {stable::view(weight, {-1, weight.size(3), 1, 1}), {1, 1}, {0, 0}, false};
}

// The taps' channels outnumber y's, so a large batch goes in up to four parts. Calls f(part), where
// part(t) is those samples of t.
template <class F>
void for_each_part(const ResizeProblem& problem, F f) {
  constexpr int64_t kSmall = 32 << 20;
  const Shape x = problem.args.x.shape, w = problem.args.weight.shape;
  const int64_t bytes = x.batch * x.pixels * w.batch * w.pixels * problem.x.element_size();
  const int64_t size = ceil_div(x.batch, std::min<int64_t>(ceil_div(bytes, kSmall), 4));
  for (int64_t first = 0; first < x.batch; first += size)
    f([&](Tensor t) { return stable::narrow(t, 0, first, std::min(size, x.batch - first)); });
}

}  // namespace

Tensor backend::resize_conv(const ResizeProblem& problem, const std::optional<Tensor>& bias,
                            bool channels_last) {
  const ResizeConv& args = problem.args;
  if (folds(args))
    return in_layout(folded(problem, channels_last).forward(problem.x, bias), channels_last);

  const Tensor y = allocate(problem.y_sizes, problem.type, channels_last);
  const Convolution convolution = by_tap(problem);
  const Tensor x = in_layout(problem.x, channels_last);
  for_each_part(problem, [&](auto part) {
    const Tensor taps = in_layout(convolution.forward(part(x), std::nullopt), channels_last);
    run(cuda::ShiftTaps{args.dtype, args.rows, args.columns, image_of(taps), image_of(part(y)),
                        bias ? bias->data_ptr() : nullptr, false});
  });
  return y;
}

std::array<Tensor, 3> backend::resize_conv_backward(
    const ResizeProblem& problem, const Tensor& grad,
    const std::array<ResizeGradient, 3>& gradients) {
  const auto [of_x, of_weight, of_bias] = gradients;
  const ResizeConv& args = problem.args;
  const bool channels_last = !grad.is_contiguous();
  Tensor grad_x, grad_weight, grad_bias;
  if (of_bias.wanted)
    grad_bias = stable::sum(grad, torch::headeronly::IntHeaderOnlyArrayRef{0, 2, 3});
  if (!of_x.wanted && !of_weight.wanted) return {grad_x, grad_weight, grad_bias};

  if (folds(args)) {
    const bool layout = args.x.shape.channels_last || args.weight.shape.channels_last;
    const auto results =
        folded(problem, layout).backward(grad, problem.x, of_x.wanted, of_weight.wanted);
    if (of_x.wanted) grad_x = in_layout(results[0], of_x.channels_last);
    if (of_weight.wanted)
      grad_weight = fold(args, in_layout(results[1], layout), true, of_weight.channels_last);
  } else {
    const Convolution convolution = by_tap(problem);
    std::optional<Tensor> sum;
    for_each_part(problem, [&, of_x = of_x, of_weight = of_weight](auto part) {
      const Tensor x = part(problem.x);
      const Tensor taps = allocate({x.size(0), convolution.weight.size(0), x.size(2), x.size(3)},
                                   problem.type, channels_last);
      run(cuda::ShiftTaps{args.dtype, args.rows, args.columns, image_of(taps), image_of(part(grad)),
                          nullptr, true});
      const auto results = convolution.backward(taps, x, of_x.wanted, of_weight.wanted);
      if (of_weight.wanted)
        sum = sum ? stable::subtract(stable::to(*sum, wide_type(args.dtype)), results[1], -1)
                  : results[1];
      if (!of_x.wanted) return;
      if (x.size(0) == problem.x.size(0))
        return void(grad_x = in_layout(results[0], of_x.channels_last));
      if (!grad_x.defined())
        grad_x = allocate(sizes_of(problem.x), problem.type, of_x.channels_last);
      Tensor to = part(grad_x);
      stable::copy_(to, results[0]);
    });
    if (sum) {
      grad_weight = allocate(sizes_of(problem.weight), problem.type, of_weight.channels_last);
      Tensor to = swap_taps(grad_weight);
      stable::copy_(to, stable::reshape(*sum, sizes_of(to)));
    }
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace modegan
