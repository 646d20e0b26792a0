// Upsampling, padding and a tap's shift as lists of terms for each axis, and strided images.
#pragma once

#include "cuda/device.h"

namespace modegan::cuda {
namespace {

template <class A>
struct alignas(2 * sizeof(A)) Term {
  int index;  // A negative one ends a list.
  A weight;
};

// A list for each position and tap. It names the inputs that an output reads, or in the adjoint the
// outputs that read an input, so that both directions only gather.
template <class A>
struct Table {
  Axis axis;
  bool adjoint;
  Term<A>* terms;

  MODEGAN_SHARED int64_t lists() const {
    return axis.size * (adjoint ? 1 : axis.scale) * axis.taps;
  }
  MODEGAN_SHARED int64_t capacity() const {
    return 1 + (adjoint ? (2 * axis.reach() + 1) * axis.scale : 2);
  }

  MODEGAN_DEVICE void fill(int64_t list) const {
    const int64_t position = list / axis.taps, tap = list % axis.taps;
    Term<A>* next = terms + list * capacity();
    if (adjoint) {
      const int64_t end = std::min(position + axis.reach() + 1, axis.size) * axis.scale;
      _Pragma("unroll 1") for (int64_t output =
                                   std::max<int64_t>(position - axis.reach(), 0) * axis.scale;
                               output < end; ++output)
          for_each_source(axis, output, tap, [&](int64_t input, double weight) {
            if (input == position) *next++ = {int(output), A(weight)};
          });
    } else {
      for_each_source(axis, position, tap,
                      [&](int64_t input, double weight) { *next++ = {int(input), A(weight)}; });
    }
    *next = {-1, 0};
  }
};

template <class A>
struct Resampler {
  const Term<A>*rows, *columns;
  int row_taps, column_taps, row_capacity, column_capacity;

  // Calls f(row, column, weight) for each term of a position and the tap (i, j).
  template <class F>
  MODEGAN_DEVICE void for_each_term(int64_t row, int64_t column, int i, int j, F f) const {
    const Term<A>* across = columns + (column * column_taps + j) * column_capacity;
    for (const Term<A>* r = rows + (row * row_taps + i) * row_capacity; r->index >= 0; ++r)
      for (const Term<A>* c = across; c->index >= 0; ++c)
        f(r->index, c->index, r->weight * c->weight);
  }
};

template <class A>
MODEGAN_KERNEL fill_tables(Table<A> rows, Table<A> columns) {
  for_each_item(rows.lists() + columns.lists(), [&](int64_t list) {
    list < rows.lists() ? rows.fill(list) : columns.fill(list - rows.lists());
  });
}

// Builds the tables on the device: a copy from the host would have to wait, or be pinned.
template <class A>
class Tables {
 public:
  Tables(const Axis& rows, const Axis& columns, bool adjoint)
      : rows_{rows, adjoint, nullptr},
        columns_{columns, adjoint, nullptr},
        memory_(rows_.lists() * rows_.capacity() + columns_.lists() * columns_.capacity()) {
    rows_.terms = memory_.data();
    columns_.terms = rows_.terms + rows_.lists() * rows_.capacity();
    launch_items(fill_tables<A>, rows_.lists() + columns_.lists(), rows_, columns_);
  }

  Resampler<A> resampler() const {
    return {rows_.terms,           columns_.terms,
            int(rows_.axis.taps),  int(columns_.axis.taps),
            int(rows_.capacity()), int(columns_.capacity())};
  }

 private:
  Table<A> rows_, columns_;
  Workspace<Term<A>> memory_;
};

struct Place {
  int64_t n, channel, row, column;
};

template <class T>
struct Strided {
  T* data;
  int64_t batch, channels, height, width, pixel_stride, channel_stride;
  bool channels_last;

  Strided(const Image& image, int64_t columns)
      : data((T*)image.data),
        batch(image.shape.batch),
        channels(image.shape.channels),
        height(image.shape.pixels / columns),
        width(columns),
        pixel_stride(image.shape.channels_last ? channels : 1),
        channel_stride(image.shape.channels_last ? 1 : image.shape.pixels),
        channels_last(image.shape.channels_last) {}

  MODEGAN_SHARED int64_t size() const { return batch * channels * height * width; }

  MODEGAN_DEVICE T* at(int64_t n, int64_t channel, int64_t pixel) const {
    return data + n * channels * height * width + channel * channel_stride + pixel * pixel_stride;
  }
  MODEGAN_DEVICE T* at(int64_t n, int64_t channel, int64_t row, int64_t column) const {
    return at(n, channel, row * width + column);
  }

  // Of data[index].
  MODEGAN_DEVICE Place place(int64_t index) const {
    const int64_t pixels = height * width, inner = channels_last ? channels : pixels,
                  outer = channels_last ? pixels : channels;
    const int64_t first = index % inner, second = index / inner % outer,
                  pixel = channels_last ? second : first;
    return {index / inner / outer, channels_last ? first : second, pixel / width, pixel % width};
  }
};

}  // namespace
}  // namespace modegan::cuda
