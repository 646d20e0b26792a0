// Winograd's minimal filtering F(2, 3), and its forms for a convolution after nearest upsampling.
//
// Along one axis, a tile is two inputs d1 and d2 with their neighbours d0 and d3. Its outputs are
// sums of products, and each product is one of kData's four sums times a sum of taps. Upsampled by
// 2, the even and the odd outputs are each a filter of three taps over the inputs, and they share
// some products. Every coefficient is 0, 1 or 1/2 in size, so little accuracy is lost.
//
// F(4, 3) has tiles of four inputs. On the points 0, +-3/4 and +-3/2 it rounds three times as much
// as F(2, 3), and half as much as on the usual 0, +-1 and +-2.
#pragma once

#include "cpu/simd.h"

namespace modegan::cpu {
inline namespace MODEGAN_ISA {

struct TileOfTwo {
  static constexpr double kData[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
};

// Product p is the data's sum kSum[p] times the taps' sum kTaps[p]. kOutputs adds up the products.
template <int Taps, int Scale, int Tile>
struct Form;

template <>
struct Form<3, 1, 2> : TileOfTwo {
  static constexpr int kSum[] = {0, 1, 2, 3};
  static constexpr double kTaps[4][3] = {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}};
  static constexpr double kOutputs[2][4] = {{1, 1, 1, 0}, {0, 1, -1, 1}};
};

template <>
struct Form<3, 1, 4> {
  static constexpr double kData[6][6] = {
      {81. / 64, 0, -45. / 16, 0, 1, 0},   {0, -27. / 16, -2.25, .75, 1, 0},
      {0, 27. / 16, -2.25, -.75, 1, 0},    {0, -27. / 32, -9. / 16, 1.5, 1, 0},
      {0, 27. / 32, -9. / 16, -1.5, 1, 0}, {0, 81. / 64, 0, -45. / 16, 0, 1}};
  static constexpr int kSum[] = {0, 1, 2, 3, 4, 5};
  static constexpr double kTaps[6][3] = {{64. / 81, 0, 0},
                                         {-128. / 243, -32. / 81, -8. / 27},
                                         {-128. / 243, 32. / 81, -8. / 27},
                                         {32. / 243, 16. / 81, 8. / 27},
                                         {32. / 243, -16. / 81, 8. / 27},
                                         {0, 0, 1}};
  static constexpr double kOutputs[4][6] = {{1, 1, 1, 1, 1, 0},
                                            {0, .75, -.75, 1.5, -1.5, 0},
                                            {0, 9. / 16, 9. / 16, 2.25, 2.25, 0},
                                            {0, 27. / 64, -27. / 64, 27. / 8, -27. / 8, 1}};
};

template <>
struct Form<3, 2, 2> : TileOfTwo {
  static constexpr int kSum[] = {0, 1, 2, 2, 3};
  static constexpr double kTaps[5][3] = {
      {1, 0, 0}, {.5, .5, .5}, {0, .5, 0}, {-.5, 0, .5}, {0, 0, 1}};
  static constexpr double kOutputs[4][5] = {
      {1, 1, -1, -1, 0}, {0, 1, -1, 1, 0}, {0, 1, 1, 1, 0}, {0, 1, 1, -1, 1}};
};

template <>
struct Form<5, 2, 2> : TileOfTwo {
  static constexpr int kSum[] = {0, 0, 1, 2, 2, 3, 3};
  static constexpr double kTaps[7][5] = {
      {1, 1, 0, 0, 0},        {1, 0, 0, 0, 0}, {.5, .5, .5, .5, .5}, {.5, .5, -.5, -.5, .5},
      {.5, -.5, -.5, .5, .5}, {0, 0, 0, 0, 1}, {0, 0, 0, 1, 1}};
  static constexpr double kOutputs[4][7] = {
      {1, 0, 1, 1, 0, 0, 0}, {0, 1, 1, 0, 1, 0, 0}, {0, 0, 1, -1, 0, 1, 0}, {0, 0, 1, 0, -1, 0, 1}};
};

// Applies a matrix, or its transpose, along both axes of a square of vectors. Calls read(i, j) once
// for each input, and write(i, j, value) for each output. Unrolled, the zeros cost nothing.
template <class A, bool Transposed, int Rows, int Columns, class Read, class Write>
MODEGAN_INLINE void transform(const double (&matrix)[Rows][Columns], Read read, Write write) {
  constexpr int In = Transposed ? Rows : Columns, Out = Transposed ? Columns : Rows;
  const auto sum = [&](int out, const Vec<A>* terms) __attribute__((always_inline)) {
    Vec<A> total = -Vec<A>{};  // Unlike a sum with +0, this compiles to nothing.
    MODEGAN_UNROLL
    for (int in = 0; in < In; ++in)
      if (const A factor = Transposed ? matrix[in][out] : matrix[out][in])
        total += factor * terms[in];
    return total;
  };
  Vec<A> half[Out][In];
  MODEGAN_UNROLL
  for (int j = 0; j < In; ++j) {
    Vec<A> column[In];
    MODEGAN_UNROLL
    for (int i = 0; i < In; ++i) column[i] = read(i, j);
    MODEGAN_UNROLL
    for (int i = 0; i < Out; ++i) half[i][j] = sum(i, column);
  }
  MODEGAN_UNROLL
  for (int i = 0; i < Out; ++i) {
    MODEGAN_UNROLL
    for (int j = 0; j < Out; ++j) write(i, j, sum(j, half[i]));
  }
}

}  // namespace MODEGAN_ISA
}  // namespace modegan::cpu
