#include "gpu/collectives.h"

#include <cstring>
#include <utility>

namespace ft::gpu {
namespace {

// In the order of DType.
constexpr nccl::DataType kDataTypes[Choices<DType>::kCount] = {
    nccl::kFloat32, nccl::kFloat16, nccl::kBFloat16, nccl::kInt32,
    nccl::kUint8,   nccl::kUint8,   nccl::kUint8,    nccl::kUint8};

}  // namespace

std::string Collectives::bus_id() {
  char id[32];
  check(GPU(DeviceGetPCIBusId)(id, sizeof(id), ordinal_), "naming the device");
  return id;
}

std::string Collectives::make_id() {
  nccl::UniqueId id;
  nccl::check(nccl::api().GetUniqueId(&id), "making an id");
  return {id.bytes, sizeof(id.bytes)};
}

template <class Connect>
int32_t Collectives::add_group(const char* doing, Connect connect) {
  comms_.push_back(within(timeout_, doing, [ordinal = ordinal_, doing, connect] {
    check(GPU(SetDevice)(ordinal), "selecting the device");
    nccl::Comm comm;
    nccl::check(connect(&comm), doing);
    return comm;
  }));
  if (!watchdog_) watchdog_ = std::make_unique<Watchdog>(ordinal_, timeout_);
  watchdog_->watch(comms_.back());
  return int32_t(comms_.size()) - 1;
}

void Collectives::join(const std::string& bytes, int rank, int size, Seconds timeout) {
  nccl::UniqueId id;
  require(comms_.empty() && bytes.size() == sizeof(id), "one id, from make_id");
  std::memcpy(&id, bytes.data(), sizeof(id));
  timeout_ = timeout;

  // The highest priority, so that a collective does not queue behind a kernel's waiting blocks.
  int lowest, highest;
  check(GPU(DeviceGetStreamPriorityRange)(&lowest, &highest), "asking for stream priorities");
  check(GPU(StreamCreateWithPriority)(&stream_, GPU(StreamNonBlocking), highest),
        "creating a stream");
  check(GPU(EventCreateWithFlags)(&handover_, GPU(EventDisableTiming)), "creating an event");
  add_group("joining the other ranks",
            [=](nccl::Comm* comm) { return nccl::api().CommInitRank(comm, size, id, rank); });
}

int32_t Collectives::split(int color, int key) {
  require(!comms_.empty(), "a world to split");
  // A split may not overlap the world's collectives.
  check(GPU(StreamSynchronize)(compute_), "running kernels");
  check(GPU(StreamSynchronize)(stream_), "running collectives");
  raise_failure();
  return add_group("forming a group of ranks", [=, world = comms_[0]](nccl::Comm* comm) {
    return nccl::api().CommSplit(world, color, key, comm, nullptr);
  });
}

void Collectives::run(const Context& context, const Collective& collective) {
  require(size_t(collective.group) < comms_.size(), "a group that exists");
  raise_failure();
  const nccl::Comm comm = comms_[collective.group];
  int ranks;
  nccl::check(nccl::api().CommCount(comm, &ranks), "counting a group");
  require(ranks == collective.ranks, "a part for each rank of the group");
  calls_ += 1;
  if (context.dry_run) return;

  if (collective.kind != CollectiveKind::Wait) {
    order(compute_, stream_);
    under_way_ = true;
    watchdog_->expect_return([&] { enqueue(collective, comm); });
    watchdog_->expect_progress(stream_);
  }
  if (!collective.overlaps) wait();
}

void Collectives::wait() {
  if (std::exchange(under_way_, false)) order(stream_, compute_);
}

std::unique_lock<std::mutex> Collectives::pause_watchdog() {
  return watchdog_ ? watchdog_->pause() : std::unique_lock<std::mutex>();
}

void Collectives::raise_failure() {
  if (watchdog_) watchdog_->raise_failure();
}

void Collectives::order(Stream first, Stream then) {
  check(GPU(EventRecord)(handover_, first), "recording an event");
  check(GPU(StreamWaitEvent)(then, handover_, 0), "ordering two streams");
}

void Collectives::enqueue(const Collective& collective, nccl::Comm comm) {
  const nccl::Api& api = nccl::api();
  const auto check = [](nccl::Result result) { nccl::check(result, "starting a collective"); };
  const nccl::DataType type = kDataTypes[int(collective.in.dtype)];
  char* const in = static_cast<char*>(collective.in.data);
  char* const out = static_cast<char*>(collective.out.data);
  const size_t count = collective.count, bytes = count * size_of(collective.in.dtype);
  switch (collective.kind) {
    case CollectiveKind::AllGather:
      return check(api.AllGather(in, out, count, type, comm, stream_));
    case CollectiveKind::ReduceScatter:
      return check(api.ReduceScatter(in, out, count, type, nccl::kSum, comm, stream_));
    case CollectiveKind::AllToAll:
      check(api.GroupStart());
      for (int peer = 0; peer < collective.ranks; ++peer) {
        check(api.Send(in + peer * bytes, count, type, peer, comm, stream_));
        check(api.Recv(out + peer * bytes, count, type, peer, comm, stream_));
      }
      return check(api.GroupEnd());
    case CollectiveKind::SendRecv:
      check(api.GroupStart());
      check(api.Send(in, count, type, collective.to, comm, stream_));
      check(api.Recv(out, count, type, collective.from, comm, stream_));
      return check(api.GroupEnd());
    default:
      return check(api.AllReduce(in, out, count, type, nccl::kSum, comm, stream_));
  }
}

}  // namespace ft::gpu
