// A device's memory: who holds how much, and when to ask JavaScript's collector for some back.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace ft {

// Where a heap's bytes come from. Addresses are aligned to at least 64 bytes.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Null when the device has no room, even after giving up what is cached. `bytes` is positive.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* data, size_t bytes) = 0;
  // In use or cached.
  virtual size_t reserved_bytes() const = 0;
  virtual size_t capacity_bytes() const = 0;
  // Sets every bit, which is NaN in each floating dtype.
  virtual void poison(void* data, size_t bytes) = 0;
};

// Set by FLASHTRACE_DEBUG_MEMORY, a list of these two words.
struct MemoryDebugging {
  bool poison;  // Fresh memory holds NaN, which shows any element left unwritten.
  bool exact;   // Nothing is cached or padded, so a sanitizer sees each tensor's true bounds.
};
MemoryDebugging memory_debugging();

// Returns to its heap when the last copy goes, which must happen before the heap does.
using Block = std::shared_ptr<char>;

enum class Collection { Sweep, Minor, Full };

class Heap {
 public:
  explicit Heap(Allocator& allocator) : allocator_(allocator) {}

  // Throws OUT_OF_MEMORY. The block is never null, even for 0 bytes.
  Block allocate(size_t bytes);

  // `collect` releases the blocks of tensors that JavaScript can no longer reach.
  void set_collector(std::function<void(Collection)> collect) { collect_ = std::move(collect); }

  size_t allocated_bytes() const { return allocated_; }
  size_t peak_bytes() const { return peak_; }
  size_t reserved_bytes() const { return allocator_.reserved_bytes(); }
  void reset_peak() { peak_ = allocated_; }

 private:
  static constexpr size_t kHeadroom = size_t(128) << 20;
  // Each block also weighs this much against the budget, so that tiny tensors cannot pile up.
  static constexpr size_t kBlockWeight = 4096;

  size_t load() const { return allocated_ + blocks_ * kBlockWeight; }
  void make_room(size_t bytes);

  Allocator& allocator_;
  std::function<void(Collection)> collect_ = [](Collection) {};
  const bool poison_ = memory_debugging().poison;
  size_t allocated_ = 0, peak_ = 0, blocks_ = 0;
  size_t budget_ = kHeadroom;
};

}  // namespace ft
