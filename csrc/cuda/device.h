// Launches, 16-byte accesses and reductions. No kernel uses atomics, so results repeat bit for bit.
#pragma once

#include <cuda/platform.h>  // In brackets, so that the emulator's can come first on the path.

#include <algorithm>
#include <initializer_list>

#include "formulas.h"

#define MODEGAN_DEVICE __device__ __forceinline__
#define MODEGAN_UNROLL _Pragma("unroll")
// At least `blocks` fit on a multiprocessor. Left to choose, the compiler spills to fit one more.
#define MODEGAN_KERNEL_FITTING(blocks) __global__ void __launch_bounds__(kThreads, blocks)
#define MODEGAN_KERNEL MODEGAN_KERNEL_FITTING(1)

namespace modegan::cuda {
namespace {

constexpr int kThreads = 256, kWarp = 32;

// Queues a kernel with a block for each task, or as many as a grid holds.
template <class Kernel, class... Args>
void launch(Kernel kernel, int64_t tasks, int threads, const Args&... args) {
  if (tasks > 0)
    start(kernel, unsigned(std::min(tasks, most_blocks())), unsigned(threads), args...);
}

// The same with a thread for each item.
template <class Kernel, class... Args>
void launch_items(Kernel kernel, int64_t items, const Args&... args) {
  launch(kernel, ceil_div(items, kThreads), kThreads, args...);
}

template <class F>
MODEGAN_DEVICE void for_each_task(int64_t tasks, F f) {
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) f(task);
}

template <class F>
MODEGAN_DEVICE void for_each_item(int64_t items, F f) {
  const int64_t step = int64_t(gridDim.x) * kThreads;
  for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < items; i += step) f(i);
}

// Calls f(0), ..., f(N - 1), unrolled: an array stays in registers only if its indices are
// constant.
template <int N, class F>
MODEGAN_DEVICE void unrolled(F f) {
  MODEGAN_UNROLL
  for (int i = 0; i < N; ++i) f(i);
}

using cuda::narrow;
using cuda::widen;
MODEGAN_DEVICE float widen(float x) { return x; }
MODEGAN_DEVICE double widen(double x) { return x; }
MODEGAN_DEVICE void narrow(float x, float& to) { to = x; }
MODEGAN_DEVICE void narrow(double x, double& to) { to = x; }

// Elements that move in one access.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T items[N];

  MODEGAN_DEVICE Wide<T> operator[](int i) const { return widen(items[i]); }
};

template <int N, class T>
MODEGAN_DEVICE Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

// Holds value(0), ..., value(N - 1).
template <class T, int N, class F>
MODEGAN_DEVICE Pack<T, N> pack_of(F value) {
  Pack<T, N> pack;
  unrolled<N>([&](int i) { narrow(Wide<T>(value(i)), pack.items[i]); });
  return pack;
}

// To global memory only. Without the intrinsic, the compiler splits some of these stores.
template <int N, class T>
MODEGAN_DEVICE void store_pack(T* to, const Pack<T, N>& pack) {
  if constexpr (sizeof pack == 16) {
    uint4 bits;
    memcpy(&bits, &pack, 16);
    __stwb(reinterpret_cast<uint4*>(to), bits);
  } else {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
}

template <int N, class T, class F>
MODEGAN_DEVICE void store(T* to, F value) {
  store_pack(to, pack_of<T, N>(value));
}

inline bool aligned(std::initializer_list<const void*> buffers) {
  return std::all_of(buffers.begin(), buffers.end(),
                     [](const void* p) { return uintptr_t(p) % 16 == 0; });
}

inline bool aligned(const Draws& draws) {
  return std::all_of(draws.data.at, draws.data.at + draws.count,
                     [](const void* p) { return aligned({p}); });
}

inline bool aligned(const Derivative& args) {
  return aligned(
      {args.inputs[0], args.inputs[1], args.inputs[2], args.outputs[0], args.outputs[1]});
}

// Calls f(T{}, width). The width fills 16 bytes if that is `allowed` and divides `run`; else it
// is 1.
template <class F>
void with_packs(DType dtype, bool allowed, int64_t run, F f) {
  with_dtype(dtype, [&](auto element) {
    constexpr int kFull = 16 / sizeof element;
    if (allowed && run % kFull == 0) return f(element, std::integral_constant<int, kFull>{});
    f(element, std::integral_constant<int, 1>{});
  });
}

// The first power of two that reaches `count`, up to `most`.
inline int power_of_two(int64_t count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

// Sums over each team of threads whose indices differ only in the bits of [low, high), both powers
// of two. The whole block calls it, and every member gets the same sums.
template <int Count, class A>
MODEGAN_DEVICE void team_sum(A (&values)[Count], int low, int high) {
  for (int distance = low; distance < high && distance < kWarp; distance *= 2)
    unrolled<Count>([&](int i) { values[i] += __shfl_xor_sync(~0u, values[i], distance); });
  const int step = low > kWarp ? low : kWarp;
  if (high <= step) return;
  __shared__ A shared[Count][kThreads];
  unrolled<Count>([&](int i) { shared[i][threadIdx.x] = values[i], values[i] = 0; });
  __syncthreads();
  const int first = threadIdx.x & ~(high - step);
  for (int other = first; other < first + high; other += step)
    unrolled<Count>([&](int i) { values[i] += shared[i][other]; });
  __syncthreads();  // Before the next call overwrites them.
}

template <class A>
MODEGAN_DEVICE A team_sum(A value, int size = kThreads) {
  A values[] = {value};
  team_sum(values, 1, size);
  return values[0];
}

struct SquareRoot {
  template <class A>
  MODEGAN_SHARED A operator()(A x) const {
    return std::sqrt(x);
  }
};

}  // namespace
}  // namespace modegan::cuda
