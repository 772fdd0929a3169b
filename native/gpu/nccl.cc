#include "gpu/nccl.h"

#include "common/libraries.h"
#include "gpu/library.h"
#ifndef __HIP_PLATFORM_AMD__
#include "cuda/libraries.h"
#endif

namespace ft::gpu::nccl {
namespace {

Library::Search search() {
#ifdef __HIP_PLATFORM_AMD__
  return {"RCCL",
          "FLASHTRACE_RCCL",
          {"librccl.so.1"},
          {"$ROCM_PATH/lib", "/opt/rocm/lib", "$CONDA_PREFIX/lib"},
          "Install ROCm's rccl package"};
#else
  return {"NCCL",
          "FLASHTRACE_NCCL",
          {"libnccl.so.2"},
          kLibraryFolders,
          "Install NCCL 2.18 or later, for instance with \"pip install nvidia-nccl-cu12\""};
#endif
}

}  // namespace

const Api& api() {
  static const Api loaded = [] {
    const Library library(search());
#define FT_FIND(name, type) library.find<name>("nccl" #name),
    return Api{FT_NCCL_FUNCTIONS(FT_FIND)};
#undef FT_FIND
  }();
  return loaded;
}

void check(Result result, const char* doing) {
  if (result == kSuccess) return;
  throw Error("DISTRIBUTED", search().name, " failed while ", doing, ": ",
              api().GetErrorString(result), ". ", api().GetLastError(nullptr));
}

}  // namespace ft::gpu::nccl

void ft::open_collectives_library() { gpu::nccl::api(); }
