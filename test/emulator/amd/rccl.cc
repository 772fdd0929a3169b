// A stand-in for RCCL and NCCL among processes of one machine, whose messages are files in a
// folder.
//
// It ends the process where a documented rule is broken: the ranks of a communicator must make the
// same calls in the same order, with the same counts and types; a call's stream must be on the
// communicator's device; and sends and receives that depend on each other must be in one group. It
// refuses a capture, which is sound only if all ranks capture together.
//
// Like the real libraries, it blocks the host to connect at the first collective and at the first
// exchange with each peer, and otherwise waits for a missing rank on the stream, until it is
// aborted.
#include <immintrin.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <string>

#include "gpu/nccl.h"

using namespace ft::gpu::nccl;
using emulator::fail;
using std::string;
using std::to_string;

struct ft::gpu::nccl::Communicator {
  string prefix;  // Of its files.
  int rank, size, device = emulator::current_device(), splits = 0;
  std::map<string, int> sent, received;  // By channel and peer.
  std::set<string> connected;
  std::atomic<bool> aborted = false;

  string path(const string& channel, int from, int to, int number) const {
    return prefix + "-" + channel + "-" + to_string(from) + "-" + to_string(to) + "-" +
           to_string(number);
  }

  // `call` is what both sides must agree on.
  void post(const string& channel, int peer, const string& call, const string& bytes = "") {
    const string file = path(channel, rank, peer, sent[channel + to_string(peer)]++);
    std::ofstream(file + ".tmp", std::ios::binary) << call << '\n' << bytes;
    std::filesystem::rename(file + ".tmp", file);
  }

  // Gives nothing once aborted.
  string take(const string& channel, int peer, const string& call) {
    const string file = path(channel, peer, rank, received[channel + to_string(peer)]++);
    for (; access(file.c_str(), F_OK) != 0; usleep(500))
      if (aborted) return "";
    std::ifstream stream(file, std::ios::binary);
    string theirs;
    std::ostringstream bytes;
    std::getline(stream, theirs);
    bytes << stream.rdbuf();
    unlink(file.c_str());
    if (theirs != call)
      fail(("this rank calls " + call + " where another calls " + theirs).c_str());
    return bytes.str();
  }

  // What each rank's `part_for` gave for this one.
  template <class PartFor>
  std::vector<string> exchange(const string& channel, const string& call, PartFor part_for) {
    std::vector<string> parts;
    for (int peer = 0; peer < size; ++peer) post(channel, peer, call, part_for(peer));
    for (int peer = 0; peer < size; ++peer) parts.push_back(take(channel, peer, call));
    return parts;
  }

  // Blocks the host until those of `peers` that are new to `channel` have come too.
  Result connect(const string& channel, const std::set<int>& peers) {
    std::vector<int> fresh;
    for (const int peer : peers)
      if (connected.insert(channel + to_string(peer)).second) fresh.push_back(peer);
    for (const int peer : fresh) post("connect-" + channel, peer, "connect");
    for (const int peer : fresh) take("connect-" + channel, peer, "connect");
    return aborted ? Result(3) : kSuccess;
  }
};

namespace {

size_t bytes_of(size_t count, DataType type) {
  return count * (type == kUint8 ? 1 : type == kFloat16 || type == kBFloat16 ? 2 : 4);
}

string describe(const char* name, size_t count, DataType type) {
  return string(name) + " of " + to_string(count) + " elements of type " + to_string(type);
}

string copy_of(const void* data, size_t part, size_t bytes) {
  return string(static_cast<const char*>(data) + part * bytes, bytes);
}

void expect_usable(Comm comm, hipStream_t stream) {
  if (comm->aborted) fail("a call on a communicator that was aborted");
  if (stream->device != comm->device) fail("a collective on a stream of another device");
  if (stream->capture) fail("a collective was captured, which all ranks would have to do together");
}

template <class T, class Add>
void add_up(const std::vector<string>& parts, size_t count, void* out, Add add) {
  T* const sums = static_cast<T*>(out);
  for (size_t part = 0; part < parts.size(); ++part) {
    const T* const terms = reinterpret_cast<const T*>(parts[part].data());
    for (size_t i = 0; i < count; ++i) sums[i] = part ? add(sums[i], terms[i]) : terms[i];
  }
}

uint16_t add_float16(uint16_t a, uint16_t b) { return _cvtss_sh(_cvtsh_ss(a) + _cvtsh_ss(b), 0); }

uint16_t add_bfloat16(uint16_t a, uint16_t b) {
  const auto widen = [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); };
  const uint32_t sum = __builtin_bit_cast(uint32_t, widen(a) + widen(b));
  return (sum + 0x7fff + (sum >> 16 & 1)) >> 16;
}

void sum(const std::vector<string>& parts, size_t count, DataType type, void* out) {
  if (type == kFloat32) return add_up<float>(parts, count, out, std::plus());
  if (type == kInt32) return add_up<int32_t>(parts, count, out, std::plus());
  if (type == kUint8) return add_up<uint8_t>(parts, count, out, std::plus());
  add_up<uint16_t>(parts, count, out, type == kFloat16 ? add_float16 : add_bfloat16);
}

// Each rank sends every other `part_for` it, and `finish` gets what came.
template <class PartFor, class Finish>
Result collective(const string& call, Comm comm, hipStream_t stream, PartFor part_for,
                  Finish finish) {
  expect_usable(comm, stream);
  std::set<int> everyone;
  for (int peer = 0; peer < comm->size; ++peer) everyone.insert(peer);
  if (const Result result = comm->connect("all", everyone)) return result;
  stream->deferred->add([=] {
    const std::vector<string> parts = comm->exchange("all", call, part_for);
    if (!comm->aborted) finish(parts);
  });
  return kSuccess;
}

struct Transfer {
  bool sends;
  void* data;
  size_t count;
  DataType type;
  int peer;
  Comm comm;
  hipStream_t stream;

  void run() const {
    const string call = describe("a transfer", count, type);
    if (sends) return comm->post("pair", peer, call, copy_of(data, 0, bytes_of(count, type)));
    comm->take("pair", peer, call).copy(static_cast<char*>(data), string::npos);
  }
};

thread_local int group_depth = 0;
thread_local std::vector<Transfer> grouped;

Result add_transfer(const Transfer& transfer) {
  expect_usable(transfer.comm, transfer.stream);
  if (group_depth == 0) fail("a send or a receive outside a group, where it may block its match");
  if (transfer.peer < 0 || transfer.peer >= transfer.comm->size) fail("a peer that is no rank");
  grouped.push_back(transfer);
  return kSuccess;
}

}  // namespace

extern "C" {

// The id is the start of each file's path.
Result ncclGetUniqueId(UniqueId* id) {
  const string prefix = std::filesystem::temp_directory_path() / ("rccl-" + to_string(getpid()));
  if (prefix.size() >= sizeof(id->bytes)) fail("the temporary folder's path is too long");
  std::strcpy(id->bytes, prefix.c_str());
  return kSuccess;
}

Result ncclCommInitRank(Comm* made, int size, UniqueId id, int rank) {
  const Comm comm = *made = new Communicator{id.bytes, rank, size};
  const std::vector<string> devices = comm->exchange("init", "init of " + to_string(size),
                                                     [&](int) { return to_string(comm->device); });
  if (std::set(devices.begin(), devices.end()).size() < devices.size())
    fail("two ranks on one GPU");
  return kSuccess;
}

Result ncclCommSplit(Comm parent, int color, int key, Comm* made, Config*) {
  if (parent->device != emulator::current_device()) fail("a split with another device current");
  const string group = to_string(color) + " ";
  std::vector<int> keys;
  for (const string& given :
       parent->exchange("all", "split", [&](int) { return group + to_string(key); }))
    if (given.rfind(group, 0) == 0) keys.push_back(std::stoi(given.substr(group.size())));
  const int rank = std::count_if(keys.begin(), keys.end(), [&](int other) { return other < key; });
  const string prefix = parent->prefix + "." + to_string(parent->splits++) + "." + to_string(color);
  *made = new Communicator{prefix, rank, int(keys.size())};
  return kSuccess;
}

Result ncclCommCount(Comm comm, int* count) { return *count = comm->size, kSuccess; }
Result ncclCommAbort(Comm comm) { return comm->aborted = true, kSuccess; }
Result ncclCommGetAsyncError(Comm, Result* state) { return *state = kSuccess; }
const char* ncclGetErrorString(Result) { return "aborted"; }
const char* ncclGetLastError(Comm) { return ""; }

Result ncclAllReduce(const void* in, void* out, size_t count, DataType type, Reduction, Comm comm,
                     hipStream_t stream) {
  return collective(
      describe("an all-reduce", count, type), comm, stream,
      [=](int) { return copy_of(in, 0, bytes_of(count, type)); },
      [=](const auto& parts) { sum(parts, count, type, out); });
}

Result ncclReduceScatter(const void* in, void* out, size_t count, DataType type, Reduction,
                         Comm comm, hipStream_t stream) {
  return collective(
      describe("a reduce-scatter", count, type), comm, stream,
      [=](int peer) { return copy_of(in, peer, bytes_of(count, type)); },
      [=](const auto& parts) { sum(parts, count, type, out); });
}

Result ncclAllGather(const void* in, void* out, size_t count, DataType type, Comm comm,
                     hipStream_t stream) {
  return collective(
      describe("an all-gather", count, type), comm, stream,
      [=](int) { return copy_of(in, 0, bytes_of(count, type)); },
      [=](const auto& parts) {
        char* place = static_cast<char*>(out);
        for (const string& part : parts) place += part.copy(place, string::npos);
      });
}

Result ncclSend(const void* in, size_t count, DataType type, int peer, Comm comm,
                hipStream_t stream) {
  return add_transfer({true, const_cast<void*>(in), count, type, peer, comm, stream});
}

Result ncclRecv(void* out, size_t count, DataType type, int peer, Comm comm, hipStream_t stream) {
  return add_transfer({false, out, count, type, peer, comm, stream});
}

Result ncclGroupStart() { return ++group_depth, kSuccess; }

Result ncclGroupEnd() {
  if (--group_depth > 0 || grouped.empty()) return kSuccess;
  std::vector<Transfer> transfers = std::move(grouped);
  grouped.clear();
  std::set<int> peers;
  for (const Transfer& transfer : transfers) peers.insert(transfer.peer);
  if (const Result result = transfers[0].comm->connect("pair", peers)) return result;
  std::stable_partition(transfers.begin(), transfers.end(), [](auto& each) { return each.sends; });
  transfers[0].stream->deferred->add([=] {
    for (const Transfer& transfer : transfers) transfer.run();
  });
  return kSuccess;
}

}  // extern "C"
