// Cache-sized matrices: scratch memory, copies between layouts and types, and their product.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "cpu/simd.h"

namespace modegan::cpu {
inline namespace MODEGAN_ISA {

// Scratch memory, with room for a whole vector to start at its last element.
template <class A>
class Scratch {
 public:
  explicit Scratch(int64_t count, bool zeroed = true) {
    const size_t bytes = count * sizeof(A) + kVectorBytes;
    data_ = static_cast<A*>(operator new(bytes, kLine));
    advise_huge_pages(data_, bytes);
    if (zeroed) std::memset(data_, 0, bytes);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kLine); }
  operator A*() const { return data_; }

 private:
  static constexpr std::align_val_t kLine{64};
  A* data_;
};

// A row length for scratch: an odd number of cache lines, so that columns use every cache set.
template <class A>
constexpr int64_t pitch(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(A);
  return count <= 2 * kLine ? round_up(count, kLanes<A>) : (ceil_div(count, kLine) | 1) * kLine;
}

// One of the two strides is 1.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride = 1;

  T* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <bool Add, class T, class Lanes>
MODEGAN_INLINE void put(T* to, Vec<T> value, Lanes lanes) {
  if constexpr (Add) value += load(to, lanes);
  store(to, value, lanes);
}

// Copies up to a square of vectors from contiguous columns to contiguous rows.
template <bool Add, class S, class D, class Rows, class Columns>
MODEGAN_INLINE void copy_square(Matrix<S> from, Matrix<D> to, Rows rows, Columns columns) {
  const auto within = []<class Lanes>(int i, Lanes lanes) {
    if constexpr (std::is_same_v<Lanes, Whole>)
      return true;
    else
      return i < lanes;
  };
  Vec<D> square[kLanes<D>];
  MODEGAN_UNROLL
  for (int c = 0; c < kLanes<D>; ++c)
    square[c] = within(c, columns) ? load(from.data + c * from.column_stride, rows) : Vec<D>{};
  transpose(square);
  MODEGAN_UNROLL
  for (int r = 0; r < kLanes<D>; ++r)
    if (within(r, rows)) put<Add>(to.data + r * to.row_stride, square[r], columns);
}

// to = from, or to += from.
template <bool Add = false, class S, class D>
void copy(Matrix<S> from, Matrix<D> to, int64_t rows, int64_t columns) {
  if (to.column_stride != 1) return copy<Add>(from.transposed(), to.transposed(), columns, rows);
  const auto square = [&](int64_t r, auto height, int64_t c, auto width) {
    copy_square<Add>(from.from(r, c), to.from(r, c), height, width);
  };
  if (from.column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r)
      for_each_vector<D>(columns, [&](int64_t c, auto lanes) {
        put<Add>(to.data + r * to.row_stride + c, load(from.data + r * from.row_stride + c, lanes),
                 lanes);
      });
  } else if (from.column_stride > to.row_stride) {  // The longer stride goes in the outer loop.
    for_each_vector<D>(columns, [&](int64_t c, auto width) {
      for_each_vector<D>(rows, [&](int64_t r, auto height) { square(r, height, c, width); });
    });
  } else {
    for_each_vector<D>(rows, [&](int64_t r, auto height) {
      for_each_vector<D>(columns, [&](int64_t c, auto width) { square(r, height, c, width); });
    });
  }
}

// A tile of a product that stays in registers: entries of a are broadcast against rows of b.
template <int Rows, int Vectors, class A>
MODEGAN_INLINE void multiply_tile(Matrix<const A> a, const A* b, int64_t b_stride, A* c,
                                  int64_t c_stride, int64_t depth, bool add) {
  Vec<A> sums[Rows][Vectors] = {};
  const A* column = a.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth;
                               ++k, column += a.column_stride, b += b_stride) {
    Vec<A> row[Vectors];
    MODEGAN_UNROLL
    for (int v = 0; v < Vectors; ++v) row[v] = load(b + v * kLanes<A>);
    MODEGAN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<A> factor = splat<A>(column[r * a.row_stride]);
      MODEGAN_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * row[v];
    }
  }
  MODEGAN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MODEGAN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      A* to = c + r * c_stride + v * kLanes<A>;
      store(to, add ? sums[r][v] + load(to) : sums[r][v]);
    }
  }
}

// A column of tiles in one call, which would otherwise cost as much as a shallow tile.
template <int Rows, int Vectors, class A>
__attribute__((noinline)) void multiply_tiles(const Matrix<const A>& a, const Matrix<A>& b,
                                              const Matrix<A>& c, int64_t rows, int64_t depth,
                                              bool add) {
  for (int64_t r = 0; r < rows; r += Rows)
    multiply_tile<Rows, Vectors>(a.from(r, 0), b.data, b.row_stride, c.at(r, 0), c.row_stride,
                                 depth, add);
}

constexpr int kTileRows = 6, kTileVectors = kIsa == Isa::avx512 ? 4 : 2;

// c = a b, or c += a b. Rows of b and c are contiguous and have room for whole vectors.
// A panel of b stays in L1 while the rows of a pass by.
template <class A>
void multiply(Matrix<const A> a, Matrix<A> b, Matrix<A> c, int64_t rows, int64_t columns,
              int64_t depth, bool add) {
  constexpr int64_t kPanelRows = (20 << 10) / (kTileVectors * kVectorBytes);
  const int64_t vectors = ceil_div(columns, kLanes<A>);
  const int64_t slice = depth <= kPanelRows ? depth : ceil_div(depth, ceil_div(depth, kPanelRows));
  for (int64_t k = 0; k < depth; k += slice) {
    // Tiles are as even as possible, because a thin one cannot hide the latency of its sums.
    for (int64_t v = 0, width; v < vectors; v += width) {
      width = vectors - v >= 2 * kTileVectors ? kTileVectors
              : vectors - v > kTileVectors    ? (vectors - v + 1) / 2
                                              : vectors - v;
      for (int64_t r = 0, count; r < rows; r += count) {
        const int64_t left = rows - r,
                      whole = left % kTileRows ? (left - 4) / kTileRows : left / kTileRows;
        count = whole ? whole * kTileRows : left > kTileRows ? 4 : left;
        with_constant<1, kTileVectors>(width, [&](auto Vectors) {
          with_constant<1, kTileRows>(count, [&](auto Rows) {
            multiply_tiles<decltype(Rows)::value, decltype(Vectors)::value>(
                a.from(r, k), b.from(k, v * kLanes<A>), c.from(r, v * kLanes<A>), count,
                std::min(slice, depth - k), add || k > 0);
          });
        });
      }
    }
  }
}

}  // namespace MODEGAN_ISA
}  // namespace modegan::cpu
