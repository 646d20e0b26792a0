// All that the kernels use of the CUDA toolkit. The tests' emulator has its own version.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace modegan::cuda {

__device__ __forceinline__ float widen(BFloat16 x) {
  return __uint_as_float(uint32_t(x.bits) << 16);
}
__device__ __forceinline__ float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ __forceinline__ void narrow(float x, BFloat16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}
__device__ __forceinline__ void narrow(float x, Float16& to) {
  to.bits = __half_as_ushort(__float2half_rn(x));
}

inline int64_t most_blocks() { return INT32_MAX; }
inline bool fits_32_bits(int64_t count) { return count <= INT32_MAX; }

template <class... Parameters, class... Args>
void start(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, const Args&... args) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(current_stream())>>>(args...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess)
    throw std::runtime_error(std::string("a modegan kernel did not launch: ") +
                             cudaGetErrorString(error));
}

}  // namespace modegan::cuda
