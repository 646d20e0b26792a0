// softmax(query . key) value over an image's pixels, in memory that is linear in their number.
//
// A strip of queries is worked at a time, against all keys. Its matrices are [key or channel]
// [query], so vectors run along the queries, and the softmax needs no sum across lanes. The
// backward pass computes a strip's weights again. Loop order: image > part of its strips > strip.
#include "cpu/layers.h"
#include "cpu/stream.h"

namespace modegan::cpu {
namespace {

// e^x for x <= 0. Negligible results are zero, since subnormal numbers slow the products down.
template <class V>
MODEGAN_INLINE V exponential(V x) {
  if constexpr (std::is_same_v<V, Floats>) {
    constexpr float kRound = 0x1.8p23f + 127;  // Leaves the biased exponent in a sum's low bits.
    const V rounded = x * 1.44269504f + kRound, n = rounded - kRound;
    const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts.
    V series = r * (1.f / 720) + 1.f / 120;
    for (const float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
    return x < -60 ? V{} : series * V(Bits32(rounded) << 23);
  } else {
    for (int i = 0; i < kCount<V>; ++i) x[i] = std::exp(x[i]);
    return x;
  }
}

template <class T>
struct Strips {
  using A = Wide<T>;
  using V = Vec<T>;
  static constexpr int64_t kWidth = kTileVectors * kLanes<A>;

  // A matrix that owns its memory.
  struct Buffer : Matrix<A> {
    Scratch<A> memory;
    Buffer(int64_t rows, int64_t columns = kWidth)
        : Matrix<A>{nullptr, round_up(columns, kLanes<A>)}, memory(rows * this->row_stride) {
      this->data = memory;
    }
  };

  static Matrix<const A> factor(Matrix<A> m) { return {m.data, m.row_stride, m.column_stride}; }

  const Attention& args;
  const int64_t pixels = args.x.shape.pixels, keys = args.keys, values = args.y.shape.channels;
  const bool backward = args.grad_x.data;
  const Buffer x{pixels, args.x.shape.channels}, weights{pixels}, queries{keys}, y{values},
      grad_scores{backward * pixels}, grad_y{backward * kWidth, values};
  const Matrix<const A> key = factor(x.from(0, keys)), value = factor(x.from(0, 2 * keys));
  V shares[kTileVectors] = {};  // The weights times these sum to 1.

  // Calls f(offset in a strip's matrix, vector of its row) for the first `count` queries.
  MODEGAN_INLINE static void for_each(int64_t rows, int64_t count, auto f) {
    for (int64_t row = 0; row < rows; ++row) {
      MODEGAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        if (v * kLanes<A> < count) f(row * kWidth + v * kLanes<A>, v);
    }
  }

  void weigh(int64_t first, int64_t count) {
    copy(x.from(first, 0).transposed(), queries, keys, count);
    multiply(key, queries, weights, pixels, count, keys, false);
    A* const w = weights.data;
    V top[kTileVectors] = {}, sums[kTileVectors] = {};
    for_each(1, count, [&](int64_t at, int v) { top[v] = load(w + at); });
    for_each(pixels, count, [&](int64_t at, int v) {
      const V score = load(w + at);
      top[v] = score > top[v] ? score : top[v];
    });
    for_each(pixels, count, [&](int64_t at, int v) {
      const V weight = exponential(load(w + at) - top[v]);
      sums[v] += weight;
      store(w + at, weight);
    });
    for_each(1, count, [&](int64_t, int v) { shares[v] = 1 / sums[v]; });
  }

  void normalize_y(int64_t count) const {
    for_each(values, count,
             [&](int64_t at, int v) { store(y.data + at, load(y.data + at) * shares[v]); });
  }

  void forward(int64_t n, int64_t first, int64_t count) const {
    multiply(value.transposed(), weights, y, values, count, pixels, false);
    normalize_y(count);
    copy(y.transposed(), pixels_of<T>(args.y, n).from(first, 0), count, values);
  }

  // Stores the queries' gradient, and writes or adds this strip's part of the other two.
  void differentiate(int64_t n, int64_t first, int64_t count, Matrix<A> grad_key,
                     Matrix<A> grad_value, bool add) const {
    copy(pixels_of<T>(args.y, n).from(first, 0), y.transposed(), count, values);
    normalize_y(count);
    copy(y.transposed(), grad_y, count, values);
    multiply(factor(weights), grad_y, grad_value, pixels, values, count, add);
    multiply(value, y, grad_scores, pixels, count, values, false);
    A *const w = weights.data, *const g = grad_scores.data;
    V means[kTileVectors] = {};
    for_each(pixels, count, [&](int64_t at, int v) { means[v] += load(w + at) * load(g + at); });
    for_each(1, count, [&](int64_t, int v) { means[v] *= shares[v]; });
    for_each(pixels, count,
             [&](int64_t at, int v) { store(g + at, load(w + at) * (load(g + at) - means[v])); });
    multiply(factor(grad_scores), x.from(first, 0), grad_key, pixels, keys, count, add);
    multiply(key.transposed(), grad_scores, queries, keys, count, pixels, false);
    copy(queries.transposed(), pixels_of<T>(args.grad_x, n).from(first, 0), count, keys);
  }
};

template <class T>
void attend(const Attention& args) {
  using A = Wide<T>;
  constexpr int64_t width = Strips<T>::kWidth;
  const Shape shape = args.x.shape;
  const int64_t pixels = shape.pixels, keys = args.keys, values = args.y.shape.channels;
  const int64_t strips = ceil_div(pixels, width), parts = parts_for(shape.batch, strips);
  // Each part sums the gradients of the keys and the values by itself, as [pixel][key, value].
  const int64_t gap = round_up(keys, kLanes<A>), row = gap + round_up(values, kLanes<A>);
  const Scratch<A> sums(args.grad_x.data ? shape.batch * parts * pixels * row : 0, false);
  const auto sums_of = [&](int64_t task) { return Matrix<A>{sums + task * pixels * row, row}; };

  const int64_t cost = pixels * pixels / parts * shape.channels / 16;
  parallel_for(shape.batch * parts, cost, [&](int64_t begin, int64_t end) {
    Strips<T> s{args};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t n = task / parts, start = task % parts * width;
      copy(pixels_of<T>(args.x, n), s.x, pixels, shape.channels);
      for (int64_t first = start; first < pixels; first += parts * width) {
        const int64_t count = std::min(width, pixels - first);
        s.weigh(first, count);
        if (s.backward)
          s.differentiate(n, first, count, sums_of(task), sums_of(task).from(0, gap),
                          first > start);
        else
          s.forward(n, first, count);
      }
    }
  });
  if (!args.grad_x.data) return;
  parallel_for(shape.batch, pixels * row, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const Matrix<A> total = sums_of(n * parts);
      for (int64_t part = 1; part < parts; ++part)
        copy<true>(sums_of(n * parts + part), total, pixels, row);
      copy(total, pixels_of<T>(args.grad_x, n).from(0, keys), pixels, keys);
      copy(total.from(0, gap), pixels_of<T>(args.grad_x, n).from(0, 2 * keys), pixels, values);
    }
  });
}

}  // namespace

template <>
void kernel<kIsa>(const Attention& args) {
  with_dtype(args.dtype, [&]<class T>(T) { attend<T>(args); });
}

}  // namespace modegan::cpu
