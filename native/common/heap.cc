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

// A minor collection costs about a millisecond and a full one up to hundreds, so the full one runs
// only when the others free too little to last. The budget then follows what is truly live.
void Heap::make_room(size_t bytes) {
  const auto leaves = [&](Collection effort, size_t room) {
    collect_(effort);
    return load() + bytes + room <= budget_;
  };
  if (leaves(Collection::Sweep, budget_ / 8)) return;
  if (leaves(Collection::Minor, std::min(budget_ / 8, kHeadroom / 2))) return;
  collect_(Collection::Full);
  // What a full collection finds alive, only another full one can free. Amid a step that is the
  // step's own tensors, so the next step needs as much again, or each step would force one.
  const size_t live = load() + bytes;
  const size_t ample = std::min(2 * live, allocator_.capacity_bytes() / 2);
  // It shrinks slowly, since a training step's live size swings between two far ends.
  budget_ = std::max(std::max(ample, live + live / 2) + kHeadroom, budget_ - budget_ / 16);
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
