// LeakyReLU + pixel norm and its two derivatives. Each makes two passes over a piece that stays in
// cache: sums over channels, then outputs. Channels-last, the piece is a pixel and vectors run
// along its channels. Otherwise it is a run of pixels in every channel, and vectors run along it.
#include <algorithm>

#include "cpu/simd.h"
#include "formulas.h"

namespace modegan::cpu {
namespace {

template <class T, int Order>
struct Passes {
  using A = Wide<T>;
  using V = Vec<T>;
  using Formula = PixelNormFormula<Order, A>;
  static constexpr int kSums = Formula::kSums;
  static constexpr int64_t kRun = 2048;

  Formula formula;
  Derivative args;

  MODEGAN_INLINE void read(int64_t at, auto lanes, V* in) const {
    for (int k = 0; k < Formula::kInputs; ++k) in[k] = load((const T*)args.inputs[k] + at, lanes);
  }

  MODEGAN_INLINE void add(int64_t at, auto lanes, V* sums) const {
    V in[Formula::kInputs];
    read(at, lanes, in);
    formula.add(in, sums);
  }

  MODEGAN_INLINE void apply(int64_t at, auto lanes, const V* sums) const {
    V in[Formula::kInputs], out[Formula::kOutputs];
    read(at, lanes, in);
    formula.apply(in, sums, out);
    for (int k = 0; k < Formula::kOutputs; ++k) store((T*)args.outputs[k] + at, out[k], lanes);
  }

  // Up to a vector of pixels at a time, so that they share one division and one square root.
  MODEGAN_INLINE void channels_last(int64_t first, int64_t count) const {
    const int64_t channels = args.shape.channels;
    A totals[kSums][kLanes<T>] = {};
    for (int64_t p = 0; p < count; ++p) {
      V sums[kSums] = {};
      const int64_t at = (first + p) * channels;
      for_each_vector<T>(channels, [&](int64_t c, auto lanes) { add(at + c, lanes, sums); });
      for (int k = 0; k < kSums; ++k) totals[k][p] = sum_lanes(sums[k]);
    }
    V sums[kSums];
    for (int k = 0; k < kSums; ++k) sums[k] = load(totals[k]);
    formula.finish(sums, square_root<V>);
    for (int k = 0; k < kSums; ++k) store(totals[k], sums[k]);
    for (int64_t p = 0; p < count; ++p) {
      for (int k = 0; k < kSums; ++k) sums[k] = splat<T>(totals[k][p]);
      const int64_t at = (first + p) * channels;
      for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
        // The next piece is read from memory while this one is written.
        for (int k = 0; k < Formula::kInputs; ++k)
          __builtin_prefetch((const T*)args.inputs[k] + at + c + count * channels, 0, 2);
        apply(at + c, lanes, sums);
      });
    }
  }

  // With fewer channels than lanes, a vector from each pixel on makes a square, whose transpose
  // runs along pixels. Loads and stores reach into the following pixels, which are written later.
  void few_channels(int64_t first) const {
    const int64_t channels = args.shape.channels, at = first * channels;
    V in[kLanes<T>][Formula::kInputs], out[kLanes<T>][Formula::kOutputs] = {}, sums[kSums] = {};
    V square[kLanes<T>];
    for (int k = 0; k < Formula::kInputs; ++k) {
      const T* from = (const T*)args.inputs[k] + at;
      for (int p = 0; p < kLanes<T>; ++p) square[p] = load(from + p * channels);
      transpose(square);
      for (int c = 0; c < kLanes<T>; ++c) in[c][k] = square[c];
    }
    for (int c = 0; c < channels; ++c) formula.add(in[c], sums);
    formula.finish(sums, square_root<V>);
    for (int c = 0; c < channels; ++c) formula.apply(in[c], sums, out[c]);
    for (int k = 0; k < Formula::kOutputs; ++k) {
      T* to = (T*)args.outputs[k] + at;
      for (int c = 0; c < kLanes<T>; ++c) square[c] = out[c][k];
      transpose(square);
      for (int p = 0; p < kLanes<T>; ++p) store(to + p * channels, square[p]);
    }
  }

  MODEGAN_INLINE void channels_first(int64_t first, int64_t count) const {
    const int64_t channels = args.shape.channels, pixels = args.shape.pixels;
    const int64_t end = first + channels * pixels, vectors = ceil_div(count, kLanes<T>);
    V sums[kRun / kLanes<T>][kSums];
    std::memset(sums, 0, vectors * sizeof sums[0]);
    // Four channels at a time share a load of the sums, and keep four streams of memory busy.
    const auto sweep = [&](auto f) __attribute__((always_inline)) {
      const auto rows = [&](int64_t at, int height) __attribute__((always_inline)) {
        for_each_vector<T>(count, [&](size_t p, auto lanes) __attribute__((always_inline)) {
          V held[kSums];
          std::copy_n(sums[p / kLanes<T>], kSums, held);
          for (int r = 0; r < height; ++r) f(at + r * pixels + p, lanes, held);
          std::copy_n(held, kSums, sums[p / kLanes<T>]);
        });
      };
      int64_t at = first;
      for (; at + 4 * pixels <= end; at += 4 * pixels) rows(at, 4);
      for (; at < end; at += pixels) rows(at, 1);
    };
    sweep([&](int64_t at, auto lanes, V* held) { add(at, lanes, held); });
    for (int64_t v = 0; v < vectors; ++v) formula.finish(sums[v], square_root<V>);
    sweep([&](int64_t at, auto lanes, V* held) { apply(at, lanes, held); });
  }

  void run() const {
    const Shape shape = args.shape;
    // Each thread works on its own copy, whose fields the compiler can keep in registers.
    if (shape.channels_last || shape.pixels == 1) {
      parallel_for(shape.batch * shape.pixels, shape.channels, [&](int64_t begin, int64_t end) {
        const Passes local = *this;
        int64_t p = begin;
        if (shape.channels < kLanes<T>)
          for (; p + 2 * kLanes<T> <= end; p += kLanes<T>) local.few_channels(p);
        for (; p < end; p += kLanes<T>) local.channels_last(p, std::min(kLanes<T>, end - p));
      });
      return;
    }
    // Long runs let the prefetcher get going. A small batch needs shorter ones to fill the threads.
    const int64_t run = shape.batch * shape.pixels >= 4 * kRun * thread_count() ? kRun : kRun / 8,
                  runs = ceil_div(shape.pixels, run);
    parallel_for(shape.batch * runs, shape.channels * std::min(run, shape.pixels),
                 [&](int64_t begin, int64_t end) {
                   const Passes local = *this;
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t pixel = task % runs * run;
                     local.channels_first(task / runs * shape.channels * shape.pixels + pixel,
                                          std::min(run, shape.pixels - pixel));
                   }
                 });
  }
};

}  // namespace

template <>
void kernel<kIsa>(const PixelNorm& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    with_constant<0, 2>(args.order, [&](auto order) {
      using A = Wide<T>;
      Passes<T, decltype(order)::value>{
          {A(args.eps), A(args.negative_slope), A(1) / args.shape.channels}, args}
          .run();
    });
  });
}

}  // namespace modegan::cpu
