// Each warp runs alone from one barrier to the next, so a missing barrier gives wrong numbers. This
// file is built without the sanitizer, which must not see the stacks change.
#include "workgroup.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

dim3 threadIdx, blockIdx, blockDim, gridDim;

// `extern __shared__ memory[]` declares a variable of its kernel's namespace.
extern "C" {
alignas(128) thread_local char shared_memory[emulator::kSharedBytes + 4096];
}
namespace ft::portable {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}
namespace ft::portable::decoding {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}
namespace ft::grouped {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}
namespace ft::gpu::cross_entropy {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}
namespace ft::skinny {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}
namespace ft::mma {
extern thread_local char memory[] __attribute__((alias("shared_memory")));
}

// In a template, g++ calls such a variable's initialiser without asking whether it has one.
extern "C" void _ZTHN2ft8portable6memoryE() {}
extern "C" void _ZTHN2ft3gpu13cross_entropy6memoryE() {}
extern "C" void _ZTHN2ft8portable8decoding6memoryE() {}
extern "C" void _ZTHN2ft3mma6memoryE() {}
extern "C" void _ZTHN2ft7grouped6memoryE() {}
extern "C" void _ZTHN2ft6skinny6memoryE() {}

// swapcontext makes a system call, and a product of two blocks switches 128 times.
extern "C" void switch_stacks(void** from, void* to) __attribute__((visibility("hidden")));
asm(R"(.pushsection .text
switch_stacks:
  .irp saved, rbx, rbp, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbp, rbx
  pop %\saved
  .endr
  ret
.popsection)");

namespace emulator {
namespace {

constexpr size_t kMostThreads = 1024, kStackBytes = (256 << 10) + 192, kSavedRegisters = 6;

struct Thread {
  enum State { Ready, AtInstruction, AtBarrier, Ended } state;
  dim3 index;
  void* stack;
  Instruction instruction;
  void* operands;
  std::vector<std::vector<Copy>> copies;
};

std::mutex one_grid_at_a_time;
Thread threads[kMostThreads];
Thread* running;
void* scheduler;
const std::function<void()>* body;
int votes, last_votes;

void stop(Thread::State state) {
  running->state = state;
  switch_stacks(&running->stack, scheduler);
}

void enter() {
  (*body)();
  stop(Thread::Ended);
}

void start(unsigned number) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  Thread& thread = threads[number];
  void** const entry = reinterpret_cast<void**>(stacks + (number + 1) * kStackBytes) - 2;
  *entry = reinterpret_cast<void*>(enter);
  thread.state = Thread::Ready;
  thread.index = {number % blockDim.x, number / blockDim.x % blockDim.y,
                  number / blockDim.x / blockDim.y};
  thread.stack = entry - kSavedRegisters;
  thread.copies.clear();
}

// Until each lane has ended or is at a barrier. Returns whether any is at a barrier.
bool run_warp(Thread* lanes, int count) {
  for (;;) {
    void* operands[kLanes];
    int waiting = 0, executing = 0;
    for (int lane = 0; lane < count; ++lane) {
      running = &lanes[lane];
      if (running->state == Thread::Ended) continue;
      threadIdx = running->index;
      switch_stacks(&scheduler, running->stack);
      waiting += running->state == Thread::AtBarrier;
      executing +=
          running->state == Thread::AtInstruction && running->instruction == lanes->instruction;
      operands[lane] = running->operands;
    }
    if (executing == kLanes) {
      lanes->instruction(operands);
      continue;
    }
    for (int lane = 0; lane < count; ++lane) {
      if (lanes[lane].state == Thread::AtInstruction)
        fail("only some of a warp's lanes reached an instruction that needs all");
    }
    return waiting > 0;
  }
}

void run_block(size_t shared_bytes, bool backwards) {
  const int count = blockDim.x * blockDim.y * blockDim.z, warps = (count + kLanes - 1) / kLanes;
  std::memset(shared_memory, 0xff, shared_bytes);  // NaN in every type.
  for (int number = 0; number < count; ++number) start(number);
  for (bool unfinished = true; unfinished;) {
    unfinished = false;
    votes = 0;
    for (int turn = 0; turn < warps; ++turn) {
      const int first = (backwards ? warps - 1 - turn : turn) * kLanes;
      unfinished |= run_warp(threads + first, std::min(count - first, kLanes));
    }
    last_votes = votes;
  }
}

}  // namespace

void fail(const char* reason) {
  std::fprintf(stderr, "emulator: %s\n", reason);
  std::abort();
}

int& current_device() {
  thread_local int ordinal = 0;
  return ordinal;
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  const std::lock_guard lock(one_grid_at_a_time);
  if (block.x * block.y * block.z > kMostThreads || shared_bytes > kSharedBytes)
    fail("a block asks for more threads or shared memory than the chip has");
  const bool fits = kLanes == 32 ? grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535
                                 : uint64_t(grid.x) * block.x <= UINT32_MAX;
  if (!fits) fail("a grid is larger than the chip's");
  gridDim = grid, blockDim = block, body = &kernel;
  __asan_poison_memory_region(shared_memory + shared_bytes, sizeof(shared_memory) - shared_bytes);
  // Every other block takes its warps in reverse, since a race may show in one order only.
  bool backwards = false;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
        run_block(shared_bytes, backwards = !backwards);
    }
  }
  __asan_unpoison_memory_region(shared_memory, sizeof(shared_memory));
}

char* dynamic_shared() { return shared_memory; }

int barrier(bool vote) {
  votes += vote;
  stop(Thread::AtBarrier);
  return last_votes;
}

void execute(Instruction instruction, void* operands) {
  running->instruction = instruction;
  running->operands = operands;
  stop(Thread::AtInstruction);
}

std::vector<std::vector<Copy>>& copies_in_flight() {
  if (running->copies.empty()) running->copies.emplace_back();
  return running->copies;
}

}  // namespace emulator
