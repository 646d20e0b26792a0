// What CUDA kernels need from their host, and the steps that host code composes from them.
#pragma once

#include <cstddef>
#include <memory>

#include "args.h"

namespace modegan::cuda {

void* current_stream();

// Memory from PyTorch's allocator. It may be freed as soon as the kernels that use it are queued.
std::shared_ptr<void> allocate_bytes(size_t bytes);

template <class T>
class Workspace {
 public:
  explicit Workspace(int64_t count) : memory_(allocate_bytes(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

// Groups of samples, in slots. With labels there is a slot for each place in the sorted order,
// and those at which no group starts are empty: their number is never read by the host.
struct Groups {
  const int64_t *order, *sizes;  // Null without labels, and then:
  int64_t slots, size, last_size, slot_step, member_step;

  constexpr int64_t count(int64_t slot) const {
    return order ? sizes[slot] : slot == slots - 1 ? last_size : size;
  }
  constexpr int64_t member(int64_t slot, int64_t k) const {
    return order ? order[slot + k] : slot * slot_step + k * member_step;
  }
};

// Sorts samples by label, if there are labels. Otherwise the groups are `regular`.
class Grouping {
 public:
  Grouping(const int64_t* labels, int64_t samples, Groups regular);
  Groups groups;

 private:
  std::shared_ptr<void> tables_;
};

// Resize-conv, on either side of cuDNN.
// to[b][a][j] = the sum over i < scale of from[a][b][taps - 1 - j + i], along both axes. This
// folds weights into those of a transposed convolution, and is its own adjoint.
struct Fold {
  DType dtype;
  Axis rows, columns;
  Image from, to;
  bool adjoint;
};

// y = bias + each tap's channels, upsampled and shifted. The adjoint writes `taps` from y.
struct ShiftTaps {
  DType dtype;
  Axis rows, columns;
  Image taps, y;  // In one layout. The channels of `taps` are [tap][out].
  const void* bias;
  bool adjoint;
};

}  // namespace modegan::cuda
