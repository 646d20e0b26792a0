// The kernels on either side of cuDNN in a wide resize-conv. Each has a thread for each element
// that it writes, or channels-last for each pack of channels.
#include "cuda/resample.h"

namespace modegan::cuda {
namespace {

template <class T>
MODEGAN_KERNEL fold(Strided<T> from, Strided<T> to, Axis rows, Axis columns) {
  for_each_item(to.size(), [&](int64_t index) {
    const Place p = to.place(index);
    const int64_t top = rows.taps - 1 - p.row, left = columns.taps - 1 - p.column;
    Wide<T> sum = 0;
    for (int64_t i = std::max<int64_t>(top, 0); i < std::min(top + rows.scale, from.height); ++i)
      for (int64_t j = std::max<int64_t>(left, 0); j < std::min(left + columns.scale, from.width);
           ++j)
        sum += widen(*from.at(p.channel, p.n, i, j));
    narrow(sum, to.data[index]);
  });
}

template <class T, int N>
MODEGAN_KERNEL gather_taps(Strided<T> taps, Strided<T> y, const T* bias,
                           Resampler<Wide<T>> resampler) {
  for_each_item(y.size() / N, [&](int64_t item) {
    const Place p = y.place(item * N);
    Wide<T> sum[N];
    unrolled<N>([&](int k) { sum[k] = bias ? widen(bias[p.channel + k]) : 0; });
    for (int i = 0; i < resampler.row_taps; ++i)
      for (int j = 0; j < resampler.column_taps; ++j) {
        const int64_t channel = (i * resampler.column_taps + j) * y.channels + p.channel;
        resampler.for_each_term(p.row, p.column, i, j, [&](int row, int column, Wide<T> weight) {
          const Pack<T, N> value = load<N>(taps.at(p.n, channel, row, column));
          unrolled<N>([&](int k) { sum[k] += weight * value[k]; });
        });
      }
    store<N>(y.data + item * N, [&](int k) { return sum[k]; });
  });
}

template <class T, int N>
MODEGAN_KERNEL scatter_taps(Strided<T> taps, Strided<T> y, Resampler<Wide<T>> resampler) {
  for_each_item(taps.size() / N, [&](int64_t item) {
    const Place p = taps.place(item * N);
    const int tap = p.channel / y.channels;
    const int64_t channel = p.channel % y.channels;
    Wide<T> sum[N] = {};
    resampler.for_each_term(p.row, p.column, tap / resampler.column_taps,
                            tap % resampler.column_taps, [&](int row, int column, Wide<T> weight) {
                              const Pack<T, N> value = load<N>(y.at(p.n, channel, row, column));
                              unrolled<N>([&](int k) { sum[k] += weight * value[k]; });
                            });
    store<N>(taps.data + item * N, [&](int k) { return sum[k]; });
  });
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const cuda::Fold& args) {
  using namespace cuda;
  const int64_t plain = args.columns.taps, folded = plain + args.columns.scale - 1;
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    const Strided<T> from(args.from, args.adjoint ? folded : plain),
        to(args.to, args.adjoint ? plain : folded);
    launch_items(fold<T>, to.size(), from, to, args.rows, args.columns);
  });
}

template <>
void modegan::run(const cuda::ShiftTaps& args) {
  using namespace cuda;
  const bool packed = args.taps.shape.channels_last && args.y.shape.channels_last &&
                      aligned({args.taps.data, args.y.data});
  with_packs(args.dtype, packed, args.y.shape.channels, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int N = decltype(width)::value;
    const Strided<T> taps(args.taps, args.columns.size),
        y(args.y, args.columns.size * args.columns.scale);
    const Tables<Wide<T>> tables(args.rows, args.columns, args.adjoint);
    if (args.adjoint) {
      launch_items(scatter_taps<T, N>, taps.size() / N, taps, y, tables.resampler());
    } else {
      launch_items(gather_taps<T, N>, y.size() / N, taps, y, (const T*)args.bias,
                   tables.resampler());
    }
  });
}
