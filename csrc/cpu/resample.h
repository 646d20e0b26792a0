// Upsampling, padding and a tap's shift along one axis, as one sparse matrix.
#pragma once

#include <span>
#include <vector>

#include "cpu/matrix.h"
#include "formulas.h"

namespace modegan::cpu {
inline namespace MODEGAN_ISA {

template <class A>
struct Term {
  int64_t offset;
  A weight;
};

// Calls f(output, tap, input, weight) for each entry of the matrix.
template <class F>
void for_each_entry(const Axis& axis, F f) {
  for (int64_t output = 0; output < axis.size * axis.scale; ++output)
    for (int64_t tap = 0; tap < axis.taps; ++tap)
      for_each_source(axis, output, tap,
                      [&](int64_t input, double weight) { f(output, tap, input, weight); });
}

// The entries, sorted into lists of terms.
template <class A>
class Table {
 public:
  // place(output, tap, input) returns the list that an entry joins, and its offset.
  template <class Place>
  Table(const Axis& axis, int64_t lists, Place place) : starts_(lists + 2) {
    for_each_entry(axis, [&](int64_t output, int64_t tap, int64_t input, double) {
      ++starts_[place(output, tap, input).first + 2];
    });
    for (int64_t i = 2; i < lists + 2; ++i) starts_[i] += starts_[i - 1];
    terms_.resize(starts_.back());
    for_each_entry(axis, [&](int64_t output, int64_t tap, int64_t input, double weight) {
      const auto [list, offset] = place(output, tap, input);
      terms_[starts_[list + 1]++] = {offset, A(weight)};
    });
  }

  std::span<const Term<A>> operator[](int64_t list) const {
    return {terms_.data() + starts_[list], terms_.data() + starts_[list + 1]};
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<Term<A>> terms_;
};

template <int Vectors, class A>
MODEGAN_INLINE void mix_vectors(const A* in, A* out, std::span<const Term<A>> terms,
                                const A* start) {
  Vec<A> sums[Vectors];
  MODEGAN_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = start ? load(start + v * kLanes<A>) : Vec<A>{};
  for (const Term<A>& term : terms) {
    MODEGAN_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[v] += term.weight * load(in + term.offset + v * kLanes<A>);
  }
  MODEGAN_UNROLL
  for (int v = 0; v < Vectors; ++v) store(out + v * kLanes<A>, sums[v]);
}

// For each row r: out[r] = start + the sum over terms_of(r) of weight * in[r][offset...].
// Whole vectors are read and written, so up to a vector past `width` is overwritten.
template <class A, class Terms>
void mix(Matrix<A> in, Matrix<A> out, int64_t rows, int64_t width, Terms terms_of,
         const A* start = nullptr) {
  const int64_t vectors = ceil_div(width, kLanes<A>);
  for (int64_t v = 0; v < vectors; v += 6) {
    const int64_t at = v * kLanes<A>;
    with_constant<1, 6>(vectors - v, [&](auto count) {
      for (int64_t r = 0; r < rows; ++r)
        mix_vectors<decltype(count)::value, A>(in.data + r * in.row_stride + at,
                                               out.data + r * out.row_stride + at, terms_of(r),
                                               start ? start + at : nullptr);
    });
  }
}

}  // namespace MODEGAN_ISA
}  // namespace modegan::cpu
