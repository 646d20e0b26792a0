// An image in either layout, as kernels index it.
#pragma once

#include "cuda/device.h"

namespace modegan::cuda {
namespace {

struct Place {
  int64_t n, channel, row, column;
};

template <class T>
struct Strided {
  T* data;
  int64_t batch, channels, height, width, pixel_stride, channel_stride;
  bool channels_last;

  Strided(const Image& image, int64_t columns)
      : data((T*)image.data),
        batch(image.shape.batch),
        channels(image.shape.channels),
        height(image.shape.pixels / columns),
        width(columns),
        pixel_stride(image.shape.channels_last ? channels : 1),
        channel_stride(image.shape.channels_last ? 1 : image.shape.pixels),
        channels_last(image.shape.channels_last) {}

  MODEGAN_SHARED int64_t size() const { return batch * channels * height * width; }

  MODEGAN_DEVICE T* at(int64_t n, int64_t channel, int64_t pixel) const {
    return data + n * channels * height * width + channel * channel_stride + pixel * pixel_stride;
  }
  MODEGAN_DEVICE T* at(int64_t n, int64_t channel, int64_t row, int64_t column) const {
    return at(n, channel, row * width + column);
  }

  // Of data[index].
  MODEGAN_DEVICE Place place(int64_t index) const {
    const int64_t pixels = height * width, inner = channels_last ? channels : pixels,
                  outer = channels_last ? pixels : channels;
    const int64_t first = index % inner, second = index / inner % outer,
                  pixel = channels_last ? second : first;
    return {index / inner / outer, channels_last ? first : second, pixel / width, pixel % width};
  }
};

}  // namespace
}  // namespace modegan::cuda
