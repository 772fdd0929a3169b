#include "gpu/allocator.h"

#include <algorithm>

#include "common/portable.h"

namespace ft::gpu {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kAlignment = 512, kSmallLimit = kMiB, kPage = 2 * kMiB,
                 kLeastLargeSegment = 16 * kMiB;

}  // namespace

bool CachingAllocator::add_segment(size_t bytes, bool small) {
  void* data = nullptr;
  const auto status = GPU(Malloc)(&data, bytes);
  if (status == GPU(ErrorMemoryAllocation)) return (void)GPU(GetLastError)(), false;
  check(status, "allocating memory");
  char* segment = static_cast<char*>(data);
  pieces_[segment] = {bytes, segment, bytes, small, true};
  free_[small].insert({bytes, segment});
  reserved_ += bytes;
  return true;
}

void* CachingAllocator::allocate(size_t bytes) {
  if (!exact_) bytes = round_up(bytes, kAlignment);
  const bool small = bytes <= kSmallLimit;
  auto& free = free_[small];
  if (free.lower_bound({bytes, nullptr}) == free.end()) {
    const size_t least = exact_ ? bytes : round_up(bytes, kPage);
    if (!add_segment(small || exact_ ? least : std::max(least, kLeastLargeSegment), small)) {
      trim();
      if (!add_segment(least, small)) return nullptr;
    }
  }
  char* const data = free.extract(free.lower_bound({bytes, nullptr})).value().second;
  Piece& piece = pieces_[data];
  if (piece.bytes > bytes) {
    Piece& rest = pieces_[data + bytes] = piece;
    rest.bytes -= bytes;
    free.insert({rest.bytes, data + bytes});
  }
  piece.bytes = bytes;
  piece.free = false;
  return data;
}

void CachingAllocator::absorb_next(Pieces::iterator first) {
  const auto second = std::next(first);
  if (second == pieces_.end()) return;
  Piece &piece = first->second, &next = second->second;
  if (!piece.free || !next.free || piece.segment != next.segment) return;
  auto& free = free_[piece.small];
  free.erase({piece.bytes, first->first});
  free.erase({next.bytes, second->first});
  piece.bytes += next.bytes;
  free.insert({piece.bytes, first->first});
  pieces_.erase(second);
}

void CachingAllocator::release(void* data, size_t) {
  const auto piece = pieces_.find(static_cast<char*>(data));
  piece->second.free = true;
  free_[piece->second.small].insert({piece->second.bytes, piece->first});
  absorb_next(piece);
  if (piece != pieces_.begin()) absorb_next(std::prev(piece));
  if (exact_) trim();
}

void CachingAllocator::trim() {
  for (auto& free : free_) {
    for (auto entry = free.begin(); entry != free.end();) {
      const auto [bytes, data] = *entry;
      if (bytes != pieces_[data].segment_bytes) {
        ++entry;
        continue;
      }
      // This waits for the device. It fails only once the device has, and a release cannot throw.
      (void)GPU(Free)(data);
      reserved_ -= bytes;
      pieces_.erase(data);
      entry = free.erase(entry);
    }
  }
}

void CachingAllocator::poison(void* data, size_t bytes) {
  check(GPU(MemsetAsync)(data, 0xff, bytes, stream_), "poisoning memory");
}

}  // namespace ft::gpu
