// The mode-seeking loss and its backward. A task takes one run of one condition's features through
// every pair of draws, so each draw is read from memory once.
#include <numeric>
#include <vector>

#include "cpu/matrix.h"
#include "formulas.h"

namespace modegan::cpu {
namespace {

constexpr int64_t kRun = 1024;

// Calls f(task, condition, offset, length) for each run.
template <class F>
void for_each_run(const Draws& draws, F f) {
  const int64_t runs = ceil_div(draws.features, kRun), cost = std::min(kRun, draws.features);
  parallel_for(draws.batch * runs, draws.count * cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t condition = task / runs, i = task % runs * kRun;
      f(task, condition, condition * draws.features + i, std::min(kRun, draws.features - i));
    }
  });
}

// Mean absolute differences, as [pair][condition].
template <class A>
void measure(const Draws& draws, int64_t pairs, A* means) {
  const int64_t runs = ceil_div(draws.features, kRun), tasks = draws.batch * runs;
  std::vector<double> sums(pairs * tasks);
  with_dtype(draws.dtype, [&]<class T>(T) {
    for_each_run(draws, [&](int64_t task, int64_t, int64_t at, int64_t length) {
      for (int64_t i = 0, pair = 0; i < draws.count; ++i)
        for (int64_t j = i + 1; j < draws.count; ++j, ++pair) {
          const T *a = (const T*)draws.data.at[i] + at, *b = (const T*)draws.data.at[j] + at;
          Vec<T> sum = {};
          for_each_vector<T>(length, [&](int64_t f, auto lanes) {
            const Vec<T> difference = load(a + f, lanes) - load(b + f, lanes);
            sum += difference > -difference ? difference : -difference;
          });
          sums[pair * tasks + task] = sum_lanes(sum);
        }
    });
  });
  for (int64_t i = 0; i < pairs * draws.batch; ++i)
    means[i] =
        std::accumulate(sums.data() + i * runs, sums.data() + (i + 1) * runs, 0.0) / draws.features;
}

template <class A>
void forward(const ModeSeeking& args) {
  const int64_t batch = args.fakes.batch;
  measure(args.fakes, args.pairs(), (A*)args.distances);
  measure(args.latents, args.pairs(), (A*)args.distances + args.pairs() * batch);
  for (int64_t i = 0; i < (args.per_condition ? batch : 1); ++i)
    ((A*)args.loss)[i] = seeking_loss<A>(args, i, [](int64_t, double) {});
}

template <class T>
void backward(const ModeSeekingBackward& args) {
  using A = Wide<T>;
  const Draws draws = args.fakes;
  std::vector<A> slopes(args.pairs() * draws.batch);
  for (int64_t i = 0; i < (args.per_condition ? draws.batch : 1); ++i)
    seeking_loss<A>(
        args, i, [&](int64_t at, double slope) { slopes[at] = slope * ((const A*)args.grad)[i]; });
  for_each_run(draws, [&](int64_t, int64_t condition, int64_t at, int64_t length) {
    alignas(64) A sum[kRun];
    for (int64_t i = 0; i < draws.count; ++i) {
      T* out = (T*)args.grad_fakes.at[i] + at;
      for (int64_t other = 0; other < draws.count - 1; ++other) {
        const int64_t j = other + (other >= i);
        const A slope = slopes[args.pair(i, j) * draws.batch + condition];
        const T *a = (const T*)draws.data.at[i] + at, *b = (const T*)draws.data.at[j] + at;
        const auto term = [a, b, up = splat<T>(slope)](int64_t f, auto lanes) {
          return distance_gradient(load(a + f, lanes), load(b + f, lanes), up);
        };
        if (draws.count == 2) {
          for_each_vector<T>(length,
                             [=](int64_t f, auto lanes) { store(out + f, term(f, lanes), lanes); });
          continue;
        }
        const bool first = other == 0, last = other == draws.count - 2;
        for_each_vector<T>(length, [&](int64_t f, auto lanes) {
          const Vec<T> value = term(f, lanes) + (first ? Vec<T>{} : load(sum + f));
          last ? store(out + f, value, lanes) : store(sum + f, value);
        });
      }
    }
  });
}

}  // namespace

template <>
void kernel<kIsa>(const ModeSeeking& args) {
  with_wide_type(args.fakes.dtype, [&]<class A>(A) { forward<A>(args); });
}

template <>
void kernel<kIsa>(const ModeSeekingBackward& args) {
  with_dtype(args.fakes.dtype, [&]<class T>(T) { backward<T>(args); });
}

}  // namespace modegan::cpu
