#include "cpu/runtime.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>

namespace modegan::cpu {
namespace {

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::portable;
}

std::atomic<Isa> chosen{best_isa()};

}  // namespace

Isa current_isa() { return chosen; }

int64_t thread_count() { return torch::stable::get_num_threads(); }

void parallel_for(int64_t tasks, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kWorthAThread = 16384;
  torch::stable::parallel_for(0, tasks, ceil_div(kWorthAThread, std::max<int64_t>(cost, 1)), body);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t begin = round_up(uintptr_t(data), kHugePage);
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
}

// Switches to the best instruction set that the processor has, up to `limit`, and returns it.
extern "C" __attribute__((visibility("default"))) int modegan_limit_isa(int limit) {
  return int(chosen = Isa(std::clamp(limit, 0, int(best_isa()))));
}

}  // namespace modegan::cpu
