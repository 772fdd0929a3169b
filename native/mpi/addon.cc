// The shim between Node and the user's own MPI. lib/backend/world/mpi.ts types and documents it.
//
// Every MPI call runs on one thread, in the order given. So a sum can overlap the backward pass,
// and the caller can give up on a call that a missing rank will never let return.
#include <mpi.h>
#include <napi.h>

#include <climits>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "common/collective.h"

namespace ft {
namespace {

using Call = Napi::CallbackInfo;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length;
  MPI_Error_string(status, text, &length);
  throw Error("DISTRIBUTED", "MPI failed: ", text);
}

class Queue {
 public:
  Queue() {
    std::thread([this] {
      for (;;) next()();
    }).detach();
  }

  std::future<void> push(std::function<void()> call) {
    const std::lock_guard lock(mutex_);
    ready_.notify_one();
    return calls_.emplace_back(std::move(call)).get_future();
  }

 private:
  std::packaged_task<void()> next() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [&] { return !calls_.empty(); });
    auto call = std::move(calls_.front());
    calls_.pop_front();
    return call;
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::packaged_task<void()>> calls_;
};

struct Started {
  std::future<void> done;
  Napi::Reference<Napi::Uint8Array> in, out;
};

// Never destroyed, since a call that was given up on may still use it.
struct Shim {
  Queue queue;
  Seconds timeout;
  std::exception_ptr failure;   // After one, the ranks no longer agree on what comes next.
  std::vector<MPI_Comm> comms;  // Only the queue's thread touches these.
  enum { Fresh, Running, Ended } phase = Fresh;
  int rank = 0, size = 0;
  std::vector<int32_t> group_sizes;
  int32_t tickets = 0;
  std::map<int32_t, Started> started;

  void await(std::future<void> done, const char* doing) {
    if (failure) std::rethrow_exception(failure);
    try {
      if (done.wait_for(timeout) != std::future_status::ready) throw timed_out(doing, timeout);
      done.get();
    } catch (...) {
      failure = std::current_exception();
      throw;
    }
  }
};

Shim& shim() {
  static Shim& instance = *new Shim;
  return instance;
}

// MPI ends the process for a call that comes before its start or after its end.
void require_running() { require(shim().phase == Shim::Running, "MPI to be running"); }

double number(Napi::Value value, double least, double most, const char* expectation) {
  require(value.IsNumber(), expectation);
  const double given = value.As<Napi::Number>().DoubleValue();
  require(given >= least && given <= most, expectation);
  return given;
}

int32_t integer(Napi::Value value, int32_t most, const char* expectation) {
  const double given = number(value, 0, most, expectation);
  require(given == int32_t(given), expectation);
  return int32_t(given);
}

template <class Element>
Napi::TypedArrayOf<Element> typed_array(Napi::Value value, napi_typedarray_type type) {
  require(value.IsTypedArray() && value.As<Napi::TypedArray>().TypedArrayType() == type,
          "a typed array of the right type");
  return value.As<Napi::TypedArrayOf<Element>>();
}

Napi::Value init(const Call& call) {
  const Seconds timeout(number(call[0], 0, INT32_MAX, "a timeout in seconds"));
  require(shim().phase == Shim::Fresh, "MPI to start only once");
  shim().phase = Shim::Running;
  shim().timeout = timeout;
  const auto start = [] {
    int level;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level));
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(MPI_COMM_WORLD, &shim().rank));
    check(MPI_Comm_size(MPI_COMM_WORLD, &shim().size));
  };
  shim().await(shim().queue.push(start), "waiting for the other ranks to start");
  Napi::Object result = Napi::Object::New(call.Env());
  result.Set("rank", shim().rank);
  result.Set("size", shim().size);
  return result;
}

Napi::Value group(const Call& call) {
  require_running();
  const auto given = typed_array<int32_t>(call[0], napi_int32_array);
  const std::vector<int> ranks(given.Data(), given.Data() + given.ElementLength());
  const std::set<int> distinct(ranks.begin(), ranks.end());
  require(distinct.size() == ranks.size() && distinct.count(shim().rank) &&
              *distinct.begin() >= 0 && *distinct.rbegin() < shim().size,
          "distinct ranks of the world, with this one among them");
  const auto form = [ranks] {
    MPI_Group world, members;
    check(MPI_Comm_group(MPI_COMM_WORLD, &world));
    check(MPI_Group_incl(world, int(ranks.size()), ranks.data(), &members));
    check(MPI_Comm_create_group(MPI_COMM_WORLD, members, 0, &shim().comms.emplace_back()));
    check(MPI_Comm_set_errhandler(shim().comms.back(), MPI_ERRORS_RETURN));
    check(MPI_Group_free(&members));
    check(MPI_Group_free(&world));
  };
  shim().await(shim().queue.push(form), "forming a group of ranks");
  shim().group_sizes.push_back(int32_t(ranks.size()));
  return Napi::Number::New(call.Env(), double(shim().group_sizes.size() - 1));
}

void run(const Collective& collective) {
  const MPI_Comm comm = shim().comms[collective.group];
  const DType dtype = collective.in.dtype;
  const MPI_Datatype type = dtype == DType::Float32 ? MPI_FLOAT
                            : dtype == DType::Int32 ? MPI_INT32_T
                            : size_of(dtype) == 1   ? MPI_UINT8_T
                                                    : MPI_UINT16_T;
  void *const in = collective.in.data, *const out = collective.out.data;
  const int count = int(collective.count);
  if (collective.kind == CollectiveKind::AllGather)
    return check(MPI_Allgather(in, count, type, out, count, type, comm));
  if (collective.kind == CollectiveKind::AllToAll)
    return check(MPI_Alltoall(in, count, type, out, count, type, comm));
  if (collective.kind == CollectiveKind::ReduceScatter)
    return check(MPI_Reduce_scatter_block(in, out, count, type, MPI_SUM, comm));
  if (collective.kind == CollectiveKind::SendRecv)
    return check(MPI_Sendrecv(in, count, type, collective.to, 0, out, count, type, collective.from,
                              0, comm, MPI_STATUS_IGNORE));
  check(MPI_Allreduce(in, out, count, type, MPI_SUM, comm));
}

Napi::Value start(const Call& call) {
  require_running();
  const std::vector<int32_t>& sizes = shim().group_sizes;
  const auto kind = CollectiveKind(integer(call[0], int(CollectiveKind::SendRecv), "a collective"));
  const int32_t group = integer(call[1], int32_t(sizes.size()) - 1, "a group that exists");
  const int32_t ranks = integer(call[2], INT32_MAX, "a count of ranks");
  require(ranks == sizes[group], "a part for each rank of the group");
  const DType dtype = DType(integer(call[3], Choices<DType>::kCount - 1, "a dtype"));
  const bool sums = kind == CollectiveKind::AllReduce || kind == CollectiveKind::ReduceScatter;
  require(!sums || size_of(dtype) == 4, "float32 or int32 to sum");
  auto in = typed_array<uint8_t>(call[4], napi_uint8_array);
  auto out = typed_array<uint8_t>(call[5], napi_uint8_array);
  require(!in.ArrayBuffer().StrictEquals(out.ArrayBuffer()), "a result with memory of its own");
  const int32_t to = integer(call[6], ranks - 1, "a rank of the group to send to");
  const int32_t from = integer(call[7], ranks - 1, "a rank of the group to receive from");
  Collective collective{kind, group, ranks, {in.Data(), dtype}, {out.Data(), dtype}, 0,
                        to,   from,  true};
  const size_t part = in.ByteLength() / collective.parts_in();
  require(out.ByteLength() == part * collective.parts_out(), "a result of the matching size");
  collective.count = part / size_of(dtype);
  require(collective.count <= INT_MAX, "fewer than 2^31 elements from each rank");
  shim().started[++shim().tickets] = {shim().queue.push([collective] { run(collective); }),
                                      Napi::Persistent(in), Napi::Persistent(out)};
  return Napi::Number::New(call.Env(), shim().tickets);
}

Napi::Value wait(const Call& call) {
  const auto found = shim().started.find(integer(call[0], INT32_MAX, "a ticket from start"));
  require(found != shim().started.end(), "a ticket from start");
  shim().await(std::move(found->second.done), "waiting for a collective");
  shim().started.erase(found);
  return {};
}

Napi::Value finalize(const Call&) {
  require_running();
  shim().phase = Shim::Ended;
  if (!shim().failure)
    shim().await(shim().queue.push([] { check(MPI_Finalize()); }), "waiting for the others to end");
  return {};
}

template <Napi::Value (*kFunction)(const Call&)>
Napi::Value guarded(const Call& call) {
  try {
    return kFunction(call);
  } catch (const Error& failure) {
    Napi::Error error = Napi::Error::New(call.Env(), failure.what());
    error.Set("code", failure.code());
    throw error;
  }
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports.Set("init", Napi::Function::New(env, guarded<init>));
  exports.Set("group", Napi::Function::New(env, guarded<group>));
  exports.Set("start", Napi::Function::New(env, guarded<start>));
  exports.Set("wait", Napi::Function::New(env, guarded<wait>));
  exports.Set("finalize", Napi::Function::New(env, guarded<finalize>));
  return exports;
}

}  // namespace

NODE_API_MODULE(flashtrace_mpi, initialize)

}  // namespace ft
