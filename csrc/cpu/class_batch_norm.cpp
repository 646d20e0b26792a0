// Batch norm with a weight and a bias for each class. Both directions make two passes: sums over
// the pixels of each sample and channel, then outputs. Channels-last, vectors run along the
// channels of a few pixels at a time. Otherwise they run along the pixels of one channel.
#include <vector>

#include "cpu/layers.h"
#include "cpu/matrix.h"

namespace modegan::cpu {
namespace {

// With d = x - centre, forward sums d and d^2, and backward sums g and g d, for y's gradient g.
template <class T, bool Backward>
struct Passes {
  using A = Wide<T>;
  using V = Vec<T>;

  const ClassBatchNorm& args;
  const int64_t batch = args.shape.batch, channels = args.shape.channels,
                pixels = args.shape.pixels;
  const T *const x = (T*)args.x, *const g = (T*)args.y;
  A *const centre = (A*)args.moments, *const variance = centre + channels;
  std::vector<double> first = std::vector<double>(batch * channels), second = first;

  // Calls f(sample, channel, its vectors, across) for pieces of the first samples. The
  // vectors are a loop over (offset, lanes). `across` is the lanes if they hold several channels.
  MODEGAN_INLINE void for_each_piece(int64_t samples, auto f) const {
    const bool last = args.shape.channels_last || pixels == 1;
    const auto body = [&, channels = channels, pixels = pixels](int64_t begin, int64_t end) {
      for (int64_t n = begin; last && n < end; ++n)
        for (int64_t p = 0; p < pixels; p += 16)
          for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
            const auto vectors = [&](auto use) {
              for (int64_t i = p; i < std::min(p + 16, pixels); ++i) {
                const int64_t at = (n * pixels + i) * channels + c;
                // The processor does not foresee this order, so the next pixels are asked for.
                __builtin_prefetch(x + at + 16 * channels, 0, 2);
                __builtin_prefetch(g + at + 16 * channels, 0, 2);
                use(at, lanes);
              }
            };
            f(n, c, vectors, lanes);
          });
      for (int64_t i = begin, n = i / channels; !last && i < end; ++i, n += i == (n + 1) * channels)
        for (int64_t p = 0; p < pixels; p += 1024) {
          const auto vectors = [&](auto use) {
            for_each_vector<T>(std::min<int64_t>(1024, pixels - p),
                               [&](int64_t j, auto lanes) { use(i * pixels + p + j, lanes); });
          };
          f(n, i - n * channels, vectors, nullptr);
        }
    };
    parallel_for(last ? samples : samples * channels, last ? channels * pixels : pixels, body);
  }

  MODEGAN_INLINE static V spread(const A* from, auto across) { return load(from, across); }
  MODEGAN_INLINE static V spread(const A* from, std::nullptr_t) { return splat<T>(*from); }

  MODEGAN_INLINE static void add(double* to, V sum, int64_t across) {
    for (int i = 0; i < across; ++i) to[i] += sum[i];
  }
  MODEGAN_INLINE static void add(double* to, V sum, Whole) { add(to, sum, kLanes<T>); }
  MODEGAN_INLINE static void add(double* to, V sum, std::nullptr_t) { *to += sum_lanes(sum); }

  void sum(int64_t samples) {
    for_each_piece(samples, [&](int64_t n, int64_t c, auto vectors, auto across) {
      const int64_t i = n * channels + c;
      const V middle = spread(centre + c, across);
      V sums[2] = {};
      vectors([&](int64_t at, auto lanes) {
        const V d = only(load(x + at, lanes) - middle, lanes),
                a = Backward ? load(g + at, lanes) : d;
        sums[0] += a, sums[1] += a * d;
      });
      add(&first[i], sums[0], across), add(&second[i], sums[1], across);
    });
  }

  void forward() {
    // The first sample's mean is near enough to the batch's for one pass to lose little precision.
    std::fill_n(centre, channels, 0);
    sum(1);
    for (int64_t c = 0; c < channels; ++c)
      centre[c] = std::exchange(first[c], 0) / pixels, second[c] = 0;
    sum(batch);
    for (int64_t i = batch * channels - 1; i >= channels; --i)
      first[i - channels] += first[i], second[i - channels] += second[i];
    for (int64_t c = 0; c < channels; ++c) {
      const double shift = first[c] / (batch * pixels);
      variance[c] = std::max(second[c] / (batch * pixels) - shift * shift, 0.0);
      centre[c] += shift;
    }
    const std::vector<A> scales = inverse_deviations();
    for_each_piece(batch, [&](int64_t n, int64_t c, auto vectors, auto across) {
      const int64_t i = args.labels[n] * channels + c;
      const V middle = spread(centre + c, across), bias = spread((A*)args.bias + i, across);
      const V weight = spread((A*)args.weight + i, across) * spread(&scales[c], across);
      vectors([&, x = x, y = (T*)args.y](int64_t at, auto lanes) {
        store(y + at, (load(x + at, lanes) - middle) * weight + bias, lanes);
      });
    });
  }

  void backward() {
    sum(batch);
    const std::vector<A> scales = inverse_deviations();
    std::vector<A> offsets(channels), slopes(channels);
    const A *weights = (A*)args.weight, share = A(1) / (batch * pixels);
    for (int64_t n = 0; n < batch; ++n)
      for (int64_t c = 0, i = args.labels[n] * channels; c < channels; ++c, ++i) {
        const A of_bias = first[n * channels + c], of_weight = second[n * channels + c] * scales[c];
        const A weight = weights[i] * scales[c] * share;
        ((A*)args.grad_bias)[i] += of_bias, ((A*)args.grad_weight)[i] += of_weight;
        offsets[c] += weight * of_bias, slopes[c] += weight * scales[c] * of_weight;
      }
    for_each_piece(batch, [&](int64_t n, int64_t c, auto vectors, auto across) {
      const int64_t i = args.labels[n] * channels + c;
      const V middle = spread(centre + c, across), offset = spread(&offsets[c], across);
      const V weight = spread(weights + i, across) * spread(&scales[c], across);
      const V slope = spread(&slopes[c], across);
      vectors([&, x = x, g = g, out = (T*)args.grad_x](int64_t at, auto lanes) {
        const V d = load(x + at, lanes) - middle;
        store(out + at, load(g + at, lanes) * weight - offset - d * slope, lanes);
      });
    });
  }

  std::vector<A> inverse_deviations() const {
    std::vector<A> scales(channels);
    for (int64_t c = 0; c < channels; ++c) scales[c] = 1 / std::sqrt(variance[c] + A(args.eps));
    return scales;
  }

  // Clears the lanes that were not loaded.
  MODEGAN_INLINE static V only(V value, Whole) { return value; }
  MODEGAN_INLINE static V only(V value, int64_t lanes) {
    V places;
    for (int i = 0; i < kLanes<T>; ++i) places[i] = i;
    return places < A(lanes) ? value : V{};
  }
};

}  // namespace

template <>
void kernel<kIsa>(const ClassBatchNorm& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    args.grad_x ? Passes<T, true>{args}.backward() : Passes<T, false>{args}.forward();
  });
}

}  // namespace modegan::cpu
