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
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  const int slots = job.members - 1;
  start_workers(slots);
  job_ = &job;
  next_item_.store(0, std::memory_order_relaxed);
  finished_.store(0, std::memory_order_relaxed);
  open_slots_ = slots;
  if (const int sleeping = sleeping_) {
    const std::lock_guard lock(mutex_);
    for (int woken = 0; woken < std::min(slots, sleeping); ++woken) wake_.notify_one();
  }
  work(0);
  const int taken = slots - open_slots_.exchange(0);
  spin_until([&] { return finished_ == taken; });
}

void ThreadPool::start_workers(int count) {
  try {
    while (int(workers_.size()) < count) workers_.emplace_back([this] { serve(); });
  } catch (const std::system_error&) {
    // The process is at its limit of threads. A job needs none of its slots filled.
  }
}

void ThreadPool::serve() {
  while (const int slot = claim_slot()) {
    work(slot);
    ++finished_;
  }
}

// Waits for a slot and returns its number, from 1; or 0 when the pool is stopping.
int ThreadPool::claim_slot() {
  using Clock = std::chrono::steady_clock;
  const auto called = [this] { return open_slots_ > 0 || stopping_; };
  while (!stopping_) {
    const Clock::time_point spin_end = Clock::now() + kSpinTime;
    spin_until([&] { return called() || Clock::now() > spin_end; });
    for (int slot = open_slots_; slot > 0;) {
      if (open_slots_.compare_exchange_weak(slot, slot - 1)) return slot;
    }
    if (Clock::now() > spin_end) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      // Any wake-up starts a new spin: if this job is over by then, the next is likely near.
      if (!called()) wake_.wait(lock);
      --sleeping_;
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
