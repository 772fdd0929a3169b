#pragma once

#include <array>

#include "gpu/handles.h"

namespace ft::gpu {

// Copies from the host that do not wait for the stream. The runtime puts a small copy from pageable
// memory in its queue, but holds the host until it has reached a larger one. So those of middling
// size, such as a batch or a block table, go through pinned buffers, which take turns.
class Uploads {
 public:
  void write(Stream stream, void* destination, const void* host, size_t bytes);

 private:
  static constexpr size_t kQueuedBytes = 64 << 10, kBufferBytes = 2 << 20;

  struct Buffer {
    std::shared_ptr<void> memory;
    Shared<Event> sent;
  };

  std::array<Buffer, 4> buffers_;
  size_t next_ = 0;
};

}  // namespace ft::gpu
