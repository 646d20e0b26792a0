// Upsamples each tap's channels, shifts them and sums them into y, or applies the adjoint of that.
// Either way the result is R * source * C^T for each channel, with sparse matrices R and C. On the
// taps' side, a row or a column is a pair (position, tap).
// A thread owns one column, a strip of 8 rows and 4 channels of the result. It keeps its terms of C
// in registers, reduces each source row along the columns once, and adds that to the strip's rows.
#include "cuda/resample.h"
#include "cuda/strided.h"

namespace modegan::cuda {
namespace {

constexpr int kChannels = 4, kTerms = 6;

template <class T>
int64_t sample_bytes(const Strided<T>& image) {
  return image.size() / image.batch * sizeof(T);
}

// The strides in bytes of y, or of the taps' tensor, whose channels are [row tap][column tap][out].
template <class T, class Index>
struct Planes {
  char* data;
  int64_t sample;
  Index channel, row, column, row_tap, column_tap;

  Planes(const Strided<T>& image, int64_t outputs, int64_t column_taps)
      : data((char*)image.data),
        sample(sample_bytes(image)),
        channel(image.channel_stride * sizeof(T)),
        row(image.width * image.pixel_stride * sizeof(T)),
        column(image.pixel_stride * sizeof(T)),
        row_tap(column_taps * outputs * channel),
        column_tap(outputs * channel) {}
};

// The threads, as [sample][group of channels][strip][column tap][column]. Channels-last, the groups
// come last.
struct Items {
  int64_t count, channels, groups, column_taps, columns;
  bool channels_last;
};

// Removes the last digit of `index` in the given base, and returns it.
template <class Index>
MODEGAN_DEVICE Index pop_digit(Index& index, int64_t base) {
  const Index digit = index % Index(base);
  index /= Index(base);
  return digit;
}

// Index is an unsigned type that holds the number of threads, and any offset within a sample.
template <class T, class Index, bool Packed>
MODEGAN_KERNEL_FITTING(sizeof(T) < 8 && sizeof(Index) < 8 ? 2 : 1)
shift_taps(Planes<T, Index> from, Planes<T, Index> to, const T* bias, Strips<Wide<T>> strips,
           Lists<Wide<T>> columns, Items items) {
  using A = Wide<T>;
  for_each_item(items.count, [&](Index n) {
    Index group = items.channels_last ? pop_digit(n, items.groups) : 0;
    const Index column = pop_digit(n, items.columns);
    const Index column_tap = strips.adjoint ? pop_digit(n, items.column_taps) : 0;
    const Index strip = pop_digit(n, strips.count);
    if (!items.channels_last) group = pop_digit(n, items.groups);
    // A short last group repeats its last channel.
    Index channels[kChannels];
    unrolled<kChannels>([&](int k) {
      channels[k] = group * kChannels + k;
      if (!Packed) channels[k] = std::min<Index>(channels[k], items.channels - 1);
    });

    A sums[kRows][kChannels];
    unrolled<kChannels>([&](int k) {
      const A initial = bias ? widen(bias[channels[k]]) : 0;
      unrolled<kRows>([&](int r) { sums[r][k] = initial; });
    });

    const char* source = from.data + n * from.sample;
    const Index origin = strips.start(strip) * from.row;  // Wraps around above the first row.
    const Term<A>* next =
        columns.terms + (column * columns.axis.taps + column_tap) * columns.capacity;
    Index list_offset = 0;
    for (int lists = strips.adjoint ? 1 : columns.axis.taps, slot = 0; lists > 0; next += kTerms) {
      Index offsets[kTerms];
      A factors[kTerms];
      unrolled<kTerms>([&](int t) {
        const Term<A> term = lists > 0 ? next[t] : Term<A>{0, 0};
        offsets[t] = lists > 0 ? term.index * from.column + list_offset : 0;
        factors[t] = term.weight;
        if (++slot == int(columns.capacity)) slot = 0, --lists, list_offset += from.column_tap;
      });

      const A* window = strips.weights + strip * strips.window * kRows;
      Index position = origin;
      for (int left = strips.window, tap = 0; left > 0; --left, window += kRows) {
        const Pack<A, kRows> weights = load<kRows>(window);
        const Index row = position + tap * from.row_tap;
        if (++tap == int(strips.from_taps)) tap = 0, position += from.row;
        A total = 0;  // No weight is negative.
        unrolled<kRows>([&](int r) { total += weights[r]; });
        if (total == 0) continue;

        Pack<T, kChannels> values[kTerms];
        unrolled<Packed ? 1 : kChannels>([&](int k) {
          const char* line = source + (row + channels[k] * from.channel);
          unrolled<kTerms>([&](int t) {
            const T* at = (const T*)(line + offsets[t]);
            if constexpr (Packed) {
              values[t] = load<kChannels>(at);
            } else {
              values[t].items[k] = *at;
            }
          });
        });
        // Zero weights are skipped, or an infinity would spread as NaN.
        A across[kChannels] = {};
        unrolled<kTerms * kChannels>([&](int i) {
          const int t = i / kChannels, k = i % kChannels;
          if (factors[t] != 0) across[k] += factors[t] * values[t][k];
        });
        unrolled<kRows * kChannels>([&](int i) {
          const int r = i / kChannels, k = i % kChannels;
          if (weights[r] != 0) sums[r][k] += weights[r] * across[k];
        });
      }
    }

    char* result = to.data + n * to.sample;
    Index position = strip * kRows;
    int tap = strips.adjoint ? pop_digit(position, strips.to_taps) : 0;
    position = position * to.row + column * to.column + column_tap * to.column_tap;
    const int rows = std::min<Index>(strips.rows - strip * kRows, kRows);
    unrolled<kRows>([&](int r) {
      if (r >= rows) return;
      const Index row = position + tap * to.row_tap;
      if (++tap == int(strips.to_taps)) tap = 0, position += to.row;
      const auto at = [&](int k) { return (T*)(result + (row + channels[k] * to.channel)); };
      if constexpr (Packed) {
        store<kChannels>(at(0), [&](int k) { return sums[r][k]; });
      } else {
        unrolled<kChannels>([&](int k) { narrow(sums[r][k], *at(k)); });
      }
    });
  });
}

template <class T>
void shift(const ShiftTaps& args) {
  using A = Wide<T>;
  const Axis& columns = args.columns;
  const Strided<T> taps(args.taps, columns.size), y(args.y, columns.size * columns.scale);

  Strips<A> strips(args.rows, args.adjoint);
  Lists<A> lists(columns, args.adjoint);
  const Workspace<A> weights(strips.size());
  const Workspace<Term<A>> terms(lists.size() * lists.capacity);
  strips.weights = weights.data(), lists.terms = terms.data();
  launch_items(fill_matrices<A>, strips.size() + lists.size(), strips, lists);

  Items items{0,
              y.channels,
              ceil_div(y.channels, kChannels),
              args.adjoint ? columns.taps : 1,
              args.adjoint ? taps.width : y.width,
              y.channels_last};
  items.count = y.batch * items.groups * strips.count * items.column_taps * items.columns;
  const auto run = [&]<class Index, bool Packed>() {
    Planes<T, Index> from(taps, y.channels, columns.taps), to(y, y.channels, 1);
    if (args.adjoint) std::swap(from, to);
    launch_items(shift_taps<T, Index, Packed>, items.count, from, to, (const T*)args.bias, strips,
                 lists, items);
  };
  if (!fits_32_bits(std::max({items.count, sample_bytes(taps), sample_bytes(y)})))
    return run.template operator()<uint64_t, false>();
  if (taps.channels_last && y.channels_last && y.channels % kChannels == 0 &&
      aligned({taps.data, y.data}))
    return run.template operator()<uint32_t, true>();
  run.template operator()<uint32_t, false>();
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const cuda::ShiftTaps& args) {
  with_dtype(args.dtype, [&](auto element) { cuda::shift<decltype(element)>(args); });
}
