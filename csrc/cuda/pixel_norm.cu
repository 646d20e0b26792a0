// LeakyReLU + pixel norm and its two derivatives. A team of threads shares the channels of one
// unit. Channels-last, a unit is a pixel, packs run along its channels, and the team's threads are
// adjacent. Otherwise a unit is a pack of pixels, and adjacent threads take adjacent units. A
// thread keeps its first packs in registers between the two passes, and reads any others again.
#include "cuda/device.h"

namespace modegan::cuda {
namespace {

// Fewer where there are more inputs or more elements to a pack, which need the registers.
template <int Order, int N>
constexpr int kHeldPacks = Order == 0 ? 4 : (Order == 1 ? 4 : 2) / (N == 8 ? 2 : 1);

template <class T, int Order, int N, bool Last>
MODEGAN_KERNEL_FITTING(sizeof(T) < 8 ? 2 : 1)
pixel_norm(Derivative args, PixelNormFormula<Order, Wide<T>> formula, int team) {
  using A = Wide<T>;
  using Formula = PixelNormFormula<Order, A>;
  constexpr int kHeld = kHeldPacks<Order, N>;
  constexpr int kInputs = Formula::kInputs, kSums = Formula::kSums, kPixels = Last ? 1 : N;
  const int64_t channels = args.shape.channels, pixels = args.shape.pixels;
  const int64_t units = args.shape.batch * pixels / kPixels, stride = Last ? N : pixels;
  const int teams = kThreads / team, member = Last ? threadIdx.x % team : threadIdx.x / teams;

  for_each_task(ceil_div(units, teams), [&](int64_t task) {
    const int64_t unit = task * teams + (Last ? threadIdx.x / team : threadIdx.x % teams);
    const int64_t steps = unit >= units ? 0
                          : Last        ? channels / N
                                        : channels,
                  pixel = unit * kPixels;
    const int64_t base =
        Last ? pixel * channels : pixel / pixels * pixels * channels + pixel % pixels;
    A sums[kPixels * kSums] = {};

    const auto read = [&](int64_t step, Pack<T, N>* packs) {
      unrolled<kInputs>(
          [&](int k) { packs[k] = load<N>((const T*)args.inputs[k] + base + step * stride); });
    };
    const auto add = [&](const Pack<T, N>* packs) {
      unrolled<N>([&](int i) {
        A in[kInputs];
        unrolled<kInputs>([&](int k) { in[k] = packs[k][i]; });
        formula.add(in, sums + i % kPixels * kSums);
      });
    };
    const auto write = [&](int64_t step, const Pack<T, N>* packs) {
      unrolled<Formula::kOutputs>([&](int output) {
        store<N>((T*)args.outputs[output] + base + step * stride, [&](int i) {
          A in[kInputs], out[Formula::kOutputs];
          unrolled<kInputs>([&](int k) { in[k] = packs[k][i]; });
          formula.apply(in, sums + i % kPixels * kSums, out);
          return out[output];
        });
      });
    };

    Pack<T, N> held[kHeld][kInputs] = {}, more[kInputs];  // Zeros add nothing to the sums.
    unrolled<kHeld>([&](int h) {
      if (member + h * team < steps) read(member + h * team, held[h]);
    });
    unrolled<kHeld>([&](int h) { add(held[h]); });
    for (int64_t step = member + kHeld * team; step < steps; step += team)
      read(step, more), add(more);

    team_sum(sums, Last ? 1 : teams, Last ? team : kThreads);
    unrolled<kPixels>([&](int p) { formula.finish(sums + p * kSums, SquareRoot{}); });

    unrolled<kHeld>([&](int h) {
      if (member + h * team < steps) write(member + h * team, held[h]);
    });
    for (int64_t step = member + kHeld * team; step < steps; step += team)
      read(step, more), write(step, more);
  });
}

template <class T, int Order, int N>
void normalize(const PixelNorm& args, bool last) {
  using A = Wide<T>;
  constexpr int kHeld = kHeldPacks<Order, N>;
  const Shape shape = args.shape;
  const PixelNormFormula<Order, A> formula{A(args.eps), A(args.negative_slope),
                                           A(1) / shape.channels};
  // Either way, adjacent threads cover 64 adjacent bytes or more.
  const int64_t steps = last ? shape.channels / N : shape.channels;
  const int team =
      last ? std::max(power_of_two(ceil_div(steps, kHeld), kThreads), power_of_two(steps, 4))
           : power_of_two(ceil_div(steps, kHeld), N > 1 ? 64 : 8);
  const int64_t units = shape.batch * shape.pixels / (last ? 1 : N);
  launch(last ? pixel_norm<T, Order, N, true> : pixel_norm<T, Order, N, false>,
         ceil_div(units, kThreads / team), kThreads, Derivative(args), formula, team);
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const PixelNorm& args) {
  const bool last = args.shape.channels_last || args.shape.pixels == 1;
  cuda::with_packs(
      args.dtype, cuda::aligned(args), last ? args.shape.channels : args.shape.pixels,
      [&](auto element, auto width) {
        with_constant<0, 2>(args.order, [&](auto order) {
          cuda::normalize<decltype(element), decltype(order)::value, decltype(width)::value>(args,
                                                                                             last);
        });
      });
}
