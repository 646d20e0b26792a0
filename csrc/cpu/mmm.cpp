// The MMM loss. Both passes over pixels take a run of features at a time: they form its Helmert
// contrasts in cache, as [contrast][feature], and multiply them there.
#include <span>

#include "cpu/groups.h"
#include "cpu/matrix.h"
#include "formulas.h"

namespace modegan::cpu {
namespace {

constexpr int64_t kRun = 512;
constexpr int kDotRows = 4, kDotColumns = kIsa == Isa::avx512 ? 4 : 2;

// One side's groups. Its samples may have any type whose arithmetic is done in A.
template <class A>
struct Plan {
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

  template <class F>
  void with_type(F f) const {
    with_dtype(draws.dtype, [&]<class T>(T element) {
      if constexpr (std::is_same_v<Wide<T>, A>) f(element);
    });
  }

  template <class T>
  T* find(const Buffers& buffers, int64_t sample, int64_t run) const {
    return (T*)buffers.at[sample / draws.batch] + sample % draws.batch * draws.features +
           run * kRun;
  }

  // Lanes past the end of the run are zero.
  void form(int64_t run, A* out) const {
    with_type([&]<class T>(T) { form<T>(run, out); });
  }

  template <class T>
  void form(int64_t run, A* out) const {
    alignas(64) A mean[kRun];
    for (int64_t g = 0; g < groups.size(); ++g) {
      const auto members = groups[g];
      const T* first = find<T>(draws.data, members[0], run);
      for (size_t k = 1; k < members.size(); ++k, out += kPitch) {
        const T* x = find<T>(draws.data, members[k], run);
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
  template <class T>
  void spread(int64_t run, const A* in, const Buffers& grads) const {
    alignas(64) A later[kRun];  // What a member owes to the contrasts of the members after it.
    for (int64_t g = 0; g < groups.size(); in += (groups[g++].size() - 1) * kPitch) {
      const auto members = groups[g];
      T* first = find<T>(grads, members[0], run);
      if (members.size() == 1) std::fill_n(first, length(run), T{});
      for (size_t k = members.size() - 1; k > 0; --k) {
        T* out = find<T>(grads, members[k], run);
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
// Meanwhile it fetches the run at `next`, so that memory works while the arithmetic does.
template <class A>
void add_dots(const A* a, const A* b, int64_t stride, int64_t length, Matrix<double> sums,
              std::span<const std::byte> next) {
  Vec<A> dots[kDotRows][kDotColumns] = {};
  const int64_t element = next.size() / kRun;
  for (int64_t i = 0; i < length; i += kLanes<A>) {
    __builtin_prefetch(next.data() + i * element, 0, 2);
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

template <class A>
void forward(const ContrastGram& args) {
  const Plan<A> fake(args.fake), real(args.real);
  const int64_t rank = fake.rank + real.rank, features = fake.draws.features;
  const int64_t side = round_up(rank, kDotRows), stride = fake.kPitch;
  const int64_t parts = std::min(fake.runs, thread_count());
  std::vector<std::span<const std::byte>> first_runs;  // Of each sample.
  for (const Plan<A>* plan : {&fake, &real})
    for (int64_t i = 0; i < plan->draws.count * plan->draws.batch; ++i)
      plan->with_type([&]<class T>(T) {
        first_runs.emplace_back((std::byte*)plan->template find<T>(plan->draws.data, i, 0),
                                kRun * sizeof(T));
      });
  std::vector<double> sums(parts * side * side);
  parallel_for(parts, side * features / parts, [&](int64_t begin, int64_t end) {
    Scratch<A> contrasts(side * stride);
    for (int64_t part = begin; part < end; ++part) {
      const Matrix<double> mine{sums.data() + part * side * side, side};
      for (int64_t run = fake.runs * part / parts; run < fake.runs * (part + 1) / parts; ++run) {
        fake.form(run, contrasts);
        real.form(run, contrasts + fake.rank * stride);
        size_t fetched = 0;
        const auto next = [&] {
          const auto first = first_runs[std::min(fetched++, first_runs.size() - 1)];
          return std::span(first.data() + std::min(run + 1, fake.runs - 1) * first.size(),
                           first.size());
        };
        for (int64_t r = 0; r < side; r += kDotRows)
          for (int64_t c = 0; c < r + kDotRows; c += kDotColumns)
            add_dots<A>(contrasts + r * stride, contrasts + c * stride, stride, fake.length(run),
                        mine.from(r, c), next());
      }
    }
  });

  const Matrix<A> gram{(A*)args.gram, args.side()};
  args.ranks[0] = fake.rank, args.ranks[1] = real.rank;
  for (int64_t r = 0; r < rank; ++r)
    for (int64_t c = 0; c <= r; ++c) {
      double sum = 0;
      for (int64_t part = 0; part < parts; ++part) sum += sums[(part * side + r) * side + c];
      *gram.at(r, c) = *gram.at(c, r) = sum / features;
    }
}

// Rounding can make an eigenvalue negative. NaN stays.
template <class A>
auto largest_first(const Spectrum& spectrum) {
  return [spectrum](int64_t k) {
    const double value = ((const A*)spectrum.values)[spectrum.rank - 1 - k];
    return value < 0 ? 0 : value;
  };
}

// out = left^T diag(scale) vectors, where `left` has a row for each of the spectrum's eigenvectors.
template <class A>
void recombine(Matrix<const A> left, int64_t rows, const Spectrum& spectrum,
               const std::vector<A>& scale, Matrix<A> out) {
  const int64_t rank = spectrum.rank, stride = pitch<A>(rank);
  Scratch<A> scaled(rank * stride), sum(rows * stride);
  for (int64_t i = 0; i < rank; ++i)
    for (int64_t c = 0; c < rank; ++c)
      scaled[i * stride + c] = scale[i] * ((const A*)spectrum.vectors)[i * rank + c];
  multiply<A>(left.transposed(), {scaled, stride}, {sum, stride}, rows, rank, rank, false);
  copy(Matrix<A>{sum, stride}, out, rows, rank);
}

// Returns the second term, and writes real's columns of the mixing matrix.
template <class A>
Misalignment misalignment(const MmmLoss& args, Matrix<A> mixing) {
  const int64_t rank = args.own.rank, real_rank = args.data.rank, stride = pitch<A>(rank);
  const auto own = largest_first<A>(args.own), data = largest_first<A>(args.data);
  double trace = 0, real_trace = 0, along = 0, unexplained = 0;
  for (int64_t k = 0; k < rank; ++k) trace += own(k);
  for (int64_t k = 0; k < real_rank; ++k) real_trace += data(k);
  Misalignment term(trace, rank, real_trace, real_rank, args.eps);

  // The products of real's principal directions with the fake contrasts.
  const Matrix<const A> vectors{(const A*)args.data.vectors, real_rank};
  Scratch<A> cross(real_rank * stride), projected(real_rank * stride);
  for (int64_t r = 0; r < real_rank; ++r)
    std::copy_n((const A*)args.gram + (rank + r) * args.side(), rank, cross + r * stride);
  multiply<A>(vectors, {cross, stride}, {projected, stride}, real_rank, rank, real_rank, false);

  const Groups groups = Plan<A>(args.real).groups;
  std::vector<A> weights(real_rank);
  std::vector<double> precisions(real_rank + groups.size());
  for (int64_t i = 0; i < real_rank; ++i) {
    weights[i] = 1 / (data(real_rank - 1 - i) + term.ridge);
    for (const A product : std::span(projected + i * stride, rank))
      along += double(product) * product * weights[i];
    for (int64_t g = 0, row = 0; g < groups.size(); row += groups[g++].size() - 1)
      for_each_precision(vectors.at(i, row), groups[g].size(), weights[i],
                         [&](int64_t k, A part) { precisions[groups[g][k]] += part; });
  }
  for (const double precision : precisions) unexplained += precision > 0 ? 1 / precision : 0;
  term.finish(along, unexplained, args.alignment);
  for (A& weight : weights) weight *= term.by_along;
  if (term.by_along != 0) recombine<A>({projected, stride}, rank, args.data, weights, mixing);
  return term;
}

// The gradient by fake's Gram matrix is the sum over eigenvectors v of slope * v v^T.
template <class A>
void loss(const MmmLoss& args) {
  const int64_t rank = args.own.rank;
  const Matrix<A> mixing{(A*)args.mixing, args.side()};
  std::fill_n(mixing.data, args.fake.side() * args.side(), 0);
  std::vector<A> slopes(rank);
  double loss =
      mmm_loss(largest_first<A>(args.own), rank, largest_first<A>(args.data), args.data.rank,
               args.eps, [&](int64_t k, double slope) { slopes[rank - 1 - k] = slope; });
  if (args.has_real() && args.alignment > 0) {
    const Misalignment term = misalignment(args, mixing.from(0, args.fake.side()));
    loss += term.loss;
    for (A& slope : slopes) slope += term.by_trace;
  }
  *(A*)args.loss = loss;
  recombine<A>({(const A*)args.own.vectors, rank}, rank, args.own, slopes, mixing);
}

template <class T>
void backward(const MmmBackward& args) {
  using A = Wide<T>;
  const Plan<A> fake(args.fake), real(args.real);
  const int64_t rank = fake.rank, stride = fake.kPitch, width = pitch<A>(rank + real.rank);
  const A factor = 2 * *(const A*)args.grad / fake.draws.features;
  Scratch<A> mixing(rank * width);
  int64_t depth = rank;  // Real data is read only if it has a part in the gradient.
  for (int64_t r = 0; r < rank; ++r)
    for (int64_t c = 0; c < rank + real.rank; ++c) {
      const int64_t column = c < rank ? c : c - rank + args.fake.side();
      const A entry = ((const A*)args.mixing)[r * args.side() + column];
      mixing[r * width + c] = factor * entry;
      if (c >= rank && entry != 0) depth = rank + real.rank;
    }
  parallel_for(fake.runs, depth * kRun, [&](int64_t begin, int64_t end) {
    Scratch<A> contrasts(depth * stride), mixed(rank * stride);
    for (int64_t run = begin; run < end; ++run) {
      fake.form(run, contrasts);
      if (depth > rank) real.form(run, contrasts + rank * stride);
      if (rank > 0)
        multiply<A>({mixing, width}, {contrasts, stride}, {mixed, stride}, rank, fake.length(run),
                    depth, false);
      fake.template spread<T>(run, mixed, args.grad_draws);
    }
  });
}

}  // namespace

template <>
void kernel<kIsa>(const ContrastGram& args) {
  with_wide_type(args.fake.draws.dtype, [&]<class A>(A) { forward<A>(args); });
}

template <>
void kernel<kIsa>(const MmmLoss& args) {
  with_wide_type(args.fake.draws.dtype, [&]<class A>(A) { loss<A>(args); });
}

template <>
void kernel<kIsa>(const MmmBackward& args) {
  with_dtype(args.fake.draws.dtype, [&]<class T>(T) { backward<T>(args); });
}

}  // namespace modegan::cpu
