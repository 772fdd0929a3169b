// What a kernel's launcher may use.
#pragma once

#include <vector>

#include "common/fault.h"
#include "common/heap.h"
#include "gpu/runtime.h"

namespace ft::gpu {

class Blas;

// Memory for one launch. The stream runs launches in order, so the next one may reuse it all. It is
// never given back early, since a captured graph holds its addresses.
class Scratch {
 public:
  explicit Scratch(Heap& heap) : heap_(heap) {}

  template <class T>
  T* take(size_t count) {
    const size_t bytes = count * sizeof(T);
    Piece* best = nullptr;
    for (Piece& piece : pieces_) {
      if (!piece.taken && piece.bytes >= bytes && (!best || piece.bytes < best->bytes))
        best = &piece;
    }
    if (!best) best = &pieces_.emplace_back(Piece{heap_.allocate(bytes), bytes, false});
    best->taken = true;
    return reinterpret_cast<T*>(best->block.get());
  }

  void begin_launch() {
    for (Piece& piece : pieces_) piece.taken = false;
  }

 private:
  struct Piece {
    Block block;
    size_t bytes;
    bool taken;
  };

  Heap& heap_;
  std::vector<Piece> pieces_;
};

struct Gpu {
  Stream stream;
  int capability;  // 90 for sm_90.
  int multiprocessors;
  Fault* fault;            // Host memory that kernels can write.
  uint32_t* work_counter;  // For persistent kernels, which find it 0 and leave it 0.
  Blas* blas;
};

struct Context : Gpu {
  Scratch& scratch;
  // Launch nothing: only take the scratch and load the libraries, which a capture does not allow.
  bool rehearsal = false;
};

#if defined(__CUDACC__) || defined(__HIPCC__)
struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0 || context.rehearsal) return;
  require(grid.blocks <= INT32_MAX, "fewer than 2^31 thread blocks");
  if (grid.shared_bytes > 48 * 1024) {
    check(GPU(FuncSetAttribute)(kernel, GPU(FuncAttributeMaxDynamicSharedMemorySize),
                                int(grid.shared_bytes)),
          "reserving shared memory");
  }
  kernel<<<unsigned(grid.blocks), grid.threads, grid.shared_bytes, context.stream>>>(arguments...);
  check(GPU(GetLastError)(), "launching a kernel");
}
#endif

}  // namespace ft::gpu
