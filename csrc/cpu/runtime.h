// What CPU kernels need from their host: threads, memory, and the choice of instruction set.
#pragma once

#include <cstddef>
#include <functional>

#include "args.h"

namespace modegan::cpu {

enum class Isa { portable, avx2, avx512 };

// Each kernel file specialises this, and is compiled once for each instruction set.
template <Isa, class Args>
void kernel(const Args& args);

int64_t thread_count();

// Gives each of torch's threads one range of [0, tasks). `cost` is about the number of elements
// that a task touches: small jobs stay on the calling thread.
void parallel_for(int64_t tasks, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

// First touches of fresh memory cost more than most kernels here. Huge pages make them rare.
void advise_huge_pages(void* data, size_t bytes);

// A resize-conv that takes Winograd's route.
template <class Args>
struct Winograd : Args {};

}  // namespace modegan::cpu
