// An NCCL for a world of one. Its sums do nothing, and it fails where the real one could hang: a sum
// of int32 waits for a peer until it is aborted, and a sum within a capture is refused.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

namespace {

constexpr int kSuccess = 0, kFailure = 3, kInt32 = 2;
std::atomic<bool> aborted;

struct UniqueId {
  char bytes[128];
};

bool is_capturing(void* stream) {
  int status = 0;
  reinterpret_cast<int (*)(void*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamIsCapturing"))(stream, &status);
  return status != 0;
}

}  // namespace

extern "C" {
int ncclGetUniqueId(UniqueId*) { return kSuccess; }
int ncclCommInitRank(void** comm, int, UniqueId, int) { return *comm = &aborted, kSuccess; }
int ncclCommCount(void*, int* count) { return *count = 1, kSuccess; }
int ncclCommAbort(void*) { return aborted = true, kSuccess; }
int ncclCommGetAsyncError(void*, int* state) { return *state = kSuccess; }
const char* ncclGetErrorString(int) { return "refused"; }
const char* ncclGetLastError(void*) { return ""; }

int ncclAllReduce(const void*, void*, size_t, int type, int, void*, void* stream) {
  while (type == kInt32 && !aborted) usleep(1000);
  return aborted || is_capturing(stream) ? kFailure : kSuccess;
}

void ncclCommSplit() {}
void ncclReduceScatter() {}
void ncclAllGather() {}
void ncclSend() {}
void ncclRecv() {}
void ncclGroupStart() {}
void ncclGroupEnd() {}
}
