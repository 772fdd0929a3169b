#pragma once

#include <memory>
#include <vector>

#include "common/collective.h"
#include "gpu/context.h"
#include "gpu/watchdog.h"

namespace ft::gpu {

// All of a device's collectives run on one stream of their own. That keeps their order across
// communicators, which NCCL needs, and lets a collective overlap the kernels that follow it.
//
// The communicators last as long as the process: destroying one waits for the other ranks.
class Collectives final : public Groups {
 public:
  Collectives(int ordinal, Stream compute) : ordinal_(ordinal), compute_(compute) {}

  std::string bus_id() override;
  std::string make_id() override;
  void join(const std::string& id, int rank, int size, Seconds timeout) override;
  int32_t split(int color, int key) override;

  void run(const Context& context, const Collective& collective);
  // How often `run` has been called, in dry runs too.
  int64_t calls() const { return calls_; }
  // Holds later kernels back until the collectives so far have ended.
  void wait();
  // On ROCm, a query of an event invalidates a capture in any other thread.
  std::unique_lock<std::mutex> pause_watchdog();
  void raise_failure();

 private:
  template <class Connect>
  int32_t add_group(const char* doing, Connect connect);
  void order(Stream first, Stream then);
  void enqueue(const Collective& collective, nccl::Comm comm);

  const int ordinal_;
  const Stream compute_;
  Stream stream_ = nullptr;
  Event handover_ = nullptr;
  int64_t calls_ = 0;
  bool under_way_ = false;
  Seconds timeout_{};
  std::vector<nccl::Comm> comms_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace ft::gpu
