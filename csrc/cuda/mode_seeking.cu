// The mode-seeking loss and its backward. Forward, a block sums one run of one pair's absolute
// differences, and a last block adds up the runs and applies the formula. Backward, a thread takes
// one pack through every pair of draws.
#include "cuda/device.h"

namespace modegan::cuda {
namespace {

constexpr int64_t kRun = 16384;

// Sums of absolute differences: [pair][condition][run].
struct RunSums {
  double* data;
  int64_t runs, features;
};

template <class T, int N>
MODEGAN_KERNEL sum_runs(const __grid_constant__ Draws draws, int64_t pairs, RunSums sums) {
  for_each_task(pairs * draws.batch * sums.runs, [&](int64_t task) {
    // Pairs vary fastest, so that a run is still in L2 when its next pair reads it.
    const int64_t pair = task % pairs, run = task / pairs % sums.runs,
                  condition = task / pairs / sums.runs;
    int64_t i = 0, j = pair + 1;
    for (; j >= draws.count; ++i) j -= draws.count - i - 2;
    const int64_t at = condition * draws.features, end = std::min((run + 1) * kRun, draws.features);
    const T *a = (const T*)draws.data.at[i] + at, *b = (const T*)draws.data.at[j] + at;
    Wide<T> sum = 0;
    _Pragma("unroll 4") for (int64_t f = run * kRun + threadIdx.x * N; f < end; f += kThreads * N) {
      const Pack<T, N> x = load<N>(a + f), y = load<N>(b + f);
      unrolled<N>([&](int k) { sum += std::fabs(x[k] - y[k]); });
    }
    sum = team_sum(sum);
    if (threadIdx.x == 0) sums.data[(pair * draws.batch + condition) * sums.runs + run] = sum;
  });
}

template <class A>
MODEGAN_KERNEL finish(const __grid_constant__ DrawPairs args, RunSums fakes, RunSums latents,
                      A* loss) {
  const int64_t count = args.pairs() * args.fakes.batch;
  for (int64_t i = threadIdx.x; i < 2 * count; i += kThreads) {
    const RunSums sums = i < count ? fakes : latents;
    double sum = 0;
    for (int64_t run = 0; run < sums.runs; ++run) sum += sums.data[i % count * sums.runs + run];
    ((A*)args.distances)[i] = sum / sums.features;
  }
  __syncthreads();
  for (int64_t i = threadIdx.x; i < (args.per_condition ? args.fakes.batch : 1); i += kThreads)
    loss[i] = seeking_loss<A>(args, i, [](int64_t, double) {});
}

template <class A>
MODEGAN_KERNEL find_slopes(const __grid_constant__ DrawPairs args, const A* grad, A* slopes) {
  for_each_item(args.per_condition ? args.fakes.batch : 1, [&](int64_t i) {
    seeking_loss<A>(args, i, [&](int64_t at, double slope) { slopes[at] = slope * grad[i]; });
  });
}

template <class T, int N>
MODEGAN_KERNEL spread_slopes(const __grid_constant__ ModeSeekingBackward args,
                             const Wide<T>* slopes) {
  const Draws& draws = args.fakes;
  for_each_item(draws.batch * draws.features / N, [&](int64_t item) {
    const int64_t at = item * N, condition = at / draws.features;
    for (int i = 0; i < draws.count; ++i) {
      const Pack<T, N> x = load<N>((const T*)draws.data.at[i] + at);
      Wide<T> sum[N] = {};
      for (int j = 0; j < draws.count; ++j) {
        if (j == i) continue;
        const Pack<T, N> y = load<N>((const T*)draws.data.at[j] + at);
        const Wide<T> slope = slopes[args.pair(i, j) * draws.batch + condition];
        unrolled<N>([&](int k) { sum[k] += distance_gradient(x[k], y[k], slope); });
      }
      store<N>((T*)args.grad_fakes.at[i] + at, [&](int k) { return sum[k]; });
    }
  });
}

struct Measured {
  Workspace<double> memory;
  RunSums sums;

  Measured(const Draws& draws, int64_t pairs)
      : memory(pairs * draws.batch * ceil_div(draws.features, kRun)),
        sums{memory.data(), ceil_div(draws.features, kRun), draws.features} {
    with_packs(draws.dtype, aligned(draws), draws.features, [&](auto element, auto width) {
      launch(sum_runs<decltype(element), decltype(width)::value>, pairs * draws.batch * sums.runs,
             kThreads, draws, pairs, sums);
    });
  }
};

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const ModeSeeking& args) {
  using namespace cuda;
  const Measured fakes(args.fakes, args.pairs()), latents(args.latents, args.pairs());
  with_wide_type(args.fakes.dtype, [&](auto wide) {
    using A = decltype(wide);
    launch(finish<A>, 1, kThreads, DrawPairs(args), fakes.sums, latents.sums, (A*)args.loss);
  });
}

template <>
void modegan::run(const ModeSeekingBackward& args) {
  using namespace cuda;
  const Draws& draws = args.fakes;
  with_packs(draws.dtype, aligned(draws), draws.features, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int N = decltype(width)::value;
    const Workspace<Wide<T>> slopes(args.pairs() * draws.batch);
    launch_items(find_slopes<Wide<T>>, args.per_condition ? draws.batch : 1, DrawPairs(args),
                 (const Wide<T>*)args.grad, slopes.data());
    launch_items(spread_slopes<T, N>, draws.batch * draws.features / N, args, slopes.data());
  });
}
