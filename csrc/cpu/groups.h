// Samples sorted into groups.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace modegan::cpu {

class Groups {
 public:
  // Samples with equal label_of(sample) form a group, in which they keep their order.
  template <class Label>
  Groups(int64_t samples, Label label_of) : order_(samples) {
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) {
      return std::pair(label_of(a), a) < std::pair(label_of(b), b);
    });
    for (int64_t i = 0; i < samples; ++i)
      if (i == 0 || label_of(order_[i]) != label_of(order_[i - 1])) starts_.push_back(i);
    starts_.push_back(samples);
  }

  int64_t size() const { return starts_.size() - 1; }

  std::span<const int64_t> operator[](int64_t group) const {
    return {order_.data() + starts_[group], order_.data() + starts_[group + 1]};
  }

 private:
  std::vector<int64_t> order_, starts_;
};

}  // namespace modegan::cpu
