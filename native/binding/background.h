// Holds the CPU's work back, and then runs it on another thread, so that the event loop can turn.
// Whatever else uses the device waits for that first, so the order of all work stays as it was.
#pragma once

#include <future>
#include <utility>
#include <vector>

#include "common/device.h"

namespace ft {

class Background {
 public:
  ~Background() { join(); }

  void hold() { is_holding_ = true; }
  bool is_holding() const { return is_holding_; }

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
    for (const auto& work : std::exchange(held_, {})) work();
  }

  // Stops holding. A failure goes to the future alone, and ends that work. With nothing held,
  // there is no future.
  std::shared_future<void> start(Device& device) {
    is_holding_ = false;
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
  void join() {
    if (!done_.valid()) return;
    std::exchange(done_, {}).wait();
    running_.clear();
  }

  bool is_holding_ = false;
  std::vector<std::function<void()>> held_, running_;
  std::shared_future<void> done_;
};

}  // namespace ft
