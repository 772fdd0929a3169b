// All that a kernel may ask of its device.
//
// The kernels are compiled once per instruction set, and the linker keeps one copy of any inline
// function that two objects share, which could be the AVX-512 one. So everything here is either
// defined in context.cc, which is built for the baseline, or always inlined.
#pragma once

#include "common/fault.h"
#include "common/heap.h"
#include "common/interpreted.h"
#include "common/kernels.h"

namespace ft::cpu {

class ThreadPool;

// Items to share among `members` threads, which claim them in order, `grain` at a time.
struct Job {
  // Must not throw. Calls that overlap in time have different values of `member`.
  void (*run)(const void* closure, int64_t begin, int64_t end, int member);
  const void* closure;
  int64_t items, grain;
  int members;
};

struct Context {
  Heap* heap;
  ThreadPool& pool;
  bool batch_invariant = false;

  int threads() const;
  void run(const Job& job);
};

// Uninitialised heap memory for the length of one kernel. Only the calling thread may make one.
class Workspace {
 public:
  Workspace(Context& context, size_t bytes);
  ~Workspace();
  Workspace(const Workspace&) = delete;

  FT_INLINE char* data() const { return data_; }

 private:
  Block block_;
  char* data_;
};

// A rising count by which one item of a job tells a later one how far it has come.
struct alignas(64) Progress {
  int64_t count;

  void publish(int64_t reached);
  void await(int64_t wanted) const;
};

// Guards a short stretch of work that the items of a job share. It starts zeroed.
struct alignas(64) SpinLock {
  bool held;

  void acquire();
  void release();
};

[[noreturn]] void raise_fault(Fault::Kind kind, int32_t value, int64_t limit);

// One instruction set's kernels.
struct KernelTable {
#define FT_DECLARE_ENTRY(type) void (*run##type)(Context&, const type&);
  FT_KERNELS(FT_DECLARE_ENTRY)
  FT_CPU_KERNELS(FT_DECLARE_ENTRY)
#undef FT_DECLARE_ENTRY
};

}  // namespace ft::cpu
