// Resize-conv in Winograd's form. For each input pixel and channel pair it takes 6.25
// multiplications for a 3x3 kernel at 2x, 12.25 for a 5x5 one, and 4 or 2.25 for 3x3 at 1x.
//
// Square tiles of inputs lie in rows, and a band of those rows is worked at a time. Transformed
// data is a stack of matrices [tile][channel], one for each place in a transformed tile, and each
// place has a matrix product of its own. The backward pass is the transpose of every step. Loop
// order:
//   forward   block of outputs > band > (block of inputs > (load, transform, multiply); store)
//   backward  block of inputs > band > block of outputs >
//             (load, transform; multiply for grad_x; multiply for grad_weight)
#include "cpu/winograd.h"

#include "cpu/stream.h"

namespace modegan::cpu {
namespace {

// A square of matrices. Their starts are an odd number of cache lines apart, as their rows are.
template <class A>
class Stack {
 public:
  Stack(int side, int64_t rows, int64_t columns)
      : side_(side),
        row_stride_(round_up(columns, kLanes<A>)),
        stride_(pitch<A>(rows * row_stride_)),
        data_(side * side * stride_, false) {}

  Matrix<A> operator()(int i, int j) const {
    return {data_ + (i * side_ + j) * stride_, row_stride_};
  }
  Matrix<const A> factor(int i, int j) const { return {(*this)(i, j).data, row_stride_}; }

 private:
  int64_t side_, row_stride_, stride_;
  Scratch<A> data_;
};

// Rows [begin, end) of tiles, counted through the whole batch.
struct Band {
  int64_t begin, end;
};

// The steps that do not depend on the caller's type.
template <class A, int Taps, int Scale, int Tile>
struct Tiles {
  using F = Form<Taps, Scale, Tile>;
  static constexpr int kProducts = std::size(F::kSum), kSide = Tile * Scale;
  // Enough tiles to reuse a panel of weights, and few enough for the stacks to stay in L2.
  static constexpr int64_t kBandTiles = 48, kBlock = 64, kMostBlock = 2 * kBlock;

  int64_t inputs, outputs, height, width, down, across, rows, band;

  explicit Tiles(const ResizeConv& args)
      : inputs(args.x.shape.channels),
        outputs(args.y.shape.channels),
        height(args.rows.size),
        width(args.columns.size),
        down(ceil_div(height, Tile)),
        across(ceil_div(width, Tile)),
        rows(args.x.shape.batch * down),
        band(std::min(rows, ceil_div(kBandTiles, across))) {}

  // The first input pixel of a row of tiles, in the stream. Then the same with a row of neighbours.
  int64_t pixel(int64_t row) const { return (row / down * height + row % down * Tile) * width; }
  int64_t first_near(int64_t row) const { return pixel(row) - (row % down ? width : 0); }
  int64_t end_near(int64_t row) const { return pixel(row) + (row % down ? width : 0); }

  int64_t cost(int64_t tasks) const { return rows * across * outputs * inputs / tasks; }

  // One block, or several even ones. A remainder would unbalance two of them.
  static int64_t block(int64_t channels, int64_t most = kMostBlock) {
    if (channels < std::min(most, kMostBlock)) return round_up(channels, kLanes<A>);
    return even_block(channels, std::min(most, kBlock));
  }

  // The widest block at which all threads' transformed weights, of `depth` rows each, take less
  // memory than the upsampled tensor, its gradient and a copy of the weights would.
  int64_t affordable(int64_t depth) const {
    const int64_t spare = (8 * pixel(rows) + Taps * Taps * outputs) * inputs;
    const int64_t column = thread_count() * kProducts * kProducts * depth;
    return std::max<int64_t>(spare / column / 16, 1) * 16;
  }

  // Calls f(tile, channel, its pixels) for each vector of channels. `pixels` holds the band's
  // inputs with their neighbours, or else its outputs. Pixels beyond the image share one place.
  template <bool Inputs, class G>
  MODEGAN_INLINE void for_each_tile(Band b, Matrix<A> pixels, int64_t channels, G f) const {
    constexpr int64_t side = Inputs ? Tile + 2 : kSide, scale = Inputs ? 1 : Scale, halo = Inputs;
    const int64_t origin = Inputs ? first_near(b.begin) : pixel(b.begin) * Scale * Scale;
    A zeros[kMostBlock] = {};
    for (int64_t row = b.begin, tile = 0; row < b.end; ++row) {
      const int64_t top = row % down * Tile * scale - halo;
      const int64_t image = row / down * height * width * scale * scale - origin;
      for (int64_t left = -halo; left < Tile * across * scale - halo;
           left += Tile * scale, ++tile) {
        A* at[side][side];
        for (int64_t i = 0, y = top; i < side; ++i, ++y)
          for (int64_t j = 0, x = left; j < side; ++j, ++x)
            at[i][j] = y >= 0 && y < height * scale && x >= 0 && x < width * scale
                           ? pixels.at(image + y * width * scale + x, 0)
                           : zeros;
        for (int64_t c = 0; c < channels; c += kLanes<A>) f(tile, c, at);
      }
    }
  }

  template <bool Inputs>
  __attribute__((noinline)) void from_pixels(Band b, Matrix<A> pixels, int64_t channels,
                                             const Stack<A>& to) const {
    for_each_tile<Inputs>(b, pixels, channels, [&](int64_t tile, int64_t c, auto& at) {
      const auto read = [&](int i, int j) { return load(at[i][j] + c); };
      const auto write = [&](int i, int j, Vec<A> v) { store(to(i, j).at(tile, c), v); };
      if constexpr (Inputs)
        transform<A, false>(F::kData, read, write);
      else
        transform<A, true>(F::kOutputs, read, write);
    });
  }

  __attribute__((noinline)) void to_outputs(Band b, const Stack<A>& from, int64_t channels,
                                            const A* bias, Matrix<A> pixels) const {
    for_each_tile<false>(b, pixels, channels, [&](int64_t tile, int64_t c, auto& at) {
      const Vec<A> offset = load(bias + c);
      transform<A, false>(
          F::kOutputs, [&](int i, int j) { return load(from(i, j).at(tile, c)); },
          [&](int i, int j, Vec<A> v) { store(at[i][j] + c, v + offset); });
    });
  }

  __attribute__((noinline)) void add_to_inputs(Band b, const Stack<A>& from, int64_t channels,
                                               Matrix<A> pixels) const {
    for_each_tile<true>(b, pixels, channels, [&](int64_t tile, int64_t c, auto& at) {
      transform<A, true>(
          F::kData, [&](int i, int j) { return load(from(i, j).at(tile, c)); },
          [&](int i, int j, Vec<A> v) { put<true>(at[i][j] + c, v, Whole{}); });
    });
  }

  // Between `taps`, as [tap][channel], and one row of a stack. The way back is the transpose.
  template <bool Back>
  __attribute__((noinline)) static void weights(Matrix<A> taps, int64_t channels,
                                                const Stack<A>& stack, int64_t row) {
    for (int64_t c = 0; c < channels; c += kLanes<A>) {
      const auto at = [&](bool tap, int i, int j) {
        return tap ? taps.at(i * Taps + j, c) : stack(i, j).at(row, c);
      };
      transform<A, Back>(
          F::kTaps, [&](int i, int j) { return load(at(!Back, i, j)); },
          [&](int i, int j, Vec<A> v) { store(at(Back, i, j), v); });
    }
  }
};

template <class T, int Taps, int Scale, int Tile>
void run(const ResizeConv& args) {
  using A = Wide<T>;
  using S = Tiles<A, Taps, Scale, Tile>;
  const S s(args);
  constexpr int64_t taps = Taps * Taps, area = Scale * Scale;
  const int64_t out_block = S::block(s.outputs, s.affordable(s.inputs)),
                in_block = S::block(s.inputs);
  const int64_t blocks = ceil_div(s.outputs, out_block), tiles = s.band * s.across;
  const int64_t cuts = parts_for(blocks, ceil_div(s.rows, s.band));
  parallel_for(blocks * cuts, s.cost(blocks * cuts), [&](int64_t begin, int64_t end) {
    const Stack<A> weights(S::kProducts, s.inputs, out_block), data(Tile + 2, tiles, in_block),
        products(S::kProducts, tiles, out_block);
    const Scratch<A> bias(out_block), stored(16 * taps * out_block),
        pixels(std::max((Tile * s.band + 2) * s.width * in_block,
                        Tile * Tile * area * tiles * out_block));
    const Matrix<A> x{pixels, in_block}, y{pixels, out_block};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t out = task % blocks * out_block, count = std::min(out_block, s.outputs - out);
      if (args.bias) copy(Matrix<T>{(T*)args.bias + out, 0}, Matrix<A>{bias, 0}, 1, count);
      for (int64_t in = 0; in < s.inputs; in += 16) {
        const int64_t some = std::min<int64_t>(16, s.inputs - in);
        load_weights<T>(args.weight, out, count, in, some, Matrix<A>{stored, taps * out_block},
                        out_block);
        for (int64_t i = 0; i < some; ++i)
          S::template weights<false>({stored + i * taps * out_block, out_block}, count, weights,
                                     in + i);
      }
      const int64_t part = task / blocks, stop = s.rows * (part + 1) / cuts;
      for (int64_t row = s.rows * part / cuts; row < stop; row += s.band) {
        const Band b{row, std::min(row + s.band, stop)};
        for (int64_t in = 0; in < s.inputs; in += in_block) {
          const int64_t depth = std::min(in_block, s.inputs - in);
          load_pixels<T>(args.x, s.first_near(b.begin), s.end_near(b.end), in, depth, x);
          s.template from_pixels<true>(b, x, depth, data);
          for (int i = 0; i < S::kProducts; ++i)
            for (int j = 0; j < S::kProducts; ++j)
              multiply(data.factor(S::F::kSum[i], S::F::kSum[j]), weights(i, j).from(in, 0),
                       products(i, j), (b.end - b.begin) * s.across, count, depth, in > 0);
        }
        s.to_outputs(b, products, count, bias, y);
        store_pixels<T>(args.y, s.pixel(b.begin) * area, s.pixel(b.end) * area, out, count, y);
      }
    }
  });
}

template <class T, int Taps, int Scale, int Tile>
void run(const ResizeConvBackward& args) {
  using A = Wide<T>;
  using S = Tiles<A, Taps, Scale, Tile>;
  const S s(args);
  constexpr int64_t taps = Taps * Taps, area = Scale * Scale;
  const bool for_x = args.grad_x.data, for_weight = args.grad_weight.data;
  const int64_t in_block = S::block(s.inputs, s.affordable(2 * s.outputs)),
                out_block = S::block(s.outputs);
  const int64_t blocks = ceil_div(s.inputs, in_block), tiles = s.band * s.across;
  const int64_t cuts = parts_for(blocks, ceil_div(s.rows, s.band));
  ParameterSums<T> sums(args, cuts, cuts == 1);
  parallel_for(blocks * cuts, s.cost(blocks * cuts), [&](int64_t begin, int64_t end) {
    const Stack<A> weights(S::kProducts, for_x * s.outputs, in_block),
        grad_weights(S::kProducts, for_weight * s.outputs, in_block),
        data(Tile + 2, tiles, in_block), grad_data(Tile + 2, tiles, in_block),
        grad_products(S::kProducts, tiles, out_block);
    const int64_t near = (Tile * s.band + 2) * s.width * in_block;
    const Scratch<A> stored(taps * in_block), pending(near),
        pixels(std::max(near, Tile * Tile * area * tiles * out_block));
    const Matrix<A> x{pixels, in_block}, grad_y{pixels, out_block}, grad_x{pending, in_block},
        one_output{stored, in_block};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t in = task % blocks * in_block, count = std::min(in_block, s.inputs - in);
      for (int64_t out = 0; for_x && out < s.outputs; ++out) {
        copy(pixels_of<T>(args.weight, out).from(0, in), one_output, taps, count);
        S::template weights<false>(one_output, count, weights, out);
      }
      const int64_t part = task / blocks, start = s.rows * part / cuts,
                    stop = s.rows * (part + 1) / cuts;
      // Tiles overlap, so a part that starts inside an image first redoes the row above for grad_x.
      // Likewise it leaves the pixels that the row below reaches to the next part.
      std::fill_n(grad_x.data, near, 0);
      for (Band b{0, start - (for_x && start % s.down)}; b.end < stop;) {
        b = {b.end, b.end < start ? start : std::min(b.end + s.band, stop)};
        const bool own = b.begin >= start, weigh = own && for_weight;
        const int64_t size = (b.end - b.begin) * s.across, first = s.first_near(b.begin);
        if (weigh) {
          load_pixels<T>(args.x, first, s.end_near(b.end), in, count, x);
          s.template from_pixels<true>(b, x, count, data);
        }
        for (int64_t out = 0; out < s.outputs; out += out_block) {
          const int64_t depth = std::min(out_block, s.outputs - out);
          const int64_t from = s.pixel(b.begin) * area, to = s.pixel(b.end) * area;
          load_pixels<T>(args.y, from, to, out, depth, grad_y);
          if (own && in == 0) sums.add_biases(part, out, depth, grad_y, to - from);
          s.template from_pixels<false>(b, grad_y, depth, grad_products);
          bool begun[Tile + 2][Tile + 2] = {};
          for (int i = 0; i < S::kProducts; ++i)
            for (int j = 0; j < S::kProducts; ++j) {
              const int u = S::F::kSum[i], v = S::F::kSum[j];
              if (for_x)
                multiply(grad_products.factor(i, j), weights(i, j).from(out, 0), grad_data(u, v),
                         size, count, depth, std::exchange(begun[u][v], true) || out > 0);
              if (weigh)
                multiply(grad_products.factor(i, j).transposed(), data(u, v),
                         grad_weights(i, j).from(out, 0), depth, count, size, b.begin > start);
            }
        }
        if (!for_x) continue;
        s.add_to_inputs(b, grad_data, count, grad_x);
        const int64_t done = s.first_near(b.end), reached = s.end_near(b.end);
        if (own) store_pixels<T>(args.grad_x, first, done, in, count, grad_x);
        A* kept = std::copy(grad_x.at(done - first, 0), grad_x.at(reached - first, 0), grad_x.data);
        std::fill(kept, grad_x.at(reached - first, 0), 0);
      }
      for (int64_t out = 0; for_weight && out < s.outputs; ++out) {
        S::template weights<true>(one_output, count, grad_weights, out);
        sums.add_weights(part, out, in, count, one_output, true);
      }
    }
  });
  sums.finish();
}

template <class Args>
void choose(const Args& args) {
  // Transforming the weights costs about as much as multiplying 32 tiles.
  const auto cost = [&](int64_t tile) {
    const int64_t tiles = ceil_div(args.rows.size, tile) * ceil_div(args.columns.size, tile);
    return (tile + 2) * (tile + 2) * (args.x.shape.batch * tiles + 32);
  };
  with_dtype(args.dtype, [&]<class T>(T) {
    if (args.rows.taps == 5) return run<T, 5, 2, 2>(args);
    if (args.rows.scale == 2) return run<T, 3, 2, 2>(args);
    cost(4) < cost(2) ? run<T, 3, 1, 4>(args) : run<T, 3, 1, 2>(args);
  });
}

}  // namespace

template <>
void kernel<kIsa>(const Winograd<ResizeConv>& args) {
  choose<ResizeConv>(args);
}

template <>
void kernel<kIsa>(const Winograd<ResizeConvBackward>& args) {
  choose<ResizeConvBackward>(args);
}

}  // namespace modegan::cpu
