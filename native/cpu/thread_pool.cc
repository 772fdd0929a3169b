#include "cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

namespace ft::cpu {
namespace {

// Long enough to bridge the JavaScript between two kernels of an eager step.
constexpr std::chrono::microseconds kSpinTime{200};

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(const Job& job) {
  const int seats = job.members - 1;
  start_helpers(seats);
  job_ = &job;
  next_item_.store(0, std::memory_order_relaxed);
  finished_.store(0, std::memory_order_relaxed);
  open_seats_ = seats;
  if (const int sleepers = sleepers_) {
    const std::lock_guard lock(mutex_);
    for (int woken = 0; woken < std::min(seats, sleepers); ++woken) wake_.notify_one();
  }
  work(0);
  const int taken = seats - open_seats_.exchange(0);
  spin_until([&] { return finished_ == taken; });
}

void ThreadPool::start_helpers(int count) {
  try {
    while (int(helpers_.size()) < count) helpers_.emplace_back([this] { serve(); });
  } catch (const std::system_error&) {
    // The process is at its limit of threads. A job needs none of its seats filled.
  }
}

void ThreadPool::serve() {
  while (const int seat = take_seat()) {
    work(seat);
    ++finished_;
  }
}

// Waits for a seat and returns its number, from 1; or 0 when the pool is stopping.
int ThreadPool::take_seat() {
  using Clock = std::chrono::steady_clock;
  const auto called = [this] { return open_seats_ > 0 || stopping_; };
  while (!stopping_) {
    const Clock::time_point bedtime = Clock::now() + kSpinTime;
    spin_until([&] { return called() || Clock::now() > bedtime; });
    for (int seat = open_seats_; seat > 0;) {
      if (open_seats_.compare_exchange_weak(seat, seat - 1)) return seat;
    }
    if (Clock::now() > bedtime) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // Any wake-up starts a new spin: if this job is over by then, the next is likely near.
      if (!called()) wake_.wait(lock);
      --sleepers_;
    }
  }
  return 0;
}

void ThreadPool::work(int member) {
  const Job& job = *job_;
  for (;;) {
    const int64_t begin = next_item_.fetch_add(job.grain, std::memory_order_relaxed);
    if (begin >= job.items) return;
    job.run(job.closure, begin, std::min(begin + job.grain, job.items), member);
  }
}

}  // namespace ft::cpu
