#pragma once

#include <unordered_map>

#include "common/device.h"
#include "gpu/context.h"

namespace ft::gpu {

// What one device knows of its kernels' code. A module stays loaded as long as the device.
class Modules {
 public:
  Modules() = default;
  Modules(const Modules&) = delete;
  ~Modules();

  std::vector<LoadedKernel> load(const std::string& image, const std::vector<std::string>& entries);
  // With `whole`, the kernel's only parameter is that struct, which the driver places.
  void launch(const Context& context, const Generated& kernel, const void* whole = nullptr,
              Start start = Start::InOrder);

  // For a kernel that was built ahead of time. Asking the runtime each time would slow each launch.
  void reserve_shared(const void* kernel, size_t bytes);

 private:
  struct Function {
    void* handle;
    int most_threads;
    uint32_t reserved_bytes = kDefaultSharedBytes;
  };

  // Throws if the block is too large for it.
  Function& function_of(const Generated& kernel);

  std::vector<void*> modules_;
  std::vector<Function> functions_;
  std::unordered_map<const void*, size_t> reserved_;
};

}  // namespace ft::gpu
