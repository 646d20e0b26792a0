// The MMM loss. In the passes over pixels, a thread takes one pack through the members of one
// group, to or from their Helmert contrasts. Between them, a block for each side diagonalises its
// Gram matrix, and one more applies the formula.
#include "cuda/jacobi.h"

namespace modegan::cuda {
namespace {

// Member k > 0 of a group has row first_row() + k. With labels, first_row() itself is unused.
MODEGAN_DEVICE int64_t first_row(const Groups& groups, int64_t slot) {
  return (groups.order ? slot : slot * (groups.size - 1)) - 1;
}

// Calls f(slot, members, find, row) for each pack of each group. find(buffers, k) is that pack in
// member k, and row(k) is that pack in its contrast.
template <class T, int N, class F>
MODEGAN_DEVICE void for_each_pack(const FormContrasts& args, F f) {
  const int64_t features = args.draws.features, batch = args.draws.batch, packs = features / N;
  for_each_item(args.groups.slots * packs, [&](int64_t item) {
    const int64_t slot = item / packs, at = item % packs * N, count = args.groups.count(slot);
    const auto find = [&](const Buffers& buffers, int64_t k) {
      const int64_t sample = args.groups.member(slot, k);
      return (T*)buffers.at[sample / batch] + sample % batch * features + at;
    };
    const auto row = [&](int64_t k) {
      return (Wide<T>*)args.matrix + (first_row(args.groups, slot) + k) * features + at;
    };
    if (count > 0) f(slot, count, find, row);
  });
}

template <class T, int N>
MODEGAN_KERNEL form(const __grid_constant__ FormContrasts args) {
  for_each_pack<T, N>(args, [&](int64_t slot, int64_t count, auto find, auto row) {
    if (args.groups.order && slot > 0) store<N>(row(0), [](int) { return 0; });
    const Pack<T, N> first = load<N>(find(args.draws.data, 0));
    Wide<T> mean[N];
    unrolled<N>([&](int i) { mean[i] = first[i]; });
    for (int64_t k = 1; k < count; ++k) {
      const Pack<T, N> x = load<N>(find(args.draws.data, k));
      const Helmert<Wide<T>> member(k);
      store<N>(row(k), [&](int i) { return member.contrast(x[i], mean[i]); });
    }
  });
}

template <class T, int N>
MODEGAN_KERNEL spread(const __grid_constant__ SpreadContrasts args) {
  using A = Wide<T>;
  const A factor = 2 * *(const A*)args.grad / args.draws.features;
  for_each_pack<T, N>(args, [&](int64_t, int64_t count, auto find, auto row) {
    A owed[N] = {};
    for (int64_t k = count - 1; k > 0; --k) {
      const Pack<A, N> grad = load<N>(row(k));
      const Helmert<A> member(k);
      store<N>(find(args.grad_draws, k),
               [&](int i) { return member.gradient(factor * grad[i], owed[i]); });
    }
    store<N>(find(args.grad_draws, 0), [&](int i) { return owed[i]; });
  });
}

// One side's Gram matrix, and the memory in which it is diagonalised.
template <class A>
struct Side {
  const A* gram;
  int side, size;  // The second is even.
  int64_t features;
  Groups groups;
  A* memory;

  MODEGAN_SHARED int64_t square() const { return int64_t(size) * size; }
  MODEGAN_SHARED int64_t working() const {
    return 2 * square() + size;
  }  // Matrix, vectors, rotations.
  MODEGAN_SHARED A* values() const { return memory + working(); }  // Largest first.
  MODEGAN_SHARED A* vectors() const { return values() + size; }    // In the same order.
  MODEGAN_SHARED int64_t total() const { return working() + size + square(); }

  MODEGAN_DEVICE int64_t rank() const {
    int64_t groups_present = 0;
    for (int64_t slot = threadIdx.x; slot < groups.slots; slot += kThreads)
      groups_present += groups.count(slot) > 0;
    groups_present = team_sum(groups_present);
    return groups.order ? groups.slots - groups_present : side;
  }
};

constexpr int kEigenThreads = 1024;

template <class A>
struct Sides {
  Side<A> at[2];
};

template <class A>
MODEGAN_KERNEL_OF(kEigenThreads)
decompose(const __grid_constant__ Sides<A> sides, int count) {
  constexpr int kShared = 40 * 1024 / sizeof(A);
  __shared__ A shared[kShared];
  for_each_task(count, [&](int64_t task) {
    const Side<A>& s = sides.at[task];
    A *matrix = s.working() <= kShared ? shared : s.memory, *vectors = matrix + s.square();
    A trace = 0;
    for (int64_t i = 0; i < s.side; ++i) trace += s.gram[i * s.side + i];
    const bool usable =
        trace > 0 && trace - trace == 0;  // Otherwise zero times the trace comes out.
    for (int64_t i = threadIdx.x; i < s.square(); i += blockDim.x) {
      const int64_t row = i / s.size, column = i % s.size, high = row > column ? row : column;
      matrix[i] = usable && high < s.side ? s.gram[high * s.side + row + column - high] / trace : 0;
      vectors[i] = row == column;
    }
    __syncthreads();
    diagonalize(matrix, task == 0 ? vectors : nullptr, vectors + s.square(), s.size);

    for (int64_t i = threadIdx.x; i < s.size; i += blockDim.x) {
      const A value = matrix[i * s.size + i];
      int64_t place = 0;
      for (int64_t j = 0; j < s.size; ++j) {
        const A other = matrix[j * s.size + j];
        place += other > value || (other == value && j < i);
      }
      s.values()[place] = (value > 0 ? value : 0) * (trace / s.features);
      for (int64_t j = 0; task == 0 && j < s.size; ++j)
        s.vectors()[place * s.size + j] = vectors[i * s.size + j];
    }
    __syncthreads();
  });
}

// The gradient by the Gram matrix is the sum over eigenvectors v of slope * v v^T.
template <class A>
MODEGAN_KERNEL finish(Side<A> own, Side<A> data, double eps, A* loss, A* grad_gram) {
  const int64_t rank = own.rank(), data_rank = data.rank();
  A* slopes = own.memory;
  if (threadIdx.x == 0)
    *loss = mmm_loss([&](int64_t k) { return double(own.values()[k]); }, rank,
                     [&](int64_t k) { return double(data.values()[k]); }, data_rank, eps,
                     [&](int64_t k, double slope) { slopes[k] = slope; });
  __syncthreads();
  for (int64_t i = threadIdx.x; i < int64_t(own.side) * own.side; i += kThreads) {
    const A *row = own.vectors() + i / own.side, *column = own.vectors() + i % own.side;
    A sum = 0;
    for (int64_t k = 0; k < rank; ++k) sum += slopes[k] * row[k * own.size] * column[k * own.size];
    grad_gram[i] = sum;
  }
}

template <class A>
void loss_from_grams(const MmmFromGrams& args) {
  const int count = args.real.draws.count > 0 ? 2 : 1;
  Sides<A> sides = {};
  for (int i = 0; i < count; ++i) {
    const Contrasts& c = i == 0 ? args.fake : args.real;
    sides.at[i] = {(const A*)args.grams[i], int(c.side()),  int(round_up(c.side(), 2)),
                   c.draws.features,        args.groups[i], nullptr};
  }
  const Workspace<A> memory(sides.at[0].total() + sides.at[1].total());
  sides.at[0].memory = memory.data();
  sides.at[1].memory = memory.data() + sides.at[0].total();
  const int64_t crossings = std::max(sides.at[0].square(), sides.at[1].square()) / 4;
  launch(decompose<A>, count, std::max(power_of_two(crossings, kEigenThreads), kWarp), sides,
         count);
  launch(finish<A>, 1, kThreads, sides.at[0], sides.at[1], args.eps, (A*)args.loss,
         (A*)args.grad_gram);
}

}  // namespace
}  // namespace modegan::cuda

template <>
void modegan::run(const cuda::FormContrasts& args) {
  using namespace cuda;
  with_packs(
      args.draws.dtype, aligned(args.draws), args.draws.features, [&](auto element, auto width) {
        constexpr int N = decltype(width)::value;
        launch_items(form<decltype(element), N>, args.groups.slots * args.draws.features / N, args);
      });
}

template <>
void modegan::run(const cuda::SpreadContrasts& args) {
  using namespace cuda;
  with_packs(args.draws.dtype, true, args.draws.features, [&](auto element, auto width) {
    constexpr int N = decltype(width)::value;
    launch_items(spread<decltype(element), N>, args.groups.slots * args.draws.features / N, args);
  });
}

template <>
void modegan::run(const cuda::MmmFromGrams& args) {
  with_wide_type(args.fake.draws.dtype,
                 [&](auto wide) { cuda::loss_from_grams<decltype(wide)>(args); });
}
