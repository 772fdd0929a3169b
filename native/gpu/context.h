// What a kernel's launcher may use.
#pragma once

#include <functional>

#include "common/fault.h"
#include "common/heap.h"
#include "gpu/runtime.h"

namespace ft::gpu {

class Blas;
class Modules;

// Memory for one launch. The stream runs launches in order, so the next one may reuse it all.
class Scratch {
 public:
  virtual ~Scratch() = default;

  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

  virtual void begin_launch() = 0;

 private:
  virtual char* take_bytes(size_t bytes) = 0;
};

inline constexpr int kWorkCounters = 1024;

struct Gpu {
  Stream stream;
  int capability;  // 90 for sm_90.
  int multiprocessors;
  size_t shared_bytes;      // The most that a block can ask for.
  Fault* fault;             // Host memory that kernels can write.
  uint32_t* work_counters;  // Kernels find them 0 and leave them 0.
  Blas* blas;
  Modules* modules;
  // Whether a row's result must have the same bits whatever other rows there are.
  bool batch_invariant = false;
};

struct Context : Gpu {
  Scratch& scratch;
  // Launch nothing: only measure the scratch and load the libraries, which a capture does not
  // allow.
  bool dry_run = false;
  // Whether no kernel that may still be running writes the buffer at this address.
  std::function<bool(const void*)> is_constant = [](const void*) { return false; };
};

[[noreturn]] inline void refuse_batch_invariance() {
  throw Error("NOT_SUPPORTED",
              "setBatchInvariant(true) needs an NVIDIA GPU since Ampere, or the CPU");
}

template <class T>
T* take_zeros(const Context& context, size_t count) {
  T* data = context.scratch.take<T>(count);
  if (!context.dry_run)
    check(GPU(MemsetAsync)(data, 0, count * sizeof(T), context.stream), "clearing memory");
  return data;
}

// A kernel must ask for more than this.
inline constexpr uint32_t kDefaultSharedBytes = 48 * 1024;
void reserve_shared(const Context& context, const void* kernel, size_t bytes);

// How many of a kernel's blocks fit a multiprocessor.
inline int count_resident_blocks(const Context& context, const void* kernel, int threads,
                                 size_t shared_bytes) {
  if (shared_bytes > kDefaultSharedBytes) reserve_shared(context, kernel, shared_bytes);
  int count;
  check(GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(&count, kernel, threads, shared_bytes),
        "asking a kernel's occupancy");
  return count;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// A kernel that starts early calls `await_last_kernel` before it touches memory, and may be placed
// once the one before has called `admit_next_kernel`. That hides its launch in a chain of short
// ones.
enum class Start { InOrder, Early };

// Does nothing, and gives false, where the GPU or its driver cannot, or the kernel was compiled
// without the wait.
bool start_early(const Context& context, const void* kernel, const Grid& grid,
                 const void** arguments);

#if defined(__CUDACC__) || defined(__HIPCC__)
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0 || context.dry_run) return;
  require(grid.blocks <= most_blocks(grid.threads), "no more thread blocks than a grid holds");
  if (grid.shared_bytes > kDefaultSharedBytes)
    reserve_shared(context, reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  kernel<<<unsigned(grid.blocks), grid.threads, grid.shared_bytes, context.stream>>>(arguments...);
  check(GPU(GetLastError)(), "launching a kernel");
}

template <class... Parameters>
void launch_early(const Context& context, void (*kernel)(Parameters...), Grid grid,
                  const Parameters&... arguments) {
  const void* addresses[] = {&arguments...};
  if (!start_early(context, reinterpret_cast<const void*>(kernel), grid, addresses))
    launch(context, kernel, grid, arguments...);
}
#endif

}  // namespace ft::gpu
