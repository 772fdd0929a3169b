#include "common/heap.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "common/error.h"

namespace ft {

MemoryDebugging memory_debugging() {
  const char* words = std::getenv("FLASHTRACE_DEBUG_MEMORY");
  return {words && std::strstr(words, "poison"), words && std::strstr(words, "exact")};
}

// A minor collection costs microseconds and a full one tens of milliseconds, so the full one runs
// only when the others free too little to last. The budget then follows what is truly live.
void Heap::make_room(size_t bytes) {
  for (const Collection cheap : {Collection::Sweep, Collection::Minor}) {
    collect_(cheap);
    if (load() + bytes + budget_ / 8 <= budget_) return;
  }
  collect_(Collection::Full);
  const size_t live = load() + bytes;
  // It shrinks slowly, since a training step's live size swings between two far ends.
  budget_ = std::max(live + live / 2 + kHeadroom, budget_ - budget_ / 4);
}

Block Heap::allocate(size_t bytes) {
  const size_t request = std::max<size_t>(bytes, 1);
  void* data = nullptr;
  if (request <= allocator_.capacity_bytes()) {
    if (load() + bytes > budget_) make_room(bytes);
    data = allocator_.allocate(request);
    for (const Collection effort : {Collection::Minor, Collection::Full}) {
      if (data) break;
      collect_(effort);
      data = allocator_.allocate(request);
    }
  }
  if (!data) {
    throw Error(
        "OUT_OF_MEMORY", "out of memory: ", bytes >> 20,
        " MiB were asked for, while live tensors hold ", allocated_ >> 20, " MiB of the device's ",
        allocator_.capacity_bytes() >> 20,
        " MiB. Use a smaller batch or model, or dispose of tensors that are no longer needed");
  }
  blocks_ += 1;
  allocated_ += bytes;
  peak_ = std::max(peak_, allocated_);
  Block block(static_cast<char*>(data), [this, bytes, request](char* memory) {
    blocks_ -= 1;
    allocated_ -= bytes;
    allocator_.release(memory, request);
  });
  if (poison_) allocator_.poison(data, request);
  return block;
}

}  // namespace ft
