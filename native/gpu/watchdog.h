#pragma once

#include <condition_variable>
#include <deque>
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
  void raise_failure();

 private:
  using Clock = std::chrono::steady_clock;

  void patrol();
  void inspect();

  const int ordinal_;
  const Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::vector<nccl::Comm> comms_;
  std::deque<Event> awaited_;
  Clock::time_point progressed_;
  std::optional<Error> failure_;
  std::thread thread_;
};

}  // namespace ft::gpu
