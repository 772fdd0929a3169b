#pragma once

#include <array>
#include <cstdint>

#include "common/heap.h"

namespace ft::cpu {

// Host memory, with freed blocks kept by size. A training step asks for the sizes that the last one
// gave back, and malloc would pay for an mmap and a fault on each page of the large ones.
class HostAllocator final : public Allocator {
 public:
  HostAllocator();
  ~HostAllocator() override { shrink_cache(0); }

  void* allocate(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t reserved_bytes() const override { return used_ + cached_; }
  size_t capacity_bytes() const override { return capacity_; }
  void poison(void* data, size_t bytes) override;

 private:
  // The list runs through the free blocks themselves, so that `release` never allocates.
  struct FreeBlock {
    FreeBlock* next;
  };

  struct Bin {
    FreeBlock* first = nullptr;
    size_t block_bytes = 0;
    uint64_t last_release = 0;
  };

  static constexpr int kBinsPerDoubling = 8;

  size_t padded(size_t bytes) const;
  Bin& bin_of(size_t block_bytes);
  void* pop(Bin& bin);
  void shrink_cache(size_t limit);

  const bool exact_ = memory_debugging().exact;
  const size_t capacity_;
  const size_t cache_limit_;
  size_t used_ = 0, peak_used_ = 0, cached_ = 0;
  uint64_t releases_ = 0;
  std::array<Bin, 64 * kBinsPerDoubling> bins_;
};

}  // namespace ft::cpu
