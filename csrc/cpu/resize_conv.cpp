// Resize-conv, taps first. Upsampling and convolution are both linear, so each tap's channel mixing
// can be done at low resolution: T[pixel][tap][out] = x[pixel][in] weight[in][tap][out]. Then y is
// T upsampled, shifted by its tap and summed, which is one sparse pass along each axis. A 3x3
// kernel at 2x takes 9 multiplications for each input pixel and channel pair instead of 36.
//
// T never exists whole: the stream of rows is cut into slabs that stay in cache. Loop order:
//   forward   block of outputs > slab > (multiply; for each finished row: down, across, store)
//   backward  block of inputs > chunk of slabs > block of outputs > slab >
//             (for each row: load, down, across; multiply for grad_x; multiply for grad_weight)
#include "cpu/stream.h"

#include "cpu/resample.h"

namespace modegan::cpu {
namespace {

constexpr int64_t kSlabPixels = 96;     // Enough to reuse a panel of weights from L1.
constexpr int64_t kChunkPixels = 2048;  // Enough to repay packing a block of weights.

// Sizes that both directions share. Rows are the input's, counted through the whole batch.
struct Geometry {
  int64_t inputs, outputs, height, width, scale, taps, rows, reach, slab;

  explicit Geometry(const ResizeConv& args)
      : inputs(args.x.shape.channels),
        outputs(args.y.shape.channels),
        height(args.rows.size),
        width(args.columns.size),
        scale(args.rows.scale),
        taps(args.rows.taps * args.columns.taps),
        rows(args.x.shape.batch * height),
        reach(std::min(args.rows.reach(), height - 1)),
        slab(std::min(rows, ceil_div(kSlabPixels, width))) {}

  // The rows of the same image within reach of a row.
  int64_t first_near(int64_t row) const { return std::max(row - reach, row - row % height); }
  int64_t end_near(int64_t row) const {
    return std::min(row + reach + 1, row - row % height + height);
  }

  // A 1x1 kernel needs more outputs in a block, to repay loading x.
  int64_t block(bool large) const {
    return std::min(outputs, even_block(outputs, taps == 1 ? 128 : large ? 32 : 16));
  }

  int64_t parts(int64_t blocks) const { return parts_for(blocks, ceil_div(rows, slab)); }

  int64_t cost(int64_t tasks) const {
    return rows * width * outputs * (inputs + 32) / tasks * taps / 16;
  }
};

template <class T>
class Forward : Geometry {
  using A = Wide<T>;

 public:
  explicit Forward(const ResizeConv& args)
      : Geometry(args),
        args_(args),
        ring_rows_(slab + round_up(2 * reach, slab)),
        block_(block((inputs + ring_rows_ * width) * taps <= 3072)) {}

  void run() const {
    const int64_t blocks = ceil_div(outputs, block_), cuts = parts(blocks);
    parallel_for(blocks * cuts, cost(blocks * cuts), [&](int64_t begin, int64_t end) {
      const int64_t columns = pitch<A>(taps * block_);
      Buffers buffers{Scratch<A>(inputs * columns),
                      Scratch<A>(block_),
                      Scratch<A>(slab * width * pitch<A>(inputs)),
                      Scratch<A>(ring_rows_ * width * columns),
                      Scratch<A>(width * pitch<A>(args_.columns.taps * block_)),
                      Scratch<A>(width * scale * pitch<A>(block_))};
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task / blocks, first = task % blocks * block_;
        stream(rows * part / cuts, rows * (part + 1) / cuts, first,
               std::min(block_, outputs - first), buffers);
      }
    });
  }

 private:
  struct Buffers {
    Scratch<A> weights, bias, x, ring, summed, y;
  };

  // Computes output channels [first, first + count) for rows [begin, end).
  void stream(int64_t begin, int64_t end, int64_t first, int64_t count, const Buffers& b) const {
    const int64_t tap_row = args_.columns.taps * count;
    const Matrix<A> weights{b.weights, pitch<A>(taps * count)}, x{b.x, pitch<A>(inputs)};
    const Matrix<A> ring{b.ring, weights.row_stride}, summed{b.summed, pitch<A>(tap_row)},
        y{b.y, pitch<A>(count)};
    load_weights<T>(args_.weight, first, count, 0, inputs, weights, count);
    if (args_.bias) copy(Matrix<T>{(T*)args_.bias + first, 0}, Matrix<A>{b.bias, 0}, 1, count);
    const Table<A> across(args_.columns, width * scale,
                          [&](int64_t output, int64_t tap, int64_t input) {
                            return std::pair(output, input * summed.row_stride + tap * count);
                          });
    std::vector<Term<A>> down;

    const int64_t origin = first_near(begin), stop = end_near(end - 1);
    const auto slot = [&](int64_t row) { return (row - origin) % ring_rows_ * width; };
    for (int64_t row = begin, ready = origin; row < end; ++row) {
      for (; ready < end_near(row); ready += slab) {
        const int64_t pixels = std::min(slab, stop - ready) * width;
        load_pixels<T>(args_.x, ready * width, ready * width + pixels, 0, inputs, x);
        multiply<A>({x.data, x.row_stride}, weights, ring.from(slot(ready), 0), pixels,
                    taps * count, inputs, false);
      }
      const int64_t top = row - row % height;
      for (int64_t output = row * scale; output < (row + 1) * scale; ++output) {
        down.clear();
        for (int64_t tap = 0; tap < args_.rows.taps; ++tap)
          for_each_source(args_.rows, output - top * scale, tap, [&](int64_t input, double weight) {
            down.push_back({slot(top + input) * ring.row_stride + tap * tap_row, A(weight)});
          });
        mix<A>(ring, summed, width, tap_row, [terms = std::span(down)](int64_t) { return terms; });
        mix<A>(
            {summed.data, 0}, y, width * scale, count, [&](int64_t i) { return across[i]; },
            b.bias);
        store_pixels<T>(args_.y, output * width * scale, (output + 1) * width * scale, first, count,
                        y);
      }
    }
  }

  const ResizeConv& args_;
  int64_t ring_rows_, block_;
};

template <class T>
class Backward : Geometry {
  using A = Wide<T>;

 public:
  explicit Backward(const ResizeConvBackward& args)
      : Geometry(args),
        args_(args),
        block_(block(taps <= 9 && width <= 64)),
        input_block_(even_block(inputs, 128)),
        input_blocks_(ceil_div(inputs, input_block_)),
        cuts_(parts(input_blocks_)),
        chunk_(std::min(ceil_div(rows, cuts_), slab * ceil_div(kChunkPixels, slab * width))),
        ring_rows_((2 * reach + 1) * scale),
        sums_(args, cuts_, chunk_ == rows),
        down_(args.rows, height * args.rows.taps, [&](int64_t output, int64_t tap, int64_t input) {
          return std::pair(input * args.rows.taps + tap, output);
        }) {}

  void run() {
    const int64_t tasks = input_blocks_ * cuts_;
    parallel_for(tasks, cost(tasks), [&](int64_t begin, int64_t end) {
      const int64_t depth = taps * block_, wide_row = width * scale * pitch<A>(block_),
                    stride = pitch<A>(input_block_);
      Buffers buffers{Scratch<A>(chunk_ * width * stride),
                      Scratch<A>(chunk_ * width * stride),
                      Scratch<A>(depth * stride),
                      Scratch<A>(depth * stride),
                      Scratch<A>(ring_rows_ * wide_row),
                      Scratch<A>(wide_row),
                      Scratch<A>(slab * width * pitch<A>(depth + kLanes<A>))};
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task / input_blocks_, in = task % input_blocks_ * input_block_;
        const int64_t stop = rows * (part + 1) / cuts_;
        for (int64_t row = rows * part / cuts_; row < stop; row += chunk_)
          process(
              {part, row, std::min(row + chunk_, stop), in, std::min(input_block_, inputs - in)},
              buffers);
      }
    });
    sums_.finish();
  }

 private:
  struct Buffers {
    Scratch<A> x, grad_x, weights, grad_weights, ring, summed, grad_taps;
  };

  // Rows [begin, end) and input channels [first, first + count).
  struct Chunk {
    int64_t part, begin, end, first, count;
  };

  void process(const Chunk& chunk, const Buffers& b) {
    const int64_t stride = pitch<A>(input_block_), begin = chunk.begin * width,
                  end = chunk.end * width;
    const Matrix<A> x{b.x, stride}, grad_x{b.grad_x, stride}, weights{b.weights, stride},
        grad_weights{b.grad_weights, stride};
    const bool for_x = args_.grad_x.data, for_weight = args_.grad_weight.data;
    if (for_weight) load_pixels<T>(args_.x, begin, end, chunk.first, chunk.count, x);

    for (int64_t first = 0; first < outputs; first += block_) {
      const int64_t count = std::min(block_, outputs - first), depth = taps * count;
      // Weights and their gradients are packed as [tap][out][in].
      const auto packed = [&](Matrix<A> m, int64_t out) {
        return Matrix<A>{m.at(out, 0), count * stride};
      };
      for (int64_t out = 0; for_x && out < count; ++out)
        copy(pixels_of<T>(args_.weight, first + out).from(0, chunk.first), packed(weights, out),
             taps, chunk.count);

      for_each_slab(chunk, first, count, b,
                    [&](Matrix<const A> grad_taps, int64_t pixel, int64_t pixels) {
                      if (for_x)
                        multiply<A>(grad_taps, weights, grad_x.from(pixel, 0), pixels, chunk.count,
                                    depth, first > 0);
                      if (for_weight)
                        multiply<A>(grad_taps.transposed(), x.from(pixel, 0), grad_weights, depth,
                                    chunk.count, pixels, pixel > 0);
                    });

      for (int64_t out = 0; for_weight && out < count; ++out)
        sums_.add_weights(chunk.part, first + out, chunk.first, chunk.count,
                          packed(grad_weights, out), chunk.begin == rows * chunk.part / cuts_);
    }
    if (for_x) store_pixels<T>(args_.grad_x, begin, end, chunk.first, chunk.count, grad_x);
  }

  // Calls f(gradient of T as [pixel][tap][out], first pixel in the chunk, pixels) for each slab,
  // for output channels [first, first + count).
  template <class F>
  void for_each_slab(const Chunk& chunk, int64_t first, int64_t count, const Buffers& b, F f) {
    const int64_t wide = width * scale, kernel_width = args_.columns.taps;
    const Matrix<A> ring{b.ring, pitch<A>(count)},
        grad_taps{b.grad_taps, pitch<A>(taps * count + kLanes<A>)};
    const Table<A> across(args_.columns, width * kernel_width,
                          [&](int64_t output, int64_t tap, int64_t input) {
                            return std::pair(tap * width + input, output * ring.row_stride);
                          });
    std::vector<Term<A>> down;

    const auto slot = [&](int64_t output) { return output % ring_rows_ * wide; };
    for (int64_t row = chunk.begin, ready = first_near(row) * scale; row < chunk.end; ++row) {
      for (; ready < end_near(row) * scale; ++ready) {
        const Matrix<A> loaded = ring.from(slot(ready), 0);
        load_pixels<T>(args_.y, ready * wide, (ready + 1) * wide, first, count, loaded);
        const bool own = ready >= chunk.begin * scale && ready < chunk.end * scale;
        if (chunk.first == 0 && own) sums_.add_biases(chunk.part, first, count, loaded, wide);
      }
      const int64_t top = row - row % height, place = (row - chunk.begin) % slab;
      // Taps ascend, so each overwrites what the one before it wrote past its end.
      for (int64_t i = 0; i < args_.rows.taps; ++i) {
        down.clear();
        for (const Term<A>& term : down_[(row - top) * args_.rows.taps + i])
          down.push_back({slot(top * scale + term.offset) * ring.row_stride, term.weight});
        mix<A>({ring.data, 0}, {b.summed, 0}, 1, wide * ring.row_stride,
               [terms = std::span(down)](int64_t) { return terms; });
        for (int64_t j = 0; j < kernel_width; ++j)
          mix<A>({b.summed, 0}, grad_taps.from(place * width, (i * kernel_width + j) * count),
                 width, count, [&](int64_t input) { return across[j * width + input]; });
      }
      if (place == slab - 1 || row == chunk.end - 1)
        f(Matrix<const A>{grad_taps.data, grad_taps.row_stride},
          (row - place - chunk.begin) * width, (place + 1) * width);
    }
  }

  const ResizeConvBackward& args_;
  int64_t block_, input_block_, input_blocks_, cuts_, chunk_, ring_rows_;
  ParameterSums<T> sums_;
  Table<A> down_;
};

// Winograd's form needs outputs to fill a vector (or, at 5x5, as few inputs), tiles that are mostly
// inside the image, and enough pixels to repay its passes over the weights.
bool suits_winograd(const ResizeConv& args) {
  const Axis& axis = args.rows;
  const bool covered = !axis.linear && axis.padding == Padding::zeros &&
                       axis.taps == args.columns.taps &&
                       (axis.taps == 3 ? axis.scale <= 2 : axis.taps == 5 && axis.scale == 2);
  const Shape& x = args.x.shape;
  const int64_t tiled = round_up(axis.size, 2) * round_up(args.columns.size, 2);
  const int64_t least = axis.taps == 5 ? std::min({x.channels, kLanes<float>, int64_t(12)}) : 12;
  return covered && args.y.shape.channels >= least && 2 * tiled <= 3 * x.pixels &&
         x.batch * x.pixels >= 128 * axis.scale;
}

}  // namespace

template <>
void kernel<kIsa>(const ResizeConv& args) {
  if (suits_winograd(args)) return kernel<kIsa>(Winograd<ResizeConv>{args});
  with_dtype(args.dtype, [&]<class T>(T) { Forward<T>(args).run(); });
}

template <>
void kernel<kIsa>(const ResizeConvBackward& args) {
  if (suits_winograd(args)) return kernel<kIsa>(Winograd<ResizeConvBackward>{args});
  with_dtype(args.dtype, [&]<class T>(T) { Backward<T>(args).run(); });
}

}  // namespace modegan::cpu
