// The MMM loss. Both passes over pixels take a run of features at a time: they form its Helmert
// contrasts in cache, as [contrast][feature], and multiply them there.
#include <array>

#include "cpu/groups.h"
#include "cpu/matrix.h"
#include "formulas.h"

namespace modegan::cpu {
namespace {

constexpr int64_t kRun = 512;
constexpr int kDotRows = 4, kDotColumns = kIsa == Isa::avx512 ? 4 : 2;

template <class T>
struct Plan {
  using A = Wide<T>;
  static constexpr int64_t kPitch = pitch<A>(kRun);

  Draws draws;
  Groups groups;

  int64_t rank, runs;

  explicit Plan(const Contrasts& args)
      : draws(args.draws),
        groups(draws.count * draws.batch,
               [&](int64_t i) { return args.labels ? args.labels[i] : i % draws.batch; }),
        rank(draws.count * draws.batch - groups.size()),
        runs(ceil_div(draws.features, kRun)) {}

  int64_t length(int64_t run) const { return std::min(kRun, draws.features - run * kRun); }

  T* find(const Buffers& buffers, int64_t sample, int64_t run) const {
    return (T*)buffers.at[sample / draws.batch] + sample % draws.batch * draws.features +
           run * kRun;
  }

  // Lanes past the end of the run are zero.
  void form(int64_t run, A* out) const {
    alignas(64) A mean[kRun];
    for (int64_t g = 0; g < groups.size(); ++g) {
      const auto members = groups[g];
      const T* first = find(draws.data, members[0], run);
      for (size_t k = 1; k < members.size(); ++k, out += kPitch) {
        const T* x = find(draws.data, members[k], run);
        const Helmert<A> member(k);
        const bool last = k + 1 == members.size();
        for_each_vector<T>(length(run), [&](int64_t i, auto lanes) {
          Vec<T> running = k == 1 ? load(first + i, lanes) : load(mean + i);
          store(out + i, member.contrast(load(x + i, lanes), running));
          if (!last) store(mean + i, running);
        });
      }
    }
  }

  // The adjoint of form().
  void spread(int64_t run, const A* in, const Buffers& grads) const {
    alignas(64) A later[kRun];  // What a member owes to the contrasts of the members after it.
    for (int64_t g = 0; g < groups.size(); in += (groups[g++].size() - 1) * kPitch) {
      const auto members = groups[g];
      T* first = find(grads, members[0], run);
      if (members.size() == 1) std::fill_n(first, length(run), T{});
      for (size_t k = members.size() - 1; k > 0; --k) {
        T* out = find(grads, members[k], run);
        const Helmert<A> member(k);
        const bool last = k + 1 == members.size();
        for_each_vector<T>(length(run), [&](int64_t i, auto lanes) {
          Vec<T> owed = last ? Vec<T>{} : load(later + i);
          store(out + i, member.gradient(load(in + (k - 1) * kPitch + i), owed), lanes);
          k == 1 ? store(first + i, owed, lanes) : store(later + i, owed);
        });
      }
    }
  }
};

// Adds the products of kDotRows rows from a with kDotColumns rows from b to a tile of sums.
// Meanwhile it fetches the runs at `next`, so that memory works while the arithmetic does.
template <class A, class T>
void add_dots(const A* a, const A* b, int64_t stride, int64_t length, Matrix<double> sums,
              std::array<T*, 2> next) {
  Vec<A> dots[kDotRows][kDotColumns] = {};
  for (int64_t i = 0; i < length; i += kLanes<A>) {
    for (T* run : next) __builtin_prefetch(run + i, 0, 2);
    MODEGAN_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      MODEGAN_UNROLL
      for (int c = 0; c < kDotColumns; ++c)
        dots[r][c] += load(a + r * stride + i) * load(b + c * stride + i);
    }
  }
  MODEGAN_UNROLL
  for (int r = 0; r < kDotRows; ++r) {
    MODEGAN_UNROLL
    for (int c = 0; c < kDotColumns; ++c) *sums.at(r, c) += sum_lanes(dots[r][c]);
  }
}

template <class T>
void forward(const ContrastGram& args) {
  using A = Wide<T>;
  const Plan<T> plan(args);
  const int64_t side = round_up(plan.rank, kDotRows), stride = plan.kPitch;
  const int64_t samples = args.draws.count * args.draws.batch;
  const int64_t parts = std::min(plan.runs, thread_count());
  std::vector<double> sums(parts * side * side);
  parallel_for(parts, side * args.draws.features / parts, [&](int64_t begin, int64_t end) {
    Scratch<A> contrasts(side * stride);
    for (int64_t part = begin; part < end; ++part) {
      const Matrix<double> mine{sums.data() + part * side * side, side};
      for (int64_t run = plan.runs * part / parts; run < plan.runs * (part + 1) / parts; ++run) {
        plan.form(run, contrasts);
        int64_t fetched = 0;
        const auto next = [&] {
          return plan.find(args.draws.data, std::min(fetched++, samples - 1),
                           std::min(run + 1, plan.runs - 1));
        };
        for (int64_t r = 0; r < side; r += kDotRows)
          for (int64_t c = 0; c < r + kDotRows; c += kDotColumns)
            add_dots<A, T>(contrasts + r * stride, contrasts + c * stride, stride, plan.length(run),
                           mine.from(r, c), {next(), next()});
      }
    }
  });

  const Matrix<A> gram{(A*)args.gram, args.side()};
  *args.rank = plan.rank;
  for (int64_t r = 0; r < plan.rank; ++r)
    for (int64_t c = 0; c <= r; ++c) {
      double sum = 0;
      for (int64_t part = 0; part < parts; ++part) sum += sums[(part * side + r) * side + c];
      *gram.at(r, c) = *gram.at(c, r) = sum / args.draws.features;
    }
}

// Rounding can make an eigenvalue negative. NaN stays.
auto largest_first(const Spectrum& spectrum) {
  return [spectrum](int64_t k) {
    const int64_t i = spectrum.rank - 1 - k;
    const double value = spectrum.dtype == DType::float64 ? ((const double*)spectrum.values)[i]
                                                          : ((const float*)spectrum.values)[i];
    return value < 0 ? 0 : value;
  };
}

// The gradient by the Gram matrix is the sum over eigenvectors v of slope * v v^T.
template <class A>
void loss(const MmmLoss& args) {
  const int64_t rank = args.own.rank, side = args.fake.side(), stride = pitch<A>(rank);
  const Matrix<const A> vectors{(const A*)args.vectors, rank};
  Scratch<A> scaled(rank * stride), sum(rank * stride);
  *(A*)args.loss = mmm_loss(largest_first(args.own), rank, largest_first(args.data), args.data.rank,
                            args.eps, [&](int64_t k, double slope) {
                              const int64_t i = rank - 1 - k;
                              for (int64_t c = 0; c < rank; ++c)
                                scaled[i * stride + c] = A(slope) * *vectors.at(i, c);
                            });
  multiply<A>(vectors.transposed(), {scaled, stride}, {sum, stride}, rank, rank, rank, false);
  std::fill_n((A*)args.grad_gram, side * side, 0);
  copy(Matrix<A>{sum, stride}, Matrix<A>{(A*)args.grad_gram, side}, rank, rank);
}

template <class T>
void backward(const MmmBackward& args) {
  using A = Wide<T>;
  const Plan<T> plan(args);
  const int64_t rank = plan.rank, stride = plan.kPitch;
  const A factor = 2 * *(const A*)args.grad / args.draws.features;
  Scratch<A> mixing(rank * pitch<A>(rank));
  for (int64_t r = 0; r < rank; ++r)
    for (int64_t c = 0; c < rank; ++c)
      mixing[r * pitch<A>(rank) + c] = factor * ((const A*)args.grad_gram)[r * args.side() + c];
  parallel_for(plan.runs, rank * kRun, [&](int64_t begin, int64_t end) {
    Scratch<A> contrasts(rank * stride), mixed(rank * stride);
    for (int64_t run = begin; run < end; ++run) {
      plan.form(run, contrasts);
      if (rank > 0)
        multiply<A>({mixing, pitch<A>(rank)}, {contrasts, stride}, {mixed, stride}, rank,
                    plan.length(run), rank, false);
      plan.spread(run, mixed, args.grad_draws);
    }
  });
}

}  // namespace

template <>
void kernel<kIsa>(const ContrastGram& args) {
  with_dtype(args.draws.dtype, [&]<class T>(T) { forward<T>(args); });
}

template <>
void kernel<kIsa>(const MmmLoss& args) {
  with_wide_type(args.own.dtype, [&]<class A>(A) { loss<A>(args); });
}

template <>
void kernel<kIsa>(const MmmBackward& args) {
  with_dtype(args.draws.dtype, [&]<class T>(T) { backward<T>(args); });
}

}  // namespace modegan::cpu
