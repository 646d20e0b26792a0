// Folds a convolution's weights into those of a transposed convolution, or applies the adjoint.
// At scale 2, with a 3x3 or 5x5 kernel, a block takes 16 x 16 pairs of channels and a thread folds
// one pair in registers. Any other fold has a thread for each element that it writes.
#include "cuda/strided.h"

namespace modegan::cuda {
namespace {

constexpr int kTile = 16;
static_assert(kTile * kTile == kThreads);

// The sides of the two kernels differ by one. Adjacent threads take adjacent channels of `to`.
template <class T, int From, int To>
MODEGAN_KERNEL fold_pairs(Strided<T> from, Strided<T> to) {
  constexpr int kTaps = std::min(From, To), kSize = To * To;
  constexpr int kPad = kSize == kTile;  // Or the lanes would write to only two banks.
  __shared__ float staged[kTile][kTile * (kSize + kPad)];
  const int lane = threadIdx.x % kTile, line = threadIdx.x / kTile;
  const int64_t across = ceil_div(to.channels, kTile);
  for_each_task(ceil_div(to.batch, kTile) * across, [&](int64_t task) {
    const int64_t n = task / across * kTile + line, first = task % across * kTile;
    const int count = n < to.batch ? std::min<int64_t>(to.channels - first, kTile) : 0;
    float values[From][From] = {}, sums[kSize];
    if (lane < count) {
      const T* pair = from.at(first + lane, n, 0);
      unrolled<From * From>(
          [&](int i) { values[i / From][i % From] = widen(*pair), pair += from.pixel_stride; });
    }
    const auto pair_sum = [](int to_index, auto value) {
      const int i = kTaps - 1 - to_index;
      return i < 0 ? value(0) : i == From - 1 ? value(i) : value(i) + value(i + 1);
    };
    unrolled<kSize>([&](int k) {
      sums[k] = pair_sum(
          k / To, [&](int i) { return pair_sum(k % To, [&](int j) { return values[i][j]; }); });
    });

    if (to.channels_last) {
      if (lane >= count) return;
      T* pair = to.at(n, first + lane, 0);
      unrolled<kSize>([&](int k) { narrow(sums[k], *pair), pair += to.pixel_stride; });
      return;
    }
    // The pairs of a line are adjacent in memory, and go out in that order.
    unrolled<kSize>([&](int k) { staged[line][lane * (kSize + kPad) + k] = sums[k]; });
    __syncthreads();
    T* pairs = to.at(n, first, 0) + lane;
    unrolled<kSize>([&](int k) {
      if (k * kTile < count * kSize - lane)
        narrow(staged[line][k * (kTile + kPad) + lane], pairs[k * kTile]);
    });
    __syncthreads();
  });
}

template <class T>
MODEGAN_KERNEL fold_elements(Strided<T> from, Strided<T> to, Axis rows, Axis columns) {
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

template <class T>
void fold(const Fold& args) {
  const int64_t taps = args.columns.taps, folded = taps + args.columns.scale - 1;
  const Strided<T> from(args.from, args.adjoint ? folded : taps),
      to(args.to, args.adjoint ? taps : folded);
  if constexpr (!std::is_same_v<T, double>) {
    if (args.rows.scale == 2 && args.rows.taps == taps && (taps == 3 || taps == 5)) {
      const auto small = args.adjoint ? fold_pairs<T, 4, 3> : fold_pairs<T, 3, 4>;
      const auto large = args.adjoint ? fold_pairs<T, 6, 5> : fold_pairs<T, 5, 6>;
      const int64_t tiles = ceil_div(to.batch, kTile) * ceil_div(to.channels, kTile);
      return launch(taps == 3 ? small : large, tiles, kThreads, from, to);
    }
  }
  launch_items(fold_elements<T>, to.size(), from, to, args.rows, args.columns);
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const cuda::Fold& args) {
  with_dtype(args.dtype, [&](auto element) { cuda::fold<decltype(element)>(args); });
}
