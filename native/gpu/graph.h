#pragma once

#include "common/device.h"
#include "gpu/context.h"

namespace ft::gpu {

// A program as a graph. A graph holds addresses, and an old one must never be replayed. So a
// binding that is seen to move (a batch, a loss) gets a fixed staging block and a copy on each run;
// where that would be wrong or too large, the graph is captured again and updated in place.
class Graph {
 public:
  Graph(const Gpu& gpu, Heap& heap, Program program)
      : gpu_(gpu), heap_(heap), program_(std::move(program)), scratch_(heap) {}
  Graph(const Graph&) = delete;
  ~Graph();

  void run(const std::vector<Binding>& bindings);

 private:
  // Past this, copying takes the device longer than a capture takes the host.
  static constexpr size_t kStagingLimit = size_t(64) << 20;

  void stage_what_moved(const std::vector<Binding>& bindings);
  void capture(const std::vector<Binding>& bindings);
  void copy(char* to, const char* from, size_t bytes) const;

  const Gpu gpu_;
  Heap& heap_;
  const Program program_;
  Scratch scratch_;
  GPU(GraphExec_t) executable_ = nullptr;
  std::vector<Binding> captured_;
  std::vector<Block> staging_;
  size_t staged_bytes_ = 0;
};

}  // namespace ft::gpu
