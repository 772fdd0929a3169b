#include "gpu/uploads.h"

#include <cstring>

namespace ft::gpu {

void Uploads::write(Stream stream, void* destination, const void* host, size_t bytes) {
  const auto send = [&](const void* from) {
    check(GPU(MemcpyAsync)(destination, from, bytes, GPU(MemcpyHostToDevice), stream),
          "writing a tensor");
  };
  if (bytes <= kQueuedBytes || bytes > kBufferBytes) return send(host);
  Buffer& buffer = buffers_[next_++ % buffers_.size()];
  if (!buffer.memory) buffer.memory = make_pinned(kBufferBytes);
  if (buffer.sent) check(GPU(EventSynchronize)(buffer.sent.get()), "running kernels");
  send(std::memcpy(buffer.memory.get(), host, bytes));
  buffer.sent = record_event(stream, GPU(EventDisableTiming));
}

}  // namespace ft::gpu
