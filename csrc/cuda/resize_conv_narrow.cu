// Resize-conv with a 3x3 kernel and up to 4 output channels, which would leave tensor cores idle.
// It goes taps first, as on the CPU, with a tile of the intermediate in shared memory as
// [tap][pixel][out], and input channels in slices of 32.
//   forward   a thread mixes the channels of one pixel of a tile with a halo; then all gather y
//   backward  all gather a tile of the intermediate's gradient; then for each slice, a thread sums
//             one (tap, input) of the weight's gradient, and two threads share a pixel of x's
#include "cuda/resample.h"

namespace modegan::cuda {
namespace {

constexpr int kTaps = 9, kOutputs = 4, kSlice = 32;
using Outputs = Pack<float, kOutputs>;

// Missing channels are zero.
template <class T>
MODEGAN_DEVICE void load_weights(const Strided<T>& weight, int64_t first, Outputs (*slice)[kTaps]) {
  for (int i = threadIdx.x; i < kSlice * kTaps; i += blockDim.x) {
    const int64_t in = first + i / kTaps;
    slice[i / kTaps][i % kTaps] = pack_of<float, kOutputs>([&](int out) {
      return out < weight.batch && in < weight.channels ? widen(*weight.at(out, in, i % kTaps)) : 0;
    });
  }
}

constexpr int kSide = 16, kInner = kSide - 2;
static_assert(kSide * kSide == kThreads);

template <class T>
MODEGAN_SHARED int64_t tiles_in(const Strided<T>& x) {
  return ceil_div(x.height, kInner) * ceil_div(x.width, kInner);
}

template <class T, int N>
MODEGAN_KERNEL forward(Strided<T> x, Strided<T> weight, Strided<T> y, const T* bias, int scale,
                       Resampler<float> resampler) {
  __shared__ Outputs taps[kTaps][kThreads], weights[kSlice][kTaps];
  const int64_t tiles = tiles_in(x), across = ceil_div(x.width, kInner);
  for_each_task(x.batch * tiles, [&](int64_t task) {
    const int64_t n = task / tiles, top = task % tiles / across * kInner,
                  left = task % across * kInner;
    const int64_t row = top - 1 + threadIdx.x / kSide, column = left - 1 + threadIdx.x % kSide;
    const bool inside = row >= 0 && row < x.height && column >= 0 && column < x.width;
    float sums[kTaps][kOutputs] = {};
    for (int64_t first = 0; first < x.channels; first += kSlice) {
      __syncthreads();
      load_weights(weight, first, weights);
      __syncthreads();
      const int count = inside ? std::min(x.channels - first, int64_t(kSlice)) : 0;
      _Pragma("unroll 2") for (int in = 0; in < count; in += N) {
        const Pack<T, N> value = load<N>(x.at(n, first + in, row, column));
        unrolled<N * kTaps>([&](int k) {
          const Outputs w = weights[in + k / kTaps][k % kTaps];
          unrolled<kOutputs>([&](int out) { sums[k % kTaps][out] += value[k / kTaps] * w[out]; });
        });
      }
    }
    unrolled<kTaps>([&](int tap) {
      taps[tap][threadIdx.x] = pack_of<float, kOutputs>([&](int out) { return sums[tap][out]; });
    });
    __syncthreads();

    const int side = kInner * scale;
    for (int i = threadIdx.x; i < side * side; i += kThreads) {
      const int64_t y_row = top * scale + i / side, y_column = left * scale + i % side;
      if (y_row >= y.height || y_column >= y.width) continue;
      float sum[kOutputs] = {};
      for (int tap = 0; tap < kTaps; ++tap)
        resampler.for_each_term(y_row, y_column, tap / 3, tap % 3, [&](int r, int c, float factor) {
          const Outputs value = taps[tap][(r - top + 1) * kSide + (c - left + 1)];
          unrolled<kOutputs>([&](int out) { sum[out] += factor * value[out]; });
        });
      unrolled<kOutputs>([&](int out) {
        if (out < y.channels)
          narrow(sum[out] + (bias ? widen(bias[out]) : 0), *y.at(n, out, y_row, y_column));
      });
    }
  });
}

constexpr int kPixels = 128, kBackwardThreads = kTaps * kSlice;

// Part p takes every `parts`-th tile, and sums its weight gradient into sums[p][in][tap].
template <class T>
MODEGAN_KERNEL_OF(kBackwardThreads)
backward(Strided<T> x, Strided<T> weight, Strided<T> grad, Strided<T> grad_x, Outputs* sums,
         int64_t parts, Resampler<float> resampler) {
  __shared__ Outputs taps[kTaps][kPixels], weights[kSlice][kTaps];
  __shared__ float slice[kSlice][kPixels + 1];  // Padded, so that columns use every bank.
  const int64_t pixels = x.height * x.width, tiles = ceil_div(pixels, kPixels);
  const int t = threadIdx.x;
  for_each_task(parts, [&](int64_t part) {
    for (int64_t task = part; task < x.batch * tiles; task += parts) {
      const int64_t n = task / tiles, start = task % tiles * kPixels;
      const int count = std::min(pixels - start, int64_t(kPixels));
      for (int i = t; i < kTaps * kPixels; i += kBackwardThreads) {
        const int tap = i / kPixels, p = i % kPixels;
        float sum[kOutputs] = {};
        if (p < count)
          resampler.for_each_term((start + p) / x.width, (start + p) % x.width, tap / 3, tap % 3,
                                  [&](int r, int c, float factor) {
                                    unrolled<kOutputs>([&](int out) {
                                      if (out < grad.channels)
                                        sum[out] += factor * widen(*grad.at(n, out, r, c));
                                    });
                                  });
        taps[tap][p] = pack_of<float, kOutputs>([&](int out) { return sum[out]; });
      }

      for (int64_t first = 0; first < x.channels; first += kSlice) {
        // Calls f(element of the image, element of the slice), in the image's own order.
        const auto for_slice_of = [&](const Strided<T>& image, auto f) {
          for (int i = t; i < kSlice * kPixels; i += kBackwardThreads) {
            const int in = image.channels_last ? i % kSlice : i / kPixels,
                      p = image.channels_last ? i / kSlice : i % kPixels;
            if (first + in < x.channels && p < count)
              f(*image.at(n, first + in, start + p), slice[in][p]);
          }
        };
        load_weights(weight, first, weights);
        if (sums) for_slice_of(x, [](const T& from, float& to) { to = widen(from); });
        __syncthreads();
        if (const int in = t % kSlice, tap = t / kSlice; sums && first + in < x.channels) {
          float sum[kOutputs] = {};
          for (int p = 0; p < count; ++p) {
            const Outputs value = taps[tap][p];
            unrolled<kOutputs>([&](int out) { sum[out] += slice[in][p] * value[out]; });
          }
          Outputs* total = sums + (part * x.channels + first + in) * kTaps + tap;
          const Outputs before = task == part ? Outputs{} : *total;
          *total = pack_of<float, kOutputs>([&](int out) { return before[out] + sum[out]; });
        }
        __syncthreads();
        if (!grad_x.data) continue;
        if (t < 2 * kPixels) {
          Outputs own[kTaps];
          unrolled<kTaps>([&](int tap) { own[tap] = taps[tap][t % kPixels]; });
          for (int in = t / kPixels; in < kSlice; in += 2) {
            float sum = 0;
            unrolled<kTaps>([&](int tap) {
              const Outputs w = weights[in][tap];
              unrolled<kOutputs>([&](int out) { sum += own[tap][out] * w[out]; });
            });
            slice[in][t % kPixels] = sum;
          }
        }
        __syncthreads();
        for_slice_of(grad_x, [](T& to, const float& from) { narrow(from, to); });
        __syncthreads();
      }
    }
  });
}

// A block for each input channel and tap.
template <class T>
MODEGAN_KERNEL add_parts(const Outputs* sums, int64_t parts, Strided<T> grad_weight) {
  const int64_t count = grad_weight.channels * kTaps;
  for_each_task(count, [&](int64_t i) {
    float sum[kOutputs] = {};
    for (int64_t part = threadIdx.x; part < parts; part += kThreads) {
      const Outputs value = sums[part * count + i];
      unrolled<kOutputs>([&](int out) { sum[out] += value[out]; });
    }
    team_sum(sum, 1, kThreads);
    unrolled<kOutputs>([&](int out) {
      if (threadIdx.x == 0 && out < grad_weight.batch)
        narrow(sum[out], *grad_weight.at(out, i / kTaps, i % kTaps));
    });
  });
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const ResizeConv& args) {
  using namespace cuda;
  const bool packed = args.x.shape.channels_last && aligned({args.x.data});
  with_packs(args.dtype, packed, args.x.shape.channels, [&](auto element, auto width) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      const int64_t scale = args.columns.scale;
      const Strided<T> x(args.x, args.columns.size), weight(args.weight, 3),
          y(args.y, args.columns.size * scale);
      const Tables<float> tables(args.rows, args.columns, false);
      launch(forward<T, decltype(width)::value>, x.batch * tiles_in(x), kThreads, x, weight, y,
             (const T*)args.bias, int(scale), tables.resampler());
    }
  });
}

template <>
void modegan::run(const ResizeConvBackward& args) {
  using namespace cuda;
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      const int64_t width = args.columns.size,
                    tiles = args.x.shape.batch * ceil_div(args.x.shape.pixels, kPixels);
      const Strided<T> x(args.x, width), weight(args.weight, 3),
          grad(args.y, width * args.columns.scale);
      // With two tiles or more to a part, the sums are smaller than x.
      const int64_t parts = std::min<int64_t>(ceil_div(tiles, 2), 2048);
      const bool for_weight = args.grad_weight.data;
      const Workspace<Outputs> sums(for_weight ? parts * x.channels * kTaps : 0);
      const Tables<float> tables(args.rows, args.columns, true);
      launch(backward<T>, parts, kBackwardThreads, x, weight, grad, Strided<T>(args.grad_x, width),
             for_weight ? sums.data() : nullptr, parts, tables.resampler());
      if (for_weight)
        launch(add_parts<T>, x.channels * kTaps, kThreads, sums.data(), parts,
               Strided<T>(args.grad_weight, 3));
    }
  });
}
