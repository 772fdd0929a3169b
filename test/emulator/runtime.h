// What the two vendors' runtimes share, under the prefix that API gives. Work runs as it is queued,
// unless it is being captured or is a collective. Memory is the host's, so the sanitizer guards it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <thread>

#include "workgroup.h"

namespace emulator {

using Graph = std::vector<std::function<void()>>;
using Instant = std::chrono::steady_clock::time_point;

// Work that runs only once something waits for it, so that a missing wait gives wrong numbers.
struct Deferred {
  std::deque<std::function<void()>> work;
  size_t queued = 0;
  std::atomic<size_t> done = 0;

  void add(std::function<void()> call) { work.push_back(call), ++queued; }
  void finish(size_t count) {
    for (; done < count; ++done) work.front()(), work.pop_front();
  }
};

struct Stream {
  const int device = current_device();
  const std::shared_ptr<Deferred> deferred = std::make_shared<Deferred>();
  Graph* capture = nullptr;

  void queue(std::function<void()> work) { capture ? capture->push_back(work) : work(); }
  void expect_current() const {
    if (device != current_device()) fail("a launch on a stream of another device than the current");
  }
};

struct Event {
  Instant time;
  std::shared_ptr<Deferred> after = std::make_shared<Deferred>();
  size_t count = 0;  // How much of that work it comes after.
};

inline int device_count() {
  const char* given = std::getenv("EMULATED_DEVICES");
  return given ? std::atoi(given) : 1;
}

// The thread that is capturing, if one is. EMULATED_CAPTURE_MS makes each capture last that long.
inline std::atomic<std::thread::id> capturing;

inline void begin_capture() {
  capturing = std::this_thread::get_id();
  if (const char* given = std::getenv("EMULATED_CAPTURE_MS"))
    std::this_thread::sleep_for(std::chrono::milliseconds(std::atoi(given)));
}

inline constexpr size_t kMemoryBytes = size_t(1) << 30;
// Blocks run one at a time. With fewer than four of these, no kernel waits for a later block.
inline constexpr int kMultiprocessors = 3;

// rewrite.mjs turns kernel<<<...>>>(arguments) into launcher(kernel, ...)(arguments).
template <class... Parameters>
auto launcher(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared_bytes,
              Stream* stream) {
  return [=](Parameters... arguments) {
    stream->expect_current();
    stream->queue(
        [=] { run_grid({blocks}, {threads}, shared_bytes, [&] { kernel(arguments...); }); });
  };
}

}  // namespace emulator

enum API(Error_t) {
  API(Success),
  API(ErrorMemoryAllocation),
  API(ErrorInvalidValue),
  API(ErrorNotReady)
};
enum API(StreamCaptureStatus) { API(StreamCaptureStatusNone), API(StreamCaptureStatusActive) };
enum { API(MemcpyHostToDevice), API(MemcpyDeviceToHost), API(MemcpyDeviceToDevice) };
enum { API(EventDefault), API(EventBlockingSync), API(EventDisableTiming) };
enum { API(StreamNonBlocking), API(StreamCaptureModeRelaxed) };

using API(Stream_t) = emulator::Stream*;
using API(Event_t) = emulator::Event*;
using API(Graph_t) = emulator::Graph*;
using API(GraphExec_t) = emulator::Graph*;

// Defines a function that cannot fail.
#define DOES(name, parameters, ...)          \
  inline API(Error_t) API(name) parameters { \
    __VA_ARGS__;                             \
    return API(Success);                     \
  }

// clang-format off
DOES(GetLastError, ())
DOES(GetDeviceCount, (int* count), *count = emulator::device_count())
DOES(SetDevice, (int ordinal), emulator::current_device() = ordinal)
DOES(DeviceGetPCIBusId, (char* id, int bytes, int ordinal),
     std::snprintf(id, bytes, "0000:%02x:00.0", ordinal))
DOES(DeviceGetStreamPriorityRange, (int* lowest, int* highest), *lowest = *highest = 0)
DOES(Free, (void* data), std::free(data))

DOES(StreamCreateWithFlags, (emulator::Stream** stream, unsigned), *stream = new emulator::Stream)
DOES(StreamCreateWithPriority, (emulator::Stream** stream, unsigned, int),
     *stream = new emulator::Stream)
DOES(StreamWaitEvent, (emulator::Stream*, emulator::Event* event, unsigned),
     event->after->finish(event->count))
DOES(StreamDestroy, (emulator::Stream* stream), delete stream)
DOES(StreamSynchronize, (emulator::Stream* stream),
     if (stream->capture) emulator::fail("a stream was awaited during its capture");
     stream->deferred->finish(stream->deferred->queued))
DOES(OccupancyMaxActiveBlocksPerMultiprocessor, (int* count, const void*, int, size_t), *count = 3)
DOES(MemsetAsync, (void* to, int byte, size_t bytes, emulator::Stream* stream),
     stream->queue([=] { std::memset(to, byte, bytes); }))
DOES(MemcpyAsync, (void* to, const void* from, size_t bytes, int, emulator::Stream* stream),
     stream->queue([=] { std::memcpy(to, from, bytes); }))

DOES(EventCreateWithFlags, (emulator::Event** event, unsigned), *event = new emulator::Event)
DOES(EventDestroy, (emulator::Event* event), delete event)
DOES(EventRecord, (emulator::Event* event, emulator::Stream* stream),
     *event = {std::chrono::steady_clock::now(), stream->deferred, stream->deferred->queued})
DOES(EventSynchronize, (emulator::Event* event), event->after->finish(event->count))
DOES(EventElapsedTime, (float* milliseconds, emulator::Event* from, emulator::Event* to),
     *milliseconds = std::chrono::duration<float, std::milli>(to->time - from->time).count())

DOES(StreamBeginCapture, (emulator::Stream* stream, int),
     stream->capture = new emulator::Graph, emulator::begin_capture())
DOES(StreamIsCapturing, (emulator::Stream* stream, API(StreamCaptureStatus)* status),
     *status = stream->capture ? API(StreamCaptureStatusActive) : API(StreamCaptureStatusNone))
DOES(StreamEndCapture, (emulator::Stream* stream, emulator::Graph** graph),
     *graph = stream->capture, stream->capture = nullptr, emulator::capturing = std::thread::id())
DOES(GraphInstantiateWithFlags, (emulator::Graph** made, emulator::Graph* graph, int),
     *made = new emulator::Graph(*graph))
DOES(GraphLaunch, (emulator::Graph* graph, emulator::Stream* stream),
     for (const auto& work : *graph) stream->queue(work))
DOES(GraphDestroy, (emulator::Graph* graph), delete graph)
DOES(GraphExecDestroy, (emulator::Graph* graph), delete graph)
// clang-format on

inline API(Error_t) API(EventQuery)(emulator::Event* event) {
  const std::thread::id capturing = emulator::capturing;
  if (emulator::kLanes == 64 && capturing != std::thread::id() &&
      capturing != std::this_thread::get_id())
    emulator::fail("an event was queried during another thread's capture, which ROCm invalidates");
  return event->after->done < event->count ? API(ErrorNotReady) : API(Success);
}

inline API(Error_t) API(Malloc)(void** data, size_t bytes) {
  const bool fits = bytes <= emulator::kMemoryBytes && posix_memalign(data, 256, bytes) == 0;
  return fits ? API(Success) : API(ErrorMemoryAllocation);
}

inline const char* API(GetErrorString)(API(Error_t) status) {
  return status == API(ErrorMemoryAllocation) ? "out of memory" : "invalid value";
}
