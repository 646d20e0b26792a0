// Eigenvalues and eigenvectors of a symmetric matrix, by one block. cuSOLVER would make the host
// wait for its status. This is Jacobi's method in round-robin order: each round pairs up all
// indices, and a thread rotates the 2 x 2 block where two pairs cross.
#pragma once

#include <limits>

#include "cuda/device.h"

namespace modegan::cuda {
namespace {

struct IndexPair {
  int p, q;
};

MODEGAN_DEVICE IndexPair pair_in_round(int size, int round, int k) {
  const int last = size - 1, p = round + k, q = round - k;
  return {k == 0 ? last : p < last ? p : p - last, q < 0 ? q + last : q};
}

template <class A>
MODEGAN_DEVICE void rotate(A& x, A& y, const A* rotation) {
  const A cosine = rotation[0], sine = rotation[1], first = cosine * x - sine * y;
  y = sine * x + cosine * y;
  x = first;
}

// `matrix` is [size][size] with an even size and a trace of 1. It ends with the eigenvalues on its
// diagonal. `vectors` goes from the identity to [eigenvalue][component].
template <class A>
__device__ void diagonalize(A* matrix, A* vectors, A* rotations, int size) {
  constexpr A kRounding = std::numeric_limits<A>::epsilon();
  constexpr int kMostSweeps = 40;  // Convergence is quadratic, and takes about 8.
  const int pairs = size / 2;
  const auto at = [&](A* m, int row, int column) -> A& { return m[int64_t(row) * size + column]; };
  bool changed = true;
  for (int sweep = 0; sweep < kMostSweeps && changed; ++sweep) {
    changed = false;
    for (int round = 0; round < size - 1; ++round) {
      bool rotated = false;
      for (int k = threadIdx.x; k < pairs; k += blockDim.x) {
        const IndexPair i = pair_in_round(size, round, k);
        const A a = at(matrix, i.p, i.p), b = at(matrix, i.q, i.q), off = at(matrix, i.p, i.q);
        A tangent = 0;
        if (std::fabs(off) > kRounding * (std::sqrt(std::fabs(a * b)) + A(1e-4))) {
          const A cotangent = (b - a) / (2 * off);  // Of twice the angle.
          tangent = std::copysign(A(1), cotangent) /
                    (std::fabs(cotangent) + std::sqrt(1 + cotangent * cotangent));
          rotated = true;
        }
        rotations[2 * k] = 1 / std::sqrt(1 + tangent * tangent);
        rotations[2 * k + 1] = tangent * rotations[2 * k];
      }
      if (!__syncthreads_or(rotated)) continue;
      changed = true;
      for (int crossing = threadIdx.x; crossing < pairs * pairs; crossing += blockDim.x) {
        const int k = crossing / pairs, l = crossing % pairs;
        const IndexPair i = pair_in_round(size, round, k), j = pair_in_round(size, round, l);
        A pp = at(matrix, i.p, j.p), pq = at(matrix, i.p, j.q), qp = at(matrix, i.q, j.p),
          qq = at(matrix, i.q, j.q);
        rotate(pp, qp, rotations + 2 * k), rotate(pq, qq, rotations + 2 * k);
        rotate(pp, pq, rotations + 2 * l), rotate(qp, qq, rotations + 2 * l);
        at(matrix, i.p, j.p) = pp, at(matrix, i.p, j.q) = k == l ? 0 : pq;
        at(matrix, i.q, j.q) = qq, at(matrix, i.q, j.p) = k == l ? 0 : qp;
        rotate(at(vectors, i.p, j.p), at(vectors, i.q, j.p), rotations + 2 * k);
        rotate(at(vectors, i.p, j.q), at(vectors, i.q, j.q), rotations + 2 * k);
      }
      __syncthreads();
    }
  }
}

}  // namespace
}  // namespace modegan::cuda
