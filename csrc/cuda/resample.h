// Upsampling, padding and the taps' shifts, as a sparse matrix for each axis: R for the rows and C
// for the columns. The adjoint has the transposed matrices, so that both directions only gather.
#pragma once

#include "cuda/device.h"

namespace modegan::cuda {
namespace {

constexpr int kRows = 8;  // Of a strip.

// R, as a dense window of source rows for each strip: weights[strip][source row][row of the strip].
template <class A>
struct Strips {
  Axis axis;
  bool adjoint;
  int64_t from_taps, to_taps, rows, count, reach, window;
  A* weights = nullptr;

  Strips(const Axis& axis, bool adjoint)
      : axis(axis),
        adjoint(adjoint),
        from_taps(adjoint ? 1 : axis.taps),
        to_taps(adjoint ? axis.taps : 1),
        rows(axis.size * per_input()),
        count(ceil_div(rows, kRows)),
        reach(axis.reach()) {
    const int64_t inputs =
        kRows % per_input() ? ceil_div(kRows - 1, per_input()) + 1 : kRows / per_input();
    window = (inputs + 2 * reach) * (adjoint ? axis.scale : axis.taps);
  }

  // The result's rows for each row of the low-resolution input.
  MODEGAN_SHARED int64_t per_input() const { return adjoint ? axis.taps : axis.scale; }
  MODEGAN_SHARED int64_t size() const { return count * window * kRows; }

  // The source's position at the start of a window. Rows outside the source have zero weights.
  template <class Index>
  MODEGAN_DEVICE Index start(Index strip) const {
    return (strip * kRows / Index(per_input()) - Index(reach)) * Index(adjoint ? axis.scale : 1);
  }

  MODEGAN_DEVICE void fill(int64_t index) const {
    const int64_t strip = index / kRows / window, entry = index / kRows % window;
    const int64_t row = strip * kRows + index % kRows, source = start(strip) + entry / from_taps;
    const int64_t output = adjoint ? source : row, input = adjoint ? row / to_taps : source;
    A weight = 0;
    if (output >= 0 && output < axis.size * axis.scale)
      for_each_source(axis, output, (adjoint ? row : entry) % axis.taps, [&](int64_t i, double w) {
        if (i == input) weight = w;
      });
    weights[index] = weight;
  }
};

template <class A>
struct alignas(2 * sizeof(A)) Term {
  int index;
  A weight;
};

// C, as terms[position][tap][capacity]: the inputs that an output reads, or in the adjoint the
// outputs that read an input. Short lists are filled up with zeros.
template <class A>
struct Lists {
  Axis axis;
  bool adjoint;
  int64_t reach, capacity;
  Term<A>* terms = nullptr;

  Lists(const Axis& axis, bool adjoint)
      : axis(axis),
        adjoint(adjoint),
        reach(axis.reach()),
        capacity(adjoint ? (2 * reach + 1) * axis.scale : 2) {}

  MODEGAN_SHARED int64_t size() const { return axis.size * (adjoint ? 1 : axis.scale) * axis.taps; }

  MODEGAN_DEVICE void fill(int64_t list) const {
    const int64_t position = list / axis.taps, tap = list % axis.taps;
    Term<A>* next = terms + list * capacity;
    if (adjoint) {
      const int64_t begin = std::max<int64_t>(position - reach, 0) * axis.scale;
      const int64_t end = std::min(position + reach + 1, axis.size) * axis.scale;
      _Pragma("unroll 1") for (int64_t output = begin; output < end; ++output)
          for_each_source(axis, output, tap, [&](int64_t input, double weight) {
            if (input == position) *next++ = {int(output), A(weight)};
          });
    } else {
      for_each_source(axis, position, tap,
                      [&](int64_t input, double weight) { *next++ = {int(input), A(weight)}; });
    }
    while (next < terms + (list + 1) * capacity) *next++ = {0, 0};
  }
};

// The matrices are built on the device: a copy from the host would have to wait, or be pinned.
template <class A>
MODEGAN_KERNEL fill_matrices(Strips<A> rows, Lists<A> columns) {
  for_each_item(rows.size() + columns.size(),
                [&](int64_t i) { i < rows.size() ? rows.fill(i) : columns.fill(i - rows.size()); });
}

}  // namespace
}  // namespace modegan::cuda
