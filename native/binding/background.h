// Holds the CPU's work back, and then runs it on another thread, so that the event loop can turn.
// Whatever else uses the device waits for that first, so the order of all work stays as it was.
#pragma once

#include <future>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "common/device.h"

namespace ft {

class Background {
 public:
  ~Background() { join(); }

  void hold() { is_holding_ = true; }
  bool is_holding() const { return is_holding_; }

  // Held work runs in order, so a temporary's block can serve a later one before either has run.
  Block allocate(Heap& heap, size_t bytes) {
    if (!is_holding_) return heap.allocate(bytes);
    auto spare = spare_.extract(bytes);
    Block block = spare ? std::move(spare.mapped()) : heap.allocate(bytes);
    reusable_.insert(block.get());
    return block;
  }

  void release(Block block, size_t bytes) {
    if (reusable_.erase(block.get())) spare_.emplace(bytes, std::move(block));
  }

  // `work` owns the blocks that it touches, and is destroyed on this thread, as they must be.
  template <class Work>
  void submit(Work work) {
    if (is_holding_) return held_.emplace_back(std::move(work)), void();
    settle();
    work();
  }

  // Finishes all that has been submitted. What was still held runs here.
  void settle() {
    join();
    end_reuse();  // The caller may go on to read a block from another thread.
    for (const auto& work : std::exchange(held_, {})) work();
  }

  // Stops holding. A failure goes to the future alone, and ends that work. With nothing held,
  // there is no future.
  std::shared_future<void> start(Device& device) {
    is_holding_ = false;
    end_reuse();
    if (held_.empty()) return {};
    join();
    running_ = std::exchange(held_, {});
    return done_ = std::async(std::launch::async, [this, &device] {
             device.on_other_thread([&] {
               for (const auto& work : running_) work();
             });
           });
  }

  // Frees the blocks of work that has ended.
  void tidy() {
    if (done_.valid() && done_.wait_for(Seconds(0)) == std::future_status::ready) join();
  }

 private:
  void end_reuse() {
    spare_.clear();
    reusable_.clear();
  }

  void join() {
    if (!done_.valid()) return;
    std::exchange(done_, {}).wait();
    running_.clear();
  }

  bool is_holding_ = false;
  std::vector<std::function<void()>> held_, running_;
  std::shared_future<void> done_;
  std::set<const char*> reusable_;
  std::multimap<size_t, Block> spare_;
};

}  // namespace ft
