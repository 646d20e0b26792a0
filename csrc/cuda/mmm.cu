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
  int64_t pitch, features;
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
    for (int64_t i = 0; i < s.side; ++i) trace += s.gram[i * s.pitch + i];
    const bool usable =
        trace > 0 && trace - trace == 0;  // Otherwise zero times the trace comes out.
    for (int64_t i = threadIdx.x; i < s.square(); i += blockDim.x) {
      const int64_t row = i / s.size, column = i % s.size, high = row > column ? row : column;
      matrix[i] =
          usable && high < s.side ? s.gram[high * s.pitch + row + column - high] / trace : 0;
      vectors[i] = row == column;
    }
    __syncthreads();
    diagonalize(matrix, vectors, vectors + s.square(), s.size);

    for (int64_t i = threadIdx.x; i < s.size; i += blockDim.x) {
      const A value = matrix[i * s.size + i];
      int64_t place = 0;
      for (int64_t j = 0; j < s.size; ++j) {
        const A other = matrix[j * s.size + j];
        place += other > value || (other == value && j < i);
      }
      s.values()[place] = (value > 0 ? value : 0) * (trace / s.features);
      for (int64_t j = 0; j < s.size; ++j)
        s.vectors()[place * s.size + j] = vectors[i * s.size + j];
    }
    __syncthreads();
  });
}

// Returns the second term, and writes real's columns of the mixing matrix, whose pitch is the Gram
// matrix's. `projected` has room for [own.side][data.size].
template <class A>
MODEGAN_DEVICE Misalignment misalignment(const Side<A>& own, int64_t rank, const Side<A>& data,
                                         int64_t data_rank, const Mmm& args, A* projected) {
  double trace = 0, real_trace = 0, along = 0, unexplained = 0;
  for (int64_t k = 0; k < rank; ++k) trace += own.values()[k];
  for (int64_t k = 0; k < data_rank; ++k) real_trace += data.values()[k];
  Misalignment term(trace, rank, real_trace, data_rank, args.eps);
  const auto weight = [&](int64_t k) { return A(1 / (data.values()[k] + term.ridge)); };

  for (int64_t i = threadIdx.x; i < int64_t(own.side) * data.size; i += kThreads) {
    const int64_t k = i % data.size;
    const A* cross = own.gram + i / data.size * own.pitch + own.side;
    A product = 0;
    for (int64_t c = 0; c < data.side; ++c) product += cross[c] * data.vectors()[k * data.size + c];
    product /= data.features;
    projected[i] = product * weight(k);
    along += double(product) * projected[i];
  }
  A* precisions = data.memory;  // [sample][eigenvector], in what the diagonalisation worked in.
  for (int64_t k = threadIdx.x; k < data.size; k += kThreads)
    for (int64_t slot = 0; slot < data.groups.slots; ++slot)
      if (const int64_t members = data.groups.count(slot))
        for_each_precision(data.vectors() + k * data.size + first_row(data.groups, slot) + 1,
                           members, weight(k), [&](int64_t member, A part) {
                             precisions[data.groups.member(slot, member) * data.size + k] = part;
                           });
  __syncthreads();
  for (int64_t i = threadIdx.x; i < args.real.draws.count * args.real.draws.batch; i += kThreads) {
    double precision = 0;
    for (int64_t k = 0; k < data.size; ++k) precision += precisions[i * data.size + k];
    unexplained += precision > 0 ? 1 / precision : 0;
  }
  along = team_sum(along);
  term.finish(along, team_sum(unexplained), args.alignment);

  for (int64_t i = threadIdx.x; i < int64_t(own.side) * data.side; i += kThreads) {
    const int64_t row = i / data.side, column = i % data.side;
    A sum = 0;
    for (int64_t k = 0; k < data.size; ++k)
      sum += projected[row * data.size + k] * data.vectors()[k * data.size + column];
    ((A*)args.mixing)[row * own.pitch + own.side + column] = term.by_along * sum;
  }
  return term;
}

// The gradient by fake's Gram matrix is the sum over eigenvectors v of slope * v v^T.
template <class A>
MODEGAN_KERNEL finish(const __grid_constant__ Sides<A> sides, const __grid_constant__ Mmm args,
                      A* projected) {
  const Side<A>&own = sides.at[0], &data = sides.at[1];
  const int64_t rank = own.rank(), data_rank = data.rank();
  double second = 0, by_trace = 0;
  if (args.has_real()) {
    const Misalignment term = misalignment(own, rank, data, data_rank, args, projected);
    second = term.loss, by_trace = term.by_trace;
  }
  A* slopes = own.memory;
  if (threadIdx.x == 0)
    *(A*)args.loss =
        second + mmm_loss([&](int64_t k) { return double(own.values()[k]); }, rank,
                          [&](int64_t k) { return double(data.values()[k]); }, data_rank, args.eps,
                          [&](int64_t k, double slope) { slopes[k] = slope; });
  __syncthreads();
  for (int64_t i = threadIdx.x; i < int64_t(own.side) * own.side; i += kThreads) {
    const int64_t row = i / own.side, column = i % own.side;
    A sum = row == column ? by_trace : 0;
    for (int64_t k = 0; k < rank; ++k)
      sum += slopes[k] * own.vectors()[k * own.size + row] * own.vectors()[k * own.size + column];
    ((A*)args.mixing)[row * own.pitch + column] = sum;
  }
}

template <class A>
void loss_from_grams(const MmmFromGrams& args) {
  const int count = args.has_real() ? 2 : 1;
  Sides<A> sides = {};
  for (int i = 0; i < count; ++i) {
    const Contrasts& c = i == 0 ? args.fake : args.real;
    const A* gram = (const A*)args.gram + i * args.fake.side() * (args.side() + 1);
    sides.at[i] = {gram,        int(c.side()),    int(round_up(c.side(), 2)),
                   args.side(), c.draws.features, args.groups[i],
                   nullptr};
  }
  const Workspace<A> projected(args.fake.side() * sides.at[1].size + 1);
  const Workspace<A> memory(sides.at[0].total() + sides.at[1].total());
  sides.at[0].memory = memory.data();
  sides.at[1].memory = memory.data() + sides.at[0].total();
  const int64_t crossings = std::max(sides.at[0].square(), sides.at[1].square()) / 4;
  launch(decompose<A>, count, std::max(power_of_two(crossings, kEigenThreads), kWarp), sides,
         count);
  launch(finish<A>, 1, kThreads, sides, Mmm(args), projected.data());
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
