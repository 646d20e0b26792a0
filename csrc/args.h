// What the host code passes to the kernels: plain structs over dense, checked, non-empty buffers.
#pragma once

#include <cstdint>
#include <type_traits>

namespace modegan {

// Runs the kernels of the backend that this library was built with.
template <class Args>
void run(const Args& args);

enum class DType { float32, float64, bfloat16, float16 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which arithmetic on T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls f with a value of the type that `dtype` names.
template <class F>
void with_dtype(DType dtype, F f) {
  switch (dtype) {
    case DType::float32:
      return f(float{});
    case DType::float64:
      return f(double{});
    case DType::bfloat16:
      return f(BFloat16{});
    case DType::float16:
      return f(Float16{});
  }
}

// The same for the type in which arithmetic on `dtype` is done.
template <class F>
void with_wide_type(DType dtype, F f) {
  dtype == DType::float64 ? f(double{}) : f(float{});
}

// Calls f with `value`, which lies in [Low, High], as a compile-time constant.
template <int Low, int High, class F>
void with_constant(int64_t value, F f) {
  if constexpr (Low < High) {
    if (value < High) return with_constant<Low, High - 1>(value, f);
  }
  f(std::integral_constant<int, High>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Stored as [batch][channels][pixels], or as [batch][pixels][channels].
struct Shape {
  int64_t batch, channels, pixels;
  bool channels_last;
};

// A function of x (order 0), its backward (1), or the backward of its backward (2).
//   order  inputs                     outputs
//   0      x                          y
//   1      x, grad_y                  grad_x
//   2      x, grad_y, grad_grad_x     grad_x, grad_grad_y
struct Derivative {
  int order;
  DType dtype;
  Shape shape;  // Of x.
  const void* inputs[3];
  void* outputs[2];
};

struct PixelNorm : Derivative {
  double eps, negative_slope;
};

// y has one more channel than x.
struct MinibatchStdDev : Derivative {
  const int64_t* labels;  // Null: runs of group_size samples, the last with the remainder too.
  int64_t group_size;
  double eps;
};

// Held by value, because that is how a CUDA kernel gets them without a copy to the device.
constexpr int kMostDraws = 64;
struct Buffers {
  void* at[kMostDraws];
};

// `count` buffers of [batch][features].
struct Draws {
  DType dtype;
  int64_t count, batch, features;
  Buffers data;
};

// Pairs of draws come in the order (0, 1), (0, 2), ..., (1, 2), ...
struct DrawPairs {
  Draws fakes;
  double eps;
  bool per_condition;
  void* distances;  // Wide: mean absolute differences, [fakes, latents][pairs][batch].

  constexpr int64_t pairs() const { return fakes.count * (fakes.count - 1) / 2; }
  constexpr int64_t pair(int64_t i, int64_t j) const {
    const int64_t low = i < j ? i : j;
    return low * (2 * fakes.count - low - 1) / 2 + (i + j - 2 * low) - 1;
  }
};

struct ModeSeeking : DrawPairs {
  Draws latents;
  void* loss;  // Wide: [batch] or one number.
};

struct ModeSeekingBackward : DrawPairs {
  const void* grad;
  Buffers grad_fakes;
};

enum class Padding { zeros, reflect, replicate };

// One spatial axis of a resize-conv. `size` is the input's; `taps` is odd.
struct Axis {
  int64_t size, taps, scale;
  bool linear, align_corners;
  Padding padding;

  // How far the inputs of an output position can lie from its own, output / scale.
  constexpr int64_t reach() const { return ceil_div(taps / 2 + (linear ? scale - 1 : 0), scale); }
};

// The buffers of a resize-conv each have their own layout. Weights are a batch of `out_channels`
// images of `in_channels` channels, with a pixel for each tap.
struct Image {
  void* data;
  Shape shape;
};

struct ResizeConv {
  DType dtype;
  Axis rows, columns;
  Image x, weight, y;
  void* bias;  // May be null.
};

// Reads the gradient of y from `y`. A null gradient is not computed.
struct ResizeConvBackward : ResizeConv {
  Image grad_x, grad_weight;
  void* grad_bias;
};

}  // namespace modegan
