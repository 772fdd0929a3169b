#include "gpu/graph.h"

#include <algorithm>

#include "gpu/executor.h"

namespace ft::gpu {
namespace {

// Whether the program can change `input` through another of its bindings. A copy would miss that.
bool is_written_elsewhere(const Binding& input, const std::vector<Binding>& bindings) {
  return std::any_of(bindings.begin(), bindings.end(), [&](const Binding& other) {
    return other.access != Binding::Read && other.data < input.data + input.bytes &&
           input.data < other.data + other.bytes;
  });
}

}  // namespace

Graph::~Graph() {
  if (executable_) (void)GPU(GraphExecDestroy)(executable_);
}

void Graph::run(const std::vector<Binding>& bindings) {
  stage_what_moved(bindings);
  std::vector<Binding> placed = bindings;
  bool current = !captured_.empty();
  for (size_t i = 0; i < placed.size(); ++i) {
    if (staging_[i] &&
        !(placed[i].access == Binding::Read && is_written_elsewhere(bindings[i], bindings))) {
      placed[i].data = staging_[i].get();
    }
    current = current && placed[i].data == captured_[i].data;
  }
  if (!current) capture(placed);

  for (size_t i = 0; i < placed.size(); ++i) {
    if (placed[i].access == Binding::Read) copy(placed[i].data, bindings[i].data, placed[i].bytes);
  }
  check(GPU(GraphLaunch)(executable_, gpu_.stream), "launching a graph");
  for (size_t i = 0; i < placed.size(); ++i) {
    if (placed[i].access == Binding::Overwrite)
      copy(bindings[i].data, placed[i].data, placed[i].bytes);
  }
}

void Graph::stage_what_moved(const std::vector<Binding>& bindings) {
  staging_.resize(bindings.size());
  std::vector<size_t> moved;
  size_t bytes = staged_bytes_;
  for (size_t i = 0; i < captured_.size(); ++i) {
    if (staging_[i] || bindings[i].data == captured_[i].data) continue;
    bytes += bindings[i].bytes;
    // This run needs a capture whatever is staged.
    if (bindings[i].access == Binding::Update || bytes > kStagingLimit) return;
    moved.push_back(i);
  }
  for (const size_t i : moved) {
    staging_[i] = heap_.allocate(bindings[i].bytes);
    staged_bytes_ += bindings[i].bytes;
  }
}

void Graph::capture(const std::vector<Binding>& bindings) {
  // Whatever can be refused is refused here, before any of the program has run.
  StreamExecutor rehearsal({gpu_, scratch_, true});
  program_(rehearsal, bindings);

  captured_.clear();
  GPU(Graph_t) graph = nullptr;
  const std::shared_ptr<void> cleanup(nullptr, [&](void*) {
    if (graph) (void)GPU(GraphDestroy)(graph);
  });
  check(GPU(StreamBeginCapture)(gpu_.stream, GPU(StreamCaptureModeRelaxed)), "starting a capture");
  try {
    StreamExecutor executor({gpu_, scratch_});
    program_(executor, bindings);
  } catch (...) {
    (void)GPU(StreamEndCapture)(gpu_.stream, &graph);
    (void)GPU(GetLastError)();
    throw;
  }
  check(GPU(StreamEndCapture)(gpu_.stream, &graph), "capturing a graph");

  // An update fails where another alignment chose other kernels.
  if (executable_ && !update_graph(executable_, graph)) {
    (void)GPU(GraphExecDestroy)(executable_);
    executable_ = nullptr;
  }
  if (!executable_)
    check(GPU(GraphInstantiateWithFlags)(&executable_, graph, 0), "instantiating a graph");
  captured_ = bindings;
}

void Graph::copy(char* to, const char* from, size_t bytes) const {
  if (to != from)
    check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDeviceToDevice), gpu_.stream),
          "staging a tensor");
}

}  // namespace ft::gpu
