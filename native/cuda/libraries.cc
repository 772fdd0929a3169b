#include "cuda/libraries.h"

#include <dlfcn.h>

#include <algorithm>

namespace ft::gpu {
namespace {

// The versions whose interfaces are known to agree in all that the addon calls.
constexpr int kOldestCuda = 12, kNewestCuda = 13;

}  // namespace

int newest_usable_cuda() {
  // The driver answers this without being started, even if it is too old for the addon's runtime.
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* const address = driver ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (!address || reinterpret_cast<int (*)(int*)>(address)(&version) != 0) return kNewestCuda;
  return std::max(version / 1000, kOldestCuda);
}

std::vector<std::string> usable_files(const std::string& library) {
  std::vector<std::string> files;
  for (int major = std::min(newest_usable_cuda(), kNewestCuda); major >= kOldestCuda; --major)
    files.push_back(library + ".so." + std::to_string(major));
  return files;
}

}  // namespace ft::gpu
