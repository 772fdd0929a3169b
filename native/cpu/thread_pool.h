#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/context.h"

namespace ft::cpu {

// Workers for one calling thread, started when first needed. A job offers a number of slots, and
// the caller waits only for the workers that took one, never for one that is still waking up.
class ThreadPool {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads) : threads_(threads) {}
  ~ThreadPool();

  int threads() const { return threads_; }
  void run(const Job& job);

 private:
  void start_workers(int count);
  void serve();
  int claim_slot();
  void work(int member);

  const int threads_;
  std::vector<std::thread> workers_;
  const Job* job_ = nullptr;

  // Apart, so that workers that poll for a slot do not slow those that are claiming items.
  alignas(64) std::atomic<int64_t> next_item_{0};
  alignas(64) std::atomic<int> open_slots_{0};
  alignas(64) std::atomic<int> finished_{0};

  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Polls until `ready()`, for waits that are expected to be short. It yields now and then, since the
// thread that it waits for may need this CPU.
template <class Condition>
void spin_until(Condition ready) {
  for (unsigned polls = 1; !ready(); ++polls) {
    if (polls % 64 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace ft::cpu
