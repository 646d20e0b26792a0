// The CPU backend's side of backend.h and runtime.h.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "cpu/host.h"
#include "cpu/runtime.h"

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

namespace modegan {

template <class Args>
void run(const Args& args) {
  using cpu::Isa;
#ifdef __x86_64__
  if (cpu::chosen == Isa::avx512) return cpu::kernel<Isa::avx512>(args);
  if (cpu::chosen == Isa::avx2) return cpu::kernel<Isa::avx2>(args);
#endif
  cpu::kernel<Isa::portable>(args);
}

template void run(const PixelNorm&);
template void run(const MinibatchStdDev&);
template void run(const ModeSeeking&);
template void run(const ModeSeekingBackward&);

Tensor backend::resize_conv(const ResizeProblem& problem, const std::optional<Tensor>& bias,
                            bool channels_last) {
  const Tensor y = allocate(problem.y_sizes, problem.type, channels_last);
  ResizeConv args = problem.args;
  args.y = image_of(y);
  args.bias = bias ? bias->data_ptr() : nullptr;
  run(args);
  return y;
}

std::array<Tensor, 3> backend::resize_conv_backward(
    const ResizeProblem& problem, const Tensor& grad,
    const std::array<ResizeGradient, 3>& gradients) {
  const Sizes sizes[] = {sizes_of(problem.x), sizes_of(problem.weight), {problem.y_sizes[1]}};
  std::array<Tensor, 3> results;
  Image images[3] = {};
  for (int i = 0; i < 3; ++i) {
    if (!gradients[i].wanted) continue;
    results[i] = allocate(sizes[i], problem.type, gradients[i].channels_last);
    images[i] = image_of(results[i]);
  }
  ResizeConvBackward args{problem.args, images[0], images[1], images[2].data};
  args.y = image_of(grad);
  run(args);
  return results;
}

std::shared_ptr<void> backend::enter(const Tensor&) { return nullptr; }

bool backend::is_on_current_device(const Tensor& t) { return t.is_cpu(); }

Tensor backend::empty(const Sizes& sizes, const Sizes& strides, int32_t dtype) {
  const Tensor t = empty_on(aoti_torch_device_type_cpu(), 0, sizes, strides, dtype);
  cpu::advise_huge_pages(t.data_ptr(), t.numel() * t.element_size());
  return t;
}

STABLE_TORCH_LIBRARY_IMPL(modegan, CPU, m) {
  implement_ops(m);
  cpu::implement_cpu_ops(m);
}

}  // namespace modegan
