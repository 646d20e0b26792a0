// The arithmetic of the ops, which the CPU and CUDA kernels share.
// V is a float, a double, or a SIMD vector of either.
#pragma once

#include <cmath>

#include "args.h"

#ifdef __CUDACC__
#define MODEGAN_SHARED __host__ __device__ __forceinline__
#else
#define MODEGAN_SHARED inline __attribute__((always_inline))
#endif

namespace modegan {

// Pixel norm of a = leaky_relu(x), and its derivatives: add() over a pixel's channels, finish()
// once, then apply() to each channel. `in` and `out` are ordered as in Derivative.
template <int Order, class A>
struct PixelNormFormula {
  static constexpr int kInputs = Order + 1, kSums = 1 << Order, kOutputs = Order == 2 ? 2 : 1;
  A eps, slope, per_channel;

  template <class V>
  MODEGAN_SHARED V gate(V x, V value) const {
    return x > 0 ? value : value * slope;
  }

  template <class V>
  MODEGAN_SHARED void add(const V* in, V* sums) const {
    const V a = gate(in[0], in[0]);
    sums[0] += a * a;
    if constexpr (Order >= 1) sums[1] += in[1] * a;
    if constexpr (Order == 2) {
      const V u = gate(in[0], in[2]);
      sums[2] += u * a;
      sums[3] += u * in[1];
    }
  }

  template <class V, class Sqrt>
  MODEGAN_SHARED void finish(V* sums, Sqrt sqrt) const {
    const V inverse_square = 1 / (sums[0] * per_channel + eps);
    sums[0] = sqrt(inverse_square);
    for (int k = 1; k < kSums; ++k) sums[k] *= inverse_square * per_channel;
    if constexpr (Order == 2) sums[3] -= 3 * sums[1] * sums[2];
  }

  template <class V>
  MODEGAN_SHARED void apply(const V* in, const V* sums, V* out) const {
    const V a = gate(in[0], in[0]);
    if constexpr (Order == 0) out[0] = sums[0] * a;
    if constexpr (Order == 1) out[0] = gate(in[0], sums[0] * (in[1] - a * sums[1]));
    if constexpr (Order == 2) {
      const V u = gate(in[0], in[2]);
      out[0] = gate(in[0], -sums[0] * (a * sums[3] + u * sums[1] + in[1] * sums[2]));
      out[1] = sums[0] * (u - a * sums[2]);
    }
  }
};

// Minibatch stddev and its derivatives, for one feature of a group: add() over its members,
// finish() once, then apply() to each member. With d = x - mean, s = sqrt(mean(d^2) + eps),
// n members and F features:
//   order 0  the new channel is the sum over features of s / F
//   order 1  grad_x = grad_y + c d / s, where c = (grad_y summed over the new channel) / (n F)
//   order 2  for a cotangent v: grad_x = c (v - mean(v) - d mean(v d) / s^2) / s, and grad_grad_y
//            is v with the new channel the sum over features of mean(v d) / (s F)
template <int Order, class A>
struct StdDevFormula {
  static constexpr int kSums = Order == 2 ? 3 : 1;
  A per_member, eps, c;

  // `sum` adds up x - origin. With the first member as origin, an offset costs no precision.
  template <class V>
  MODEGAN_SHARED V deviation(V x, V origin, V sum) const {
    return x - origin - sum * per_member;
  }

  template <class V>
  MODEGAN_SHARED void add(V d, V v, V* sums) const {
    sums[0] += d * d;
    if constexpr (Order == 2) sums[1] += v, sums[2] += v * d;
  }

  // Returns this feature's part of the new channel, times F.
  template <class V, class Sqrt>
  MODEGAN_SHARED V finish(V* sums, Sqrt sqrt) const {
    const V s = sqrt(sums[0] * per_member + eps);
    if constexpr (Order >= 1) sums[0] = 1 / s;
    if constexpr (Order == 2)
      return sums[2] *= per_member * sums[0];
    else
      return s;
  }

  // `other` is grad_y at order 1, and v at order 2.
  template <class V>
  MODEGAN_SHARED V apply(V d, V other, const V* sums) const {
    if constexpr (Order == 2)
      return c * sums[0] * (other - sums[1] * per_member - d * sums[0] * sums[2]);
    else
      return other + c * (d * sums[0]);
  }
};

// slope times the derivative of |x - y| by x. A NaN slope stays NaN.
template <class V>
MODEGAN_SHARED V distance_gradient(V x, V y, V slope) {
  return x > y ? slope : x < y ? -slope : slope * 0;
}

// The mode-seeking loss of one condition, or of all of them pooled. Calls on_slope(i, slope) with
// its derivative by the summed absolute difference of each [pair][condition] that it covers.
template <class A, class F>
MODEGAN_SHARED double seeking_loss(const DrawPairs& args, int64_t condition, F on_slope) {
  constexpr double kThreshold = 0.01;  // Below it, 1 / t goes on as its tangent.
  const int64_t batch = args.fakes.batch, count = args.pairs() * batch;
  const int64_t pooled = args.per_condition ? 1 : batch;
  const A *images = (const A*)args.distances, *latents = images + count;
  // NaN counts as a signal, so that it reaches the loss.
  const auto has_signal = [&](int64_t i) { return !(latents[i] <= A(args.eps)); };
  int64_t live_pairs = 0;
  for (int64_t first = condition; first < count; first += batch) {
    bool live = false;
    for (int64_t i = first; i < first + pooled; ++i) live |= has_signal(i);
    live_pairs += live;
  }
  double loss = 0;
  for (int64_t first = condition; first < count; first += batch) {
    double image = 0, latent = 0, slope = 0;
    for (int64_t i = first; i < first + pooled; ++i)
      if (has_signal(i)) image += images[i], latent += latents[i];
    if (latent != 0) {
      const double t = image / latent + args.eps, at = t < kThreshold ? kThreshold : t;
      loss += (2 - t / at) / (at * live_pairs);
      slope = -1 / (at * at * latent * live_pairs * args.fakes.features);
    }
    for (int64_t i = first; i < first + pooled; ++i) on_slope(i, has_signal(i) ? slope : 0);
  }
  return loss;
}

// Calls f(input, weight) for each input position that one tap reads for one output position.
template <class F>
MODEGAN_SHARED void for_each_source(const Axis& axis, int64_t output, int64_t tap, F f) {
  const int64_t last = axis.size * axis.scale - 1;
  int64_t at = output + tap - axis.taps / 2;
  if (at < 0 || at > last) {
    if (axis.padding == Padding::zeros) return;
    const int64_t edge = at < 0 ? 0 : last;
    at = axis.padding == Padding::reflect ? 2 * edge - at : edge;
  }
  if (!axis.linear || axis.size == 1) return f(at / axis.scale, 1.0);
  // The position is an exact fraction, so that no rounding moves it to another pixel.
  const int64_t above = axis.align_corners ? at * (axis.size - 1) : 2 * at + 1 - axis.scale;
  const int64_t below = axis.align_corners ? last : 2 * axis.scale;
  const int64_t low = above / below, rest = above % below;
  if (rest <= 0 || low == axis.size - 1) return f(low, 1.0);
  f(low, double(below - rest) / below);
  f(low + 1, double(rest) / below);
}

}  // namespace modegan
