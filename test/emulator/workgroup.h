// Runs a grid on the host: its blocks in order, and each thread of a block as a fiber.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = EMULATED_LANES;
inline constexpr size_t kSharedBytes = EMULATED_SHARED_KB << 10;

// Ends the process, as a fault on a GPU would.
[[noreturn]] void fail(const char* reason);

// This thread's.
int& current_device();

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

char* dynamic_shared();

// Waits for the block's other threads. Returns how many of them all gave a true `vote`.
int barrier(bool vote = false);

// An instruction that a whole warp executes. It is given each lane's operands.
using Instruction = void (*)(void* const* lanes);
void execute(Instruction instruction, void* operands);

template <class Operands>
Operands together(Operands own, void (*instruction)(Operands* const* lanes)) {
  execute(reinterpret_cast<Instruction>(instruction), &own);
  return own;
}

// This thread's asynchronous copies that have not landed, by group. The last group is still open.
struct Copy {
  void* to;
  const void* from;
  size_t bytes, size;  // The rest of `size` becomes 0.
};
std::vector<std::vector<Copy>>& copies_in_flight();

}  // namespace emulator
