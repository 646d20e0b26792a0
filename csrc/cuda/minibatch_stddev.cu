// Minibatch standard deviation and its two derivatives. A block takes one group and a run of
// features. Adjacent threads take adjacent packs, and a team shares the members of one pack, over
// which it passes once for each moment. Two small kernels read and write the new channel.
#include "cuda/device.h"

namespace modegan::cuda {
namespace {

// Places in y, which has one more channel than x.
struct Wider {
  Shape shape;

  MODEGAN_SHARED int64_t features() const { return shape.channels * shape.pixels; }
  MODEGAN_SHARED int64_t sample(int64_t n) const { return n * (features() + shape.pixels); }
  MODEGAN_SHARED int64_t feature(int64_t f) const {
    return shape.channels_last ? f + f / shape.channels : f;
  }

  // Shares the new channel of a group's members among the block's threads.
  template <class F>
  MODEGAN_DEVICE void for_new_channel(const Groups& groups, int64_t slot, F f) const {
    for (int64_t i = threadIdx.x; i < groups.count(slot) * shape.pixels; i += kThreads) {
      const int64_t p = i % shape.pixels;
      f(sample(groups.member(slot, i / shape.pixels)) +
        (shape.channels_last ? (p + 1) * shape.channels + p : features() + p));
    }
  }
};

template <class T>
MODEGAN_KERNEL read_channel(Wider y, Groups groups, const T* grad, Wide<T>* c) {
  for_each_task(groups.slots, [&](int64_t slot) {
    if (groups.count(slot) == 0) return;
    Wide<T> sum = 0;
    y.for_new_channel(groups, slot, [&](int64_t at) { sum += widen(grad[at]); });
    sum = team_sum(sum);
    if (threadIdx.x == 0) c[slot] = sum / (groups.count(slot) * y.features());
  });
}

template <class T>
MODEGAN_KERNEL write_channel(Wider y, Groups groups, const Wide<T>* totals, int64_t runs, T* out) {
  for_each_task(groups.slots, [&](int64_t slot) {
    if (groups.count(slot) == 0) return;
    Wide<T> sum = 0;
    for (int64_t run = threadIdx.x; run < runs; run += kThreads) sum += totals[slot * runs + run];
    sum = team_sum(sum) / y.features();
    y.for_new_channel(groups, slot, [&](int64_t at) { narrow(sum, out[at]); });
  });
}

template <class T, int Order, int N>
MODEGAN_KERNEL moments(MinibatchStdDev args, Groups groups, int team, int64_t runs,
                       const Wide<T>* c, Wide<T>* totals) {
  using A = Wide<T>;
  constexpr int kSums = StdDevFormula<Order, A>::kSums;
  const Wider y{args.shape};
  const int teams = kThreads / team, member = threadIdx.x / teams;
  const T *x = (const T*)args.inputs[0], *other = (const T*)args.inputs[Order];

  for_each_task(groups.slots * runs, [&](int64_t task) {
    const int64_t slot = task / runs, count = groups.count(slot);
    if (count == 0) return;
    const int64_t f = (task % runs * teams + threadIdx.x % teams) * N, f_in_y = y.feature(f);
    const bool active = f < y.features();
    const StdDevFormula<Order, A> formula{A(1) / count, A(args.eps), Order >= 1 ? c[slot] : 0};
    const auto each = [&](auto body) {
      _Pragma("unroll 4") for (int64_t k = member; k < (active ? count : 0); k += team) {
        const int64_t sample = groups.member(slot, k), at = sample * y.features() + f;
        body(load<N>(x + at), at, y.sample(sample) + f_in_y);
      }
    };

    const Pack<T, N> origin = load<N>(x + (active ? groups.member(slot, 0) * y.features() + f : 0));
    A sum[N] = {}, sums[N * kSums] = {}, total = 0;
    each([&](Pack<T, N> value, int64_t, int64_t at_y) {
      unrolled<N>([&](int i) { sum[i] += value[i] - origin[i]; });
      if (Order == 0) store_pack((T*)args.outputs[0] + at_y, value);
    });
    team_sum(sum, teams, kThreads);
    each([&](Pack<T, N> value, int64_t at, int64_t at_y) {
      const Pack<T, N> v = Order == 2 ? load<N>(other + at) : value;
      unrolled<N>([&](int i) {
        formula.add(formula.deviation(value[i], origin[i], sum[i]), v[i], sums + i * kSums);
      });
      if (Order == 2) store_pack((T*)args.outputs[1] + at_y, v);
    });
    team_sum(sums, teams, kThreads);
    unrolled<N>([&](int i) { total += formula.finish(sums + i * kSums, SquareRoot{}); });

    if (Order >= 1)
      each([&](Pack<T, N> value, int64_t at, int64_t at_y) {
        const Pack<T, N> given = load<N>(other + (Order == 1 ? at_y : at));
        store<N>((T*)args.outputs[0] + at, [&](int i) {
          return formula.apply(formula.deviation(value[i], origin[i], sum[i]), given[i],
                               sums + i * kSums);
        });
      });
    if (Order != 1) {
      total = team_sum(active && member == 0 ? total : 0);
      if (threadIdx.x == 0) totals[task] = total;
    }
  });
}

template <class T, int Order, int N>
void stddev(const MinibatchStdDev& args) {
  const Wider y{args.shape};
  const int64_t batch = args.shape.batch, size = std::min(args.group_size, batch);
  const Grouping grouping(args.labels, batch,
                          {nullptr, nullptr, batch / size, size, size + batch % size, size, 1});
  const Groups& groups = grouping.groups;
  // A thread should have a few members to read. The size of a class is only a guess.
  const int team = power_of_two(args.labels ? batch / 64 : size / 8, kThreads / kWarp);
  const int64_t runs = ceil_div(y.features() / N, kThreads / team);
  const Workspace<Wide<T>> c(groups.slots), totals(groups.slots * runs);
  if (Order >= 1)
    launch(read_channel<T>, groups.slots, kThreads, y, groups, (const T*)args.inputs[1], c.data());
  launch(moments<T, Order, N>, groups.slots * runs, kThreads, args, groups, team, runs, c.data(),
         totals.data());
  if (Order != 1)
    launch(write_channel<T>, groups.slots, kThreads, y, groups, totals.data(), runs,
           (T*)args.outputs[Order / 2]);
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const MinibatchStdDev& args) {
  // Channels-last, the new channel puts each pixel of y out of line.
  const bool packed = cuda::aligned(args) && !args.shape.channels_last;
  cuda::with_packs(args.dtype, packed, args.shape.pixels, [&](auto element, auto width) {
    with_constant<0, 2>(args.order, [&](auto order) {
      cuda::stddev<decltype(element), decltype(order)::value, decltype(width)::value>(args);
    });
  });
}
