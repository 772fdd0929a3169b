#pragma once

#include <map>

#include "common/device.h"
#include "gpu/collectives.h"
#include "gpu/context.h"

namespace ft::gpu {

// The memory that a graph needs only while it runs. A device's graphs run one after another, so
// they share one block, as large as the largest needs.
class Workspace {
 public:
  explicit Workspace(Heap& heap) : heap_(heap) {}

  char* reserve(size_t bytes);

 private:
  Heap& heap_;
  Block block_;
  size_t bytes_ = 0;
};

// A program that is launched plainly the first time, and is a graph from then on. A graph holds
// addresses, and an old one must never be replayed. So a binding that is seen to move (a batch, a
// loss) gets a fixed staging place and a copy on each run, until its address is stable; where that
// would be wrong or too large, the graph is captured again and updated in place.
//
// One with a collective is always launched plainly. NCCL needs all ranks to capture a collective
// together, and each rank's addresses move at times of their own. So is one of a few long kernels,
// which hide their own launches, and whose tensors would be slow to stage.
class Graph {
 public:
  Graph(const Gpu& gpu, Collectives& collectives, std::shared_ptr<Workspace> workspace,
        Program program)
      : gpu_(gpu),
        collectives_(collectives),
        workspace_(std::move(workspace)),
        program_(std::move(program)) {}
  Graph(const Graph&) = delete;
  ~Graph();

  void run(const std::vector<Binding>& bindings);

 private:
  // Past this, copying takes the device longer than a capture takes the host.
  static constexpr size_t kStagingLimit = size_t(64) << 20;

  struct Staged {
    char* given;          // Where the caller last had it,
    int64_t stable_runs;  // and for how many runs in a row.
  };

  void unstage_stable(const std::vector<Binding>& bindings);
  void stage_moved(const std::vector<Binding>& bindings);
  std::vector<Binding> place(const std::vector<Binding>& bindings, char* staging) const;
  size_t dry_run(const std::vector<Binding>& bindings) const;
  size_t issue(const Context& context, const std::vector<Binding>& bindings) const;
  void capture(const std::vector<Binding>& bindings, char* scratch);
  void copy(char* to, const char* from, size_t bytes) const;

  const Gpu gpu_;
  Collectives& collectives_;
  const std::shared_ptr<Workspace> workspace_;
  const Program program_;
  GPU(GraphExec_t) executable_ = nullptr;
  std::vector<Binding> last_;        // Where the last run's kernels found each binding.
  char* captured_with_ = nullptr;    // The workspace's address, while `executable_` serves `last_`.
  std::map<size_t, Staged> staged_;  // By the binding's number.
  // A binding leaves staging after so many stable runs. This doubles each time, in case moves
  // recur.
  int64_t unstage_after_ = 16;
  size_t staged_bytes_ = 0, scratch_bytes_ = 0;
};

}  // namespace ft::gpu
