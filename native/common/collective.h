// What NCCL's and MPI's collectives have in common.
#pragma once

#include <chrono>
#include <future>
#include <string>
#include <thread>

#include "common/dtype.h"
#include "common/error.h"

namespace ft {

// A part is `count` elements. The larger of `in` and `out` holds one for each rank of the group.
struct Collective {
  CollectiveKind kind;
  int32_t group, ranks;
  Array in, out;
  int64_t count;
  int32_t to, from;  // SendRecv's two peers, by their places in the group.
  bool overlaps;     // It runs beside later work, until the next Wait.

  int64_t parts_in() const {
    return kind == CollectiveKind::ReduceScatter || kind == CollectiveKind::AllToAll ? ranks : 1;
  }
  int64_t parts_out() const {
    return kind == CollectiveKind::AllGather || kind == CollectiveKind::AllToAll ? ranks : 1;
  }
};

using Seconds = std::chrono::duration<double>;

inline Error timed_out(const std::string& doing, Seconds timeout) {
  return Error("DISTRIBUTED", "gave up after ", timeout.count(), " s of ", doing,
               ". Another rank has died, has not arrived, or runs other collectives. If it is only "
               "slow, raise the timeout");
}

// The libraries' blocking calls cannot be cancelled, so one that outlasts `timeout` is left to its
// thread. `call` must own all that it touches.
template <class Call>
auto within(Seconds timeout, const char* doing, Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  if (result.wait_for(timeout) != std::future_status::ready) throw timed_out(doing, timeout);
  return result.get();
}

// One GPU's communicators. Group 0 is the world.
class Groups {
 public:
  virtual ~Groups() = default;

  // Equal for two processes of one machine only if they use the same card.
  virtual std::string bus_id() = 0;
  virtual std::string make_id() = 0;
  virtual void join(const std::string& id, int rank, int size, Seconds timeout) = 0;
  // Every rank of the world calls it. Those of one `color` form a group, in the order of `key`.
  virtual int32_t split(int color, int key) = 0;
};

}  // namespace ft
