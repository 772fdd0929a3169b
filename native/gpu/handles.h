// The runtime's objects, each destroyed with its last copy.
#pragma once

#include <memory>
#include <type_traits>

#include "gpu/runtime.h"

namespace ft::gpu {

template <class Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

inline Shared<Stream> make_stream() {
  Stream stream;
  check(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "creating a stream");
  return {stream, GPU(StreamDestroy)};
}

inline Shared<Event> record_event(Stream stream, unsigned flags) {
  Event event;
  check(GPU(EventCreateWithFlags)(&event, flags), "creating an event");
  const Shared<Event> owned(event, GPU(EventDestroy));
  check(GPU(EventRecord)(event, stream), "recording an event");
  return owned;
}

// Host memory that the device reads and writes by itself.
inline std::shared_ptr<void> make_pinned(size_t bytes) {
  void* data;
  check(allocate_mapped(&data, bytes), "allocating host memory");
  return {data, free_mapped};
}

}  // namespace ft::gpu
