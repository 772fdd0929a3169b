#include "gpu/graph.h"

#include <algorithm>
#include <utility>

#include "gpu/executor.h"

namespace ft::gpu {
namespace {

constexpr size_t kAlignment = 512;

// Hands out the memory from `start` on, and notes the most that any launch took.
class LinearScratch final : public Scratch {
 public:
  explicit LinearScratch(char* start) : start_(start) {}

  void begin_launch() override { used_ = 0; }
  size_t peak() const { return peak_; }

 private:
  char* take_bytes(size_t bytes) override {
    const size_t offset = std::exchange(used_, used_ + round_up(bytes, kAlignment));
    peak_ = std::max(peak_, used_);
    return start_ + offset;
  }

  char* start_;
  size_t used_ = 0, peak_ = 0;
};

bool same_addresses(const std::vector<Binding>& a, const std::vector<Binding>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const Binding& x, const Binding& y) { return x.data == y.data; });
}

// Whether the program can change `input` through another of its bindings. A copy would miss that.
bool is_written_elsewhere(const Binding& input, const std::vector<Binding>& bindings) {
  return std::any_of(bindings.begin(), bindings.end(), [&](const Binding& other) {
    return other.access != Access::Read && other.data < input.data + input.bytes &&
           input.data < other.data + other.bytes;
  });
}

bool is_only_read(const void* data, const std::vector<Binding>& bindings) {
  const auto owner = std::find_if(bindings.begin(), bindings.end(), [&](const Binding& binding) {
    return binding.data <= data && data < binding.data + binding.bytes;
  });
  return owner != bindings.end() && !is_written_elsewhere(*owner, bindings);
}

bool are_few_and_long(size_t kernels, const std::vector<Binding>& bindings) {
  constexpr size_t kFew = 16, kBytesOfLongKernel = 16 << 20;
  size_t bytes = 0;
  for (const Binding& binding : bindings) bytes += binding.bytes;
  return kernels <= kFew && bytes >= kernels * kBytesOfLongKernel;
}

}  // namespace

char* Workspace::reserve(size_t bytes) {
  if (!block_ || bytes > bytes_) {
    block_.reset();
    block_ = heap_.allocate(bytes);
    bytes_ = bytes;
  }
  return block_.get();
}

Graph::~Graph() {
  if (executable_) (void)GPU(GraphExecDestroy)(executable_);
}

void Graph::run(const std::vector<Binding>& bindings) {
  collectives_.raise_failure();
  collectives_.wait();
  if (last_.empty()) {
    const int64_t collectives = collectives_.calls();
    scratch_bytes_ = dry_run(bindings);
    LinearScratch scratch(workspace_->reserve(scratch_bytes_));
    const size_t kernels = issue({gpu_, scratch}, bindings);
    if (collectives_.calls() == collectives && !are_few_and_long(kernels, bindings))
      last_ = bindings;
    return;
  }

  unstage_stable(bindings);
  stage_moved(bindings);
  char* memory = workspace_->reserve(staged_bytes_ + scratch_bytes_);
  std::vector<Binding> placed = place(bindings, memory);
  if (memory != captured_with_ || !same_addresses(placed, last_)) {
    captured_with_ = nullptr;
    scratch_bytes_ = dry_run(placed);
    memory = workspace_->reserve(staged_bytes_ + scratch_bytes_);
    last_ = placed = place(bindings, memory);
    capture(placed, memory + staged_bytes_);
    captured_with_ = memory;
  }

  for (const auto& [i, staged] : staged_) {
    if (placed[i].access == Access::Read) copy(placed[i].data, bindings[i].data, placed[i].bytes);
  }
  check(GPU(GraphLaunch)(executable_, gpu_.stream), "launching a graph");
  for (const auto& [i, staged] : staged_) {
    if (placed[i].access == Access::Overwrite)
      copy(bindings[i].data, placed[i].data, placed[i].bytes);
  }
}

void Graph::unstage_stable(const std::vector<Binding>& bindings) {
  const size_t count = staged_.size();
  for (auto entry = staged_.begin(); entry != staged_.end();) {
    auto& [i, staged] = *entry;
    staged = {bindings[i].data, bindings[i].data == staged.given ? staged.stable_runs + 1 : 0};
    if (staged.stable_runs < unstage_after_) {
      ++entry;
      continue;
    }
    last_[i] = bindings[i];
    staged_bytes_ -= round_up(bindings[i].bytes, kAlignment);
    entry = staged_.erase(entry);
  }
  if (staged_.size() == count) return;
  captured_with_ = nullptr;
  unstage_after_ *= 2;
}

void Graph::stage_moved(const std::vector<Binding>& bindings) {
  std::map<size_t, Staged> moved;
  size_t bytes = staged_bytes_;
  for (size_t i = 0; i < bindings.size(); ++i) {
    if (bindings[i].data == last_[i].data || staged_.count(i)) continue;
    moved[i] = {bindings[i].data, 0};
    bytes += round_up(bindings[i].bytes, kAlignment);
    // This run needs a capture whatever is staged.
    if (bindings[i].access == Access::Update || bytes > kStagingLimit) return;
  }
  staged_.merge(moved);
  staged_bytes_ = bytes;
}

std::vector<Binding> Graph::place(const std::vector<Binding>& bindings, char* staging) const {
  std::vector<Binding> placed = bindings;
  for (const auto& [i, staged] : staged_) {
    if (bindings[i].access != Access::Read || !is_written_elsewhere(bindings[i], bindings))
      placed[i].data = staging;
    staging += round_up(bindings[i].bytes, kAlignment);
  }
  return placed;
}

// Whatever can be refused is refused here, before any of the program has run. Gives the bytes of
// scratch memory that it takes.
size_t Graph::dry_run(const std::vector<Binding>& bindings) const {
  // Any address will do, since nothing is launched, but null stands for a tensor left out.
  LinearScratch scratch(workspace_->reserve(0));
  issue({gpu_, scratch, true}, bindings);
  return scratch.peak();
}

size_t Graph::issue(const Context& context, const std::vector<Binding>& bindings) const {
  const size_t kernels = StreamExecutor::issue(
      context, collectives_, [&](Executor& executor) { program_(executor, bindings); });
  collectives_.wait();
  return kernels;
}

void Graph::capture(const std::vector<Binding>& bindings, char* memory) {
  GPU(Graph_t) graph = nullptr;
  const std::shared_ptr<void> cleanup(nullptr, [&](void*) {
    if (graph) (void)GPU(GraphDestroy)(graph);
  });
  const auto paused = collectives_.pause_watchdog();
  check(GPU(StreamBeginCapture)(gpu_.stream, GPU(StreamCaptureModeRelaxed)), "starting a capture");
  try {
    // A graph starts once all earlier work has ended, so only its own kernels can be running.
    LinearScratch scratch(memory);
    issue({gpu_, scratch, false, [&](const void* data) { return is_only_read(data, bindings); }},
          bindings);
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
}

void Graph::copy(char* to, const char* from, size_t bytes) const {
  if (to != from)
    check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDeviceToDevice), gpu_.stream),
          "staging a tensor");
}

}  // namespace ft::gpu
