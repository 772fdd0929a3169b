// The part of NCCL's interface that we call, which is RCCL's too. It is written out so that the
// addon builds without either; test/distributed/nccl-header.cc holds it to the real header.
#pragma once

#include "gpu/runtime.h"

namespace ft::gpu::nccl {

using Comm = struct Communicator*;
struct Config;

struct UniqueId {
  char bytes[128];
};

enum Result : int { kSuccess = 0, kInProgress = 7 };
enum DataType : int { kUint8 = 1, kInt32 = 2, kFloat16 = 6, kFloat32 = 7, kBFloat16 = 9 };
enum Reduction : int { kSum = 0 };

#define FT_NCCL_FUNCTIONS(X)                                                              \
  X(GetUniqueId, Result(UniqueId*))                                                       \
  X(CommInitRank, Result(Comm*, int, UniqueId, int))                                      \
  X(CommSplit, Result(Comm, int, int, Comm*, Config*))                                    \
  X(CommCount, Result(Comm, int*))                                                        \
  X(CommAbort, Result(Comm))                                                              \
  X(CommGetAsyncError, Result(Comm, Result*))                                             \
  X(GetErrorString, const char*(Result))                                                  \
  X(GetLastError, const char*(Comm))                                                      \
  X(AllReduce, Result(const void*, void*, size_t, DataType, Reduction, Comm, Stream))     \
  X(ReduceScatter, Result(const void*, void*, size_t, DataType, Reduction, Comm, Stream)) \
  X(AllGather, Result(const void*, void*, size_t, DataType, Comm, Stream))                \
  X(Send, Result(const void*, size_t, DataType, int, Comm, Stream))                       \
  X(Recv, Result(void*, size_t, DataType, int, Comm, Stream))                             \
  X(GroupStart, Result())                                                                 \
  X(GroupEnd, Result())

#define FT_DECLARE_TYPE(name, type) using name = type;
FT_NCCL_FUNCTIONS(FT_DECLARE_TYPE)
#undef FT_DECLARE_TYPE

struct Api {
#define FT_DECLARE_ENTRY(name, type) nccl::name* name;
  FT_NCCL_FUNCTIONS(FT_DECLARE_ENTRY)
#undef FT_DECLARE_ENTRY
};

// Opens the library at first use.
const Api& api();
void check(Result result, const char* doing);

}  // namespace ft::gpu::nccl
