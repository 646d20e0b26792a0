// What the two routes of resize-conv share. Both see the rows of all images as one stream, and keep
// scratch pixel-major and wide; copy() converts to and from the caller's layout and type.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/matrix.h"

namespace modegan::cpu {
inline namespace MODEGAN_ISA {

// One image of a batch as [pixel][channel].
template <class T>
Matrix<T> pixels_of(const Image& image, int64_t n) {
  const Shape& s = image.shape;
  T* data = (T*)image.data + n * s.channels * s.pixels;
  return s.channels_last ? Matrix<T>{data, s.channels, 1} : Matrix<T>{data, 1, s.pixels};
}

// Calls f(matrix, done, count) for each image's part of pixels [begin, end) of the stream.
template <class T, class F>
void for_each_image(const Image& image, int64_t begin, int64_t end, int64_t channel, F f) {
  const int64_t pixels = image.shape.pixels;
  for (int64_t at = begin, count; at < end; at += count) {
    count = std::min(end - at, pixels - at % pixels);
    f(pixels_of<T>(image, at / pixels).from(at % pixels, channel), at - begin, count);
  }
}

template <class T, class A>
void load_pixels(const Image& image, int64_t begin, int64_t end, int64_t channel, int64_t channels,
                 Matrix<A> to) {
  for_each_image<T>(image, begin, end, channel, [&](Matrix<T> from, int64_t done, int64_t count) {
    copy(from, to.from(done, 0), count, channels);
  });
}

template <class T, class A>
void store_pixels(const Image& image, int64_t begin, int64_t end, int64_t channel, int64_t channels,
                  Matrix<A> from) {
  for_each_image<T>(image, begin, end, channel, [&](Matrix<T> to, int64_t done, int64_t count) {
    copy(from.from(done, 0), to, count, channels);
  });
}

// Copies a block of weights to [in][tap][out], with `tap_stride` between taps.
template <class T, class A>
void load_weights(const Image& weight, int64_t out, int64_t outputs, int64_t in, int64_t inputs,
                  Matrix<A> to, int64_t tap_stride) {
  const Matrix<T> w = pixels_of<T>(weight, out).from(0, in);
  const int64_t taps = weight.shape.pixels, out_stride = weight.shape.channels * taps;
  if (weight.shape.channels_last || taps == 1) {
    for (int64_t tap = 0; tap < taps; ++tap)
      copy(Matrix<T>{w.at(tap, 0), 1, out_stride}, to.from(0, tap * tap_stride), inputs, outputs);
  } else if (to.row_stride == taps * tap_stride) {
    copy(Matrix<T>{w.data, 1, out_stride}, Matrix<A>{to.data, tap_stride}, inputs * taps, outputs);
  } else {
    for (int64_t i = 0; i < inputs; ++i)
      copy(Matrix<T>{w.at(0, i), 1, out_stride}, Matrix<A>{to.at(i, 0), tap_stride}, taps, outputs);
  }
}

// Cuts channels into the fewest blocks of up to `most`, all of about the same whole cache lines.
constexpr int64_t even_block(int64_t channels, int64_t most) {
  return round_up(ceil_div(channels, ceil_div(channels, most)), 16);
}

// Into how many parts the stream is cut, so that `blocks` times as many tasks fill the threads.
inline int64_t parts_for(int64_t blocks, int64_t most) {
  const int64_t threads = thread_count();
  return blocks >= 4 * threads ? 1 : std::min(most, threads / std::gcd(threads, blocks));
}

// The gradients of the weight and the bias. Each part of the stream adds to sums of its own.
template <class T>
class ParameterSums {
  using A = Wide<T>;

 public:
  // With `once`, each weight's gradient arrives whole, and needs no sum.
  ParameterSums(const ResizeConvBackward& args, int64_t parts, bool once)
      : args_(args),
        parts_(parts),
        outputs_(args.y.shape.channels),
        per_output_(args.x.shape.channels * args.weight.shape.pixels),
        // The first part sums in place, if the result's type is wide enough.
        in_place_(std::is_same_v<T, A> ? 1 : 0),
        once_(once || !args.grad_weight.data),
        weights_(once_ ? 0 : (parts - in_place_) * outputs_ * per_output_, false),
        biases_(parts * outputs_) {}

  // Takes one output's [tap][in] for `count` inputs. `first` marks a part's first for these.
  void add_weights(int64_t part, int64_t out, int64_t in, int64_t count, Matrix<A> from,
                   bool first) const {
    const Image& result = args_.grad_weight;
    if (once_) return copy(from, pixels_of<T>(result, out).from(0, in), result.shape.pixels, count);
    const Matrix<A> to = pixels_of<A>({sums_of(part), result.shape}, out).from(0, in);
    (first ? copy<false, A, A> : copy<true, A, A>)(from, to, result.shape.pixels, count);
  }

  // Takes the gradient of y as [pixel][out], for `count` outputs.
  void add_biases(int64_t part, int64_t out, int64_t count, Matrix<A> from, int64_t pixels) {
    double* sums = &biases_[part * outputs_ + out];
    for (int64_t c = 0; args_.grad_bias && c < count; c += kLanes<A>) {
      Vec<A> sum = {};
      for (int64_t p = 0; p < pixels; ++p) sum += load(from.at(p, c));
      for (int64_t i = 0; i < std::min(kLanes<A>, count - c); ++i) sums[c + i] += sum[i];
    }
  }

  void finish() const {
    if (!once_ && parts_ > in_place_)
      parallel_for(outputs_, per_output_, [&](int64_t begin, int64_t end) {
        const int64_t at = begin * per_output_;
        for_each_vector<T>((end - begin) * per_output_, [&](int64_t i, auto lanes) {
          Vec<T> sum = {};
          for (int64_t part = 0; part < parts_; ++part) sum += load(sums_of(part) + at + i, lanes);
          store((T*)args_.grad_weight.data + at + i, sum, lanes);
        });
      });
    for (int64_t out = 0; args_.grad_bias && out < outputs_; ++out) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) sum += biases_[part * outputs_ + out];
      store((T*)args_.grad_bias + out, splat<T>(sum), 1);
    }
  }

 private:
  A* sums_of(int64_t part) const {
    if (part < in_place_) return (A*)args_.grad_weight.data;
    return weights_ + (part - in_place_) * outputs_ * per_output_;
  }

  const ResizeConvBackward& args_;
  int64_t parts_, outputs_, per_output_, in_place_;
  bool once_;
  Scratch<A> weights_;
  std::vector<double> biases_;
};

}  // namespace MODEGAN_ISA
}  // namespace modegan::cpu
