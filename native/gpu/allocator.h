#pragma once

#include <map>
#include <set>

#include "common/heap.h"
#include "gpu/runtime.h"

namespace ft::gpu {

// Keeps the driver's segments and cuts them to fit. All work is on one stream, so a released piece
// can be handed out at once: whatever uses it next is ordered after whatever used it last.
class CachingAllocator final : public Allocator {
 public:
  CachingAllocator(Stream stream, size_t capacity) : stream_(stream), capacity_(capacity) {}
  ~CachingAllocator() override { trim(); }

  void* allocate(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t reserved_bytes() const override { return reserved_; }
  size_t capacity_bytes() const override { return capacity_; }
  void poison(void* data, size_t bytes) override;

 private:
  struct Piece {
    size_t bytes;
    char* segment;
    size_t segment_bytes;
    bool small;  // Small pieces have segments of their own, so that they cannot pin a large one.
    bool free;
  };
  using Pieces = std::map<char*, Piece>;

  bool add_segment(size_t bytes, bool small);
  void absorb_next(Pieces::iterator piece);
  // Returns the wholly free segments to the driver.
  void trim();

  Stream stream_;
  size_t capacity_, reserved_ = 0;
  const bool exact_ = memory_debugging().exact;
  Pieces pieces_;
  std::set<std::pair<size_t, char*>> free_[2];  // By size, for large and for small pieces.
};

}  // namespace ft::gpu
