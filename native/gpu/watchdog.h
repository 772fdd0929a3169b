#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "common/collective.h"
#include "gpu/nccl.h"

namespace ft::gpu {

// A collective whose peer has gone spins for ever, and the host with it at its next wait. This
// thread aborts the communicators then, which ends their kernels, and keeps the reason.
class Watchdog {
 public:
  Watchdog(int ordinal, Seconds timeout);
  ~Watchdog();

  void watch(nccl::Comm comm);
  // The work so far on `stream` must end within the timeout of the work before it.
  void expect_progress(Stream stream);
  // NCCL connects the ranks within their first collective, and blocks the host until all have come.
  void expect_return(const std::function<void()>& call);
  void raise_failure();
  // It looks at nothing while this is held.
  std::unique_lock<std::mutex> pause() { return std::unique_lock(mutex_); }

 private:
  using Clock = std::chrono::steady_clock;

  void poll();
  void inspect();

  const int ordinal_;
  const Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::vector<nccl::Comm> comms_;
  std::deque<Event> awaited_;
  Clock::time_point progressed_;
  std::optional<Clock::time_point> called_;
  std::optional<Error> failure_;
  std::thread thread_;
};

}  // namespace ft::gpu
