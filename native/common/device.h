// What a backend gives the binding.
#pragma once

#include <functional>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "common/dropout_mask.h"
#include "common/error.h"
#include "common/gpu_kernels.h"
#include "common/heap.h"
#include "common/interpreted.h"

namespace ft {

#define FT_ALL_KERNELS(X) FT_KERNELS(X) X(DropoutMask) FT_CPU_KERNELS(X) FT_GPU_KERNELS(X)

// Runs kernels in the order that they are given. A GPU's `run` only queues the work.
class Executor {
 public:
  virtual ~Executor() = default;

#define FT_DECLARE_RUN(type) virtual void run(const type&) = 0;
  FT_ALL_KERNELS(FT_DECLARE_RUN)
#undef FT_DECLARE_RUN
};

// The memory that one of a program's buffers has for one run.
struct Binding {
  char* data;
  size_t bytes;
  Access access;
};

// A fixed list of launches, to be issued over the given buffers.
using Program = std::function<void(Executor&, const std::vector<Binding>&)>;

// Runs a program, in the fastest way that the device has for repeating work.
using Replay = std::function<void(const std::vector<Binding>&)>;

struct DeviceInfo {
  std::string name;
  std::string architecture;  // The instruction set in use: "avx2", "sm_90".
  int32_t processors;        // Threads or multiprocessors.
  size_t memory_bytes;
};

struct LoadedKernel {
  int32_t function;
  int32_t registers;  // Of each thread.
};

// One processor, as one JavaScript thread sees it. Workers share no Device, and only
// `on_other_thread` and the function that `read_later` returns are called from another thread.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceInfo info() = 0;
  virtual Heap& heap() = 0;
  virtual Groups& groups() = 0;

  // For the launches and programs that follow.
  virtual void set_batch_invariant(bool enabled) = 0;

  // Calls `work` with the executor for launches that run once.
  virtual void execute(const std::function<void(Executor&)>& work) = 0;
  // Calls `work`, which may use this device, from a thread that is not its own. Meanwhile its own
  // thread uses nothing but the heap.
  virtual void on_other_thread(const std::function<void()>&) {
    throw Error("NOT_SUPPORTED", "a GPU queues its work by itself");
  }
  virtual Replay prepare(Program program) = 0;
  // From an image that `compile_code` made.
  virtual std::vector<LoadedKernel> load_kernels(const std::string& image,
                                                 const std::vector<std::string>& entries) = 0;

  // Host memory that `write` sends with no copy of its own, and so reads until the next wait.
  virtual std::shared_ptr<void> allocate_pinned(size_t bytes) {
    char* const memory = new (std::nothrow) char[bytes];
    if (!memory) throw Error("OUT_OF_MEMORY", "out of host memory for ", bytes >> 20, " MiB");
    return std::shared_ptr<char[]>(memory);
  }

  // Each of these is ordered after the work so far. The last three raise any fault that it left.
  virtual void write(void* destination, const void* host, size_t bytes) = 0;
  virtual void read(void* host, const void* source, size_t bytes) = 0;
  virtual std::function<void(void* host)> read_later(const void* source, size_t bytes) = 0;
  virtual void synchronize() = 0;

  // Notes when the work so far ends. `take_marks` waits, and gives milliseconds since the first.
  virtual void mark() = 0;
  virtual std::vector<double> take_marks() = 0;
};

// Each addon defines these two. `count_devices` throws to say why there is none.
int count_devices();
std::unique_ptr<Device> open_device(int ordinal);

}  // namespace ft
