// Holds a device's work back, so that the event loop can turn. The CPU's then runs on another
// thread, and a GPU's is queued a little at a time. Whatever else uses the device waits for that
// first, so the order of all work stays as it was.
#pragma once

#include <deque>
#include <future>
#include <map>
#include <optional>
#include <utility>

#include "common/device.h"

namespace ft {

using Clock = std::chrono::steady_clock;
using HeldWork = std::deque<std::function<void()>>;

// A GPU's work that has yet to be queued. A failure ends it, and is kept for its owner.
struct Backlog {
  HeldWork work;
  std::exception_ptr failure;

  void issue(Clock::time_point until = Clock::time_point::max()) {
    try {
      for (; !work.empty() && Clock::now() < until; work.pop_front()) work.front()();
    } catch (...) {
      failure = std::current_exception();
      work.clear();
    }
  }
};

class Background {
 public:
  ~Background() {
    if (backlog_) backlog_->work.clear();
    join();
  }

  // Work goes on as usual until `delay` has passed.
  void hold(Clock::duration delay) { holds_from_ = Clock::now() + delay; }
  bool is_holding() const { return holds_from_ && Clock::now() >= *holds_from_; }

  // Held work runs in order, so a temporary's block can serve a later one before either has run.
  Block allocate(Heap& heap, size_t bytes) {
    if (!is_holding()) return heap.allocate(bytes);
    auto spare = spare_.extract({&heap, bytes});
    Block block = spare ? std::move(spare.mapped()) : heap.allocate(bytes);
    reusable_[block.get()] = &heap;
    return block;
  }

  void release(Block block, size_t bytes) {
    if (const auto owner = reusable_.extract(block.get()))
      spare_.emplace(std::pair(owner.mapped(), bytes), std::move(block));
  }

  // `work` owns the blocks that it touches, and is destroyed on this thread, as they must be.
  template <class Work>
  void submit(Work work) {
    if (is_holding()) return held_.emplace_back(std::move(work)), void();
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
    if (!stop_holding()) return {};
    running_ = std::exchange(held_, {});
    return done_ = std::async(std::launch::async, [this, &device] {
             device.on_other_thread([&] {
               for (const auto& work : running_) work();
             });
           });
  }

  // Likewise, but leaves the work for the caller to issue.
  std::shared_ptr<Backlog> leave() {
    if (!stop_holding()) return {};
    return backlog_ = std::make_shared<Backlog>(Backlog{std::exchange(held_, {}), {}});
  }

  // Frees the blocks of work that has ended.
  void tidy() {
    if (done_.valid() && done_.wait_for(Seconds(0)) == std::future_status::ready) join();
  }

 private:
  // Gives whether any work is held, which is then the next to run.
  bool stop_holding() {
    holds_from_.reset();
    end_reuse();
    if (!held_.empty()) join();
    return !held_.empty();
  }

  void end_reuse() {
    spare_.clear();
    reusable_.clear();
  }

  void join() {
    if (backlog_) std::exchange(backlog_, {})->issue();
    if (!done_.valid()) return;
    std::exchange(done_, {}).wait();
    running_.clear();
  }

  std::optional<Clock::time_point> holds_from_;
  HeldWork held_, running_;
  std::shared_ptr<Backlog> backlog_;
  std::shared_future<void> done_;
  std::map<const char*, Heap*> reusable_;
  std::multimap<std::pair<Heap*, size_t>, Block> spare_;
};

}  // namespace ft
