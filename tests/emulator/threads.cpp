// CUDA's threads as fibers. A warp runs on until all its lanes wait for the block, before the next
// warp gets a turn, and odd blocks take their turns in reverse. So a missing barrier shows.
#include <cuda/platform.h>
#include <ucontext.h>

#include <stdexcept>

namespace emulator {

int64_t most_blocks, largest_int, sound_launches;
std::string fault;
Index thread_index, block_index, block_size, grid_size;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { at_exchange, at_barrier, done };

struct Fiber {
  void* registers[5];
  State state;
  uint64_t value;
  int lane_mask;
} fibers[kMostThreads], scheduler;

const std::function<void()>* current_kernel;

// swapcontext() makes two system calls, so it only starts a fiber, and these builtins do the rest.
__attribute__((noinline, no_sanitize("address"))) void jump(Fiber& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline)) void transfer(Fiber& from, Fiber& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

uint64_t wait(State state, uint64_t value = 0, int lane_mask = 0) {
  Fiber& self = fibers[thread_index.x];
  self.state = state, self.value = value, self.lane_mask = lane_mask;
  transfer(self, scheduler);
  return self.value;
}

void live() {
  for (;;) wait(State::done), (*current_kernel)();
}

__attribute__((noinline)) void create(unsigned thread) {
  alignas(64) static char stacks[kMostThreads][kStackBytes];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, live, 0);
  thread_index.x = thread;
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

unsigned created = 0;
std::string active_fault;

void require(bool condition, const char* problem) {
  if (condition) return;
  created = 0;  // Some fibers are in the middle of a kernel.
  throw std::runtime_error(problem);
}

// Returns the state in which all the lanes end.
State run_warp(unsigned first, unsigned reverse) {
  Fiber* lanes = fibers + first;
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      thread_index.x = first + (reverse ? kWarp - 1 - lane : lane);
      transfer(scheduler, fibers[thread_index.x]);
    }
    uint64_t offered[kWarp];
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      require(lanes[lane].state == lanes[0].state, "a warp diverged at a shuffle or a barrier");
      offered[lane] = lanes[lane].value;
    }
    if (lanes[0].state != State::at_exchange) return lanes[0].state;
    for (unsigned lane = 0; lane < kWarp; ++lane)
      lanes[lane].value = offered[lane ^ lanes[lane].lane_mask];
  }
}

void run_block(unsigned threads, bool reverse) {
  for (;;) {
    unsigned waiting = 0;
    for (unsigned first = 0; first < threads; first += kWarp)
      if (run_warp(reverse ? threads - kWarp - first : first, reverse) == State::at_barrier)
        waiting += kWarp;
    if (waiting == 0) return;
    require(waiting == threads, "some threads left while others wait at a barrier");
  }
}

}  // namespace

void block_barrier() { wait(State::at_barrier); }

uint64_t exchange(uint64_t value, int lane_mask) {
  return wait(State::at_exchange, value, active_fault == "shuffle" ? 0 : lane_mask);
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  active_fault = sound_launches-- > 0 ? "" : fault;
  require(active_fault != "launch", "a modegan kernel did not launch: planted fault");
  require(blocks > 0 && blocks <= most_blocks, "the grid's size is out of range");
  require(threads > 0 && threads <= kMostThreads && threads % kWarp == 0,
          "a block is not whole warps");
  while (created < threads) create(created++);
  current_kernel = &kernel;
  grid_size.x = blocks, block_size.x = threads;
  for (block_index.x = active_fault == "block"; block_index.x < blocks; ++block_index.x)
    run_block(threads, block_index.x % 2);
}

}  // namespace emulator
