#include "cpu/allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "common/portable.h"
#include "cpu/host.h"

namespace ft::cpu {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kLargestCache = size_t(4) << 30;
constexpr size_t kCacheSlack = size_t(64) << 20;

int floor_log2(size_t value) { return 63 - __builtin_clzll(value); }

void* allocate_from_system(size_t bytes) {
  const bool huge = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kAlignment, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);  // Only advice, so a refusal is harmless.
#endif
  return data;
}

}  // namespace

HostAllocator::HostAllocator()
    : capacity_(physical_memory()),
      cache_limit_(exact_ ? 0 : std::min(capacity_ / 4, kLargestCache)) {}

void* HostAllocator::allocate(size_t bytes) {
  // The system would promise more than it has, and end the process when the pages are touched.
  if (bytes > capacity_ - std::min(used_, capacity_)) return nullptr;
  const size_t block_bytes = padded(bytes);
  const size_t used = used_ + block_bytes, peak = std::max(peak_used_, used);
  void* data = exact_ ? nullptr : pop(bin_of(block_bytes));
  if (!data) {
    // When sizes drift, the cache gives way, and the total stays near the most ever needed.
    const size_t allowance = std::min(peak + peak / 2 + kCacheSlack, capacity_);
    shrink_cache(allowance - std::min(used, allowance));
    data = allocate_from_system(block_bytes);
  }
  if (!data) {
    shrink_cache(0);
    data = allocate_from_system(block_bytes);
  }
  if (!data) return nullptr;
  used_ = used;
  peak_used_ = peak;
  return data;
}

void HostAllocator::release(void* data, size_t bytes) {
  const size_t block_bytes = padded(bytes);
  used_ -= block_bytes;
  if (block_bytes > cache_limit_) return std::free(data);
  shrink_cache(cache_limit_ - block_bytes);
  Bin& bin = bin_of(block_bytes);
  bin = {new (data) FreeBlock{bin.first}, block_bytes, ++releases_};
  cached_ += block_bytes;
}

void HostAllocator::poison(void* data, size_t bytes) { std::memset(data, 0xFF, bytes); }

size_t HostAllocator::padded(size_t bytes) const {
  if (exact_) return bytes;
  return round_up(bytes, std::max(kAlignment, (size_t(1) << floor_log2(bytes)) / kBinsPerDoubling));
}

HostAllocator::Bin& HostAllocator::bin_of(size_t block_bytes) {
  const int doubling = floor_log2(block_bytes);
  const size_t step = (size_t(1) << doubling) / kBinsPerDoubling;
  return bins_[doubling * kBinsPerDoubling + block_bytes / step % kBinsPerDoubling];
}

void* HostAllocator::pop(Bin& bin) {
  FreeBlock* block = bin.first;
  if (block) {
    bin.first = block->next;
    cached_ -= bin.block_bytes;
  }
  return block;
}

// Frees the sizes that have gone unused for longest.
void HostAllocator::shrink_cache(size_t limit) {
  while (cached_ > limit) {
    Bin* stalest = nullptr;
    for (Bin& bin : bins_) {
      if (bin.first && (!stalest || bin.last_release < stalest->last_release)) stalest = &bin;
    }
    while (stalest->first && cached_ > limit) std::free(pop(*stalest));
  }
}

}  // namespace ft::cpu
