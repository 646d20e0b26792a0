// Sorts samples by label, by counting: a warp compares one sample with all the others.
#include "cuda/device.h"

namespace modegan::cuda {
namespace {

constexpr int kWarps = kThreads / kWarp;

MODEGAN_KERNEL sort_by_label(const int64_t* labels, int64_t samples, int64_t* order,
                             int64_t* sizes) {
  for_each_task(ceil_div(samples, kWarps), [&](int64_t task) {
    const int64_t sample = task * kWarps + threadIdx.x / kWarp;
    const int64_t own = labels[sample < samples ? sample : 0];
    int64_t counts[3] = {};  // Smaller labels, equal ones, and equal ones that come earlier.
    for (int64_t other = threadIdx.x % kWarp; other < samples; other += kWarp) {
      const int64_t label = labels[other];
      counts[0] += label < own;
      counts[1] += label == own;
      counts[2] += label == own && other < sample;
    }
    team_sum(counts, 1, kWarp);
    if (sample < samples && threadIdx.x % kWarp == 0) {
      order[counts[0] + counts[2]] = sample;
      sizes[counts[0] + counts[2]] = counts[2] == 0 ? counts[1] : 0;
    }
  });
}

}  // namespace

Grouping::Grouping(const int64_t* labels, int64_t samples, Groups regular) : groups(regular) {
  if (!labels) return;
  tables_ = allocate_bytes(2 * samples * sizeof(int64_t));
  int64_t *order = static_cast<int64_t*>(tables_.get()), *sizes = order + samples;
  launch(sort_by_label, ceil_div(samples, kWarps), kThreads, labels, samples, order, sizes);
  groups = {order, sizes, samples, 0, 0, 0, 0};
}

}  // namespace modegan::cuda
