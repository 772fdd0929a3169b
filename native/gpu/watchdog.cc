#include "gpu/watchdog.h"

namespace ft::gpu {

Watchdog::Watchdog(int ordinal, Seconds timeout)
    : ordinal_(ordinal), timeout_(timeout), thread_([this] { poll(); }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  stopping_.notify_one();
  thread_.join();
  for (const Event event : awaited_) (void)GPU(EventDestroy)(event);
}

void Watchdog::watch(nccl::Comm comm) {
  const std::lock_guard lock(mutex_);
  comms_.push_back(comm);
}

void Watchdog::expect_progress(Stream stream) {
  Event event;
  check(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "creating an event");
  check(GPU(EventRecord)(event, stream), "recording an event");
  const std::lock_guard lock(mutex_);
  if (awaited_.empty()) progressed_ = Clock::now();
  awaited_.push_back(event);
}

void Watchdog::expect_return(const std::function<void()>& call) {
  const auto note = [&](std::optional<Clock::time_point> time) {
    const std::lock_guard lock(mutex_);
    called_ = time;
  };
  note(Clock::now());
  try {
    call();
  } catch (const Error&) {
    note(std::nullopt);
    raise_failure();  // An aborted call says only that it failed.
    throw;
  }
  note(std::nullopt);
}

void Watchdog::raise_failure() {
  const std::lock_guard lock(mutex_);
  if (failure_) throw *failure_;
}

void Watchdog::poll() {
  (void)GPU(SetDevice)(ordinal_);
  std::unique_lock lock(mutex_);
  try {
    while (!stopping_.wait_for(lock, std::chrono::milliseconds(100), [&] { return stopped_; }))
      inspect();
  } catch (const Error& error) {
    failure_ = error;
    // An abort may block, so none waits for another.
    for (const nccl::Comm comm : comms_) std::thread(nccl::api().CommAbort, comm).detach();
  }
}

void Watchdog::inspect() {
  for (const nccl::Comm comm : comms_) {
    nccl::Result state;
    nccl::check(nccl::api().CommGetAsyncError(comm, &state), "checking a communicator");
    if (state != nccl::kInProgress) nccl::check(state, "running a collective");
  }
  for (; !awaited_.empty(); awaited_.pop_front()) {
    if (GPU(EventQuery)(awaited_.front()) == GPU(ErrorNotReady)) break;
    (void)GPU(EventDestroy)(awaited_.front());
    progressed_ = Clock::now();
  }
  if (called_ && Clock::now() - *called_ > timeout_)
    throw timed_out("connecting to the other ranks", timeout_);
  if (!awaited_.empty() && Clock::now() - progressed_ > timeout_)
    throw timed_out("waiting for a collective", timeout_);
}

}  // namespace ft::gpu
