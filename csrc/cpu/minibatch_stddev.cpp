// Minibatch standard deviation and its two derivatives. A task takes one group and one run of
// features that is contiguous in both x and y, and passes over the group's members once for each
// moment.
#include "cpu/groups.h"
#include "cpu/simd.h"
#include "formulas.h"

namespace modegan::cpu {
namespace {

constexpr int64_t kRun = 512;

// Where a run starts in each sample of x, and of y.
struct Run {
  int64_t count, x_start, x_stride, y_start, y_stride;

  int64_t in_x(int64_t sample) const { return sample * x_stride + x_start; }
  int64_t in_y(int64_t sample) const { return sample * y_stride + y_start; }
};

// Returns this run's part of the sum over features.
template <class T, int Order>
double process(const MinibatchStdDev& args, std::span<const int64_t> members, Run run, Wide<T> c) {
  using A = Wide<T>;
  using V = Vec<T>;
  const StdDevFormula<Order, A> formula{A(1) / members.size(), A(args.eps), c};
  const T *x = (const T*)args.inputs[0], *other = (const T*)args.inputs[Order];
  const auto each = [&](auto f) {
    for (const int64_t sample : members) {
      const int64_t at_x = run.in_x(sample), at_y = run.in_y(sample);
      for_each_vector<T>(
          run.count, [&](size_t i, auto lanes) { f(i / kLanes<T>, at_x + i, at_y + i, lanes); });
    }
  };

  constexpr int64_t kVectors = kRun / kLanes<T>;
  V origin[kVectors], sum[kVectors], sums[kVectors][formula.kSums];
  for_each_vector<T>(run.count, [&](size_t i, auto lanes) {
    origin[i / kLanes<T>] = load(x + run.in_x(members[0]) + i, lanes);
    sum[i / kLanes<T>] = V{};
    for (V& value : sums[i / kLanes<T>]) value = V{};
  });
  each([&](size_t j, int64_t at, int64_t at_y, auto lanes) {
    const V value = load(x + at, lanes);
    sum[j] += value - origin[j];
    if constexpr (Order == 0) store((T*)args.outputs[0] + at_y, value, lanes);
  });
  each([&](size_t j, int64_t at, int64_t at_y, auto lanes) {
    const V v = Order == 2 ? load(other + at, lanes) : V{};
    formula.add(formula.deviation(load(x + at, lanes), origin[j], sum[j]), v, sums[j]);
    if constexpr (Order == 2) store((T*)args.outputs[1] + at_y, v, lanes);
  });

  V total = {};
  for_each_vector<T>(run.count, [&](size_t i, auto lanes) {
    const V part = formula.finish(sums[i / kLanes<T>], square_root<V>);
    total += load((const A*)&part, lanes);  // Without the lanes past the end.
  });

  if constexpr (Order >= 1)
    each([&](size_t j, int64_t at, int64_t at_y, auto lanes) {
      const V d = formula.deviation(load(x + at, lanes), origin[j], sum[j]);
      const V given = load(other + (Order == 1 ? at_y : at), lanes);
      store((T*)args.outputs[0] + at, formula.apply(d, given, sums[j]), lanes);
    });
  return sum_lanes(total);
}

template <class T, int Order>
void stddev(const MinibatchStdDev& args) {
  const Shape shape = args.shape;
  const int64_t last_group = std::max<int64_t>(shape.batch / args.group_size - 1, 0);
  const Groups groups(shape.batch, [&](int64_t i) {
    return args.labels ? args.labels[i] : std::min(i / args.group_size, last_group);
  });
  const int64_t features = shape.channels * shape.pixels, y_stride = features + shape.pixels;
  const int64_t line = shape.channels_last ? shape.channels : features;
  const int64_t runs_per_line = ceil_div(line, kRun), runs = features / line * runs_per_line;
  const auto for_new_channel = [&](int64_t group, auto f) {
    for (const int64_t sample : groups[group])
      for (int64_t p = 0; p < shape.pixels; ++p)
        f(sample * y_stride + (shape.channels_last ? p * (line + 1) + line : features + p));
  };

  std::vector<double> c(groups.size()), totals(groups.size() * runs);
  if constexpr (Order >= 1)
    for (int64_t g = 0; g < groups.size(); ++g) {
      double sum = 0;
      for_new_channel(g, [&](int64_t at) { sum += load((const T*)args.inputs[1] + at, 1)[0]; });
      c[g] = sum / (groups[g].size() * features);
    }

  // Runs are the outer index, so that threads get equal work however uneven the groups are.
  const int64_t cost = shape.batch * features / totals.size();
  parallel_for(totals.size(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t g = 0, n = groups.size(); g < n; ++g)
      for (int64_t r = ceil_div(begin - g + n, n) - 1; r * n + g < end; ++r) {
        const int64_t l = r / runs_per_line, i = r % runs_per_line * kRun;
        const Run run{std::min(kRun, line - i), l * line + i, features, l * (line + 1) + i,
                      y_stride};
        totals[g * runs + r] = process<T, Order>(args, groups[g], run, c[g]);
      }
  });

  if constexpr (Order != 1)
    for (int64_t g = 0; g < groups.size(); ++g) {
      const auto first = totals.begin() + g * runs;
      T value;
      store(&value, splat<T>(std::accumulate(first, first + runs, 0.0) / features), 1);
      for_new_channel(g, [&](int64_t at) { ((T*)args.outputs[Order / 2])[at] = value; });
    }
}

}  // namespace

template <>
void kernel<kIsa>(const MinibatchStdDev& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    with_constant<0, 2>(args.order, [&](auto order) { stddev<T, decltype(order)::value>(args); });
  });
}

}  // namespace modegan::cpu
