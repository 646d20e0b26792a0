// The checked arguments of a resize-conv.
#pragma once

#include "tensors.h"

namespace modegan {

// Of a tensor that is dense in one of the two layouts.
inline Image image_of(const Tensor& t) {
  return {t.data_ptr(), shape_of(sizes_of(t), !t.is_contiguous())};
}

class ResizeProblem {
 public:
  ResizeProblem(const Tensor& x, const Tensor& weight, int64_t scale, bool bilinear,
                bool align_corners, int64_t padding);

  // Checks a tensor, and returns it dense in the layout that is nearest to its own.
  Tensor dense(const char* name, const Tensor& t, const Sizes& sizes) const;

  ScalarType type;
  Tensor x, weight;
  Sizes y_sizes;
  ResizeConv args;  // With no y and no bias.
};

}  // namespace modegan
