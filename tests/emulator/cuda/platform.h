// Stands in for csrc/cuda/platform.h, so that the kernels compile as C++ and run on the CPU.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstring>
#include <functional>
#include <string>

#include "cuda/runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulator {

struct Index {
  unsigned x;
};

extern int64_t most_blocks, largest_int;
// "launch", "block" or "shuffle" spoils each launch, once `sound_launches` have been made.
extern std::string fault;
extern int64_t sound_launches;
extern Index thread_index, block_index, block_size, grid_size;

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void block_barrier();
uint64_t exchange(uint64_t value, int lane_mask);

}  // namespace emulator

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline void __syncthreads() { emulator::block_barrier(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

namespace modegan::cuda {

inline float widen(BFloat16 x) { return c10::BFloat16(x.bits, c10::BFloat16::from_bits()); }
inline float widen(Float16 x) { return c10::Half(x.bits, c10::Half::from_bits()); }
inline void narrow(float x, BFloat16& to) { to.bits = c10::BFloat16(x).x; }
inline void narrow(float x, Float16& to) { to.bits = c10::Half(x).x; }

inline int64_t most_blocks() { return emulator::most_blocks; }
inline bool fits_32_bits(int64_t count) { return count <= emulator::largest_int; }

template <class... Parameters, class... Args>
void start(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, const Args&... args) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  emulator::run_grid(blocks, threads, [&] { kernel(args...); });
}

}  // namespace modegan::cuda
