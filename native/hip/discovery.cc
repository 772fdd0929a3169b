#include <unistd.h>

#include <cstring>

#include "common/device.h"
#include "gpu/runtime.h"
#include "hip/libraries.h"

namespace ft {

gpu::Release gpu::runtime_release() {
  int version;
  check(hipRuntimeGetVersion(&version), "asking for its version");
  return {version / 10'000'000, version / 100'000 % 100};
}

std::string gpu::architecture_of(const Properties& properties) {
  // Features follow the name, as in gfx90a:sramecc+:xnack-. Code that names none runs with any.
  const std::string chip(properties.gcnArchName, std::strcspn(properties.gcnArchName, ":"));
  if (chip == "gfx90a" || chip == "gfx942" || chip == "gfx950") return chip;
  throw Error("NOT_SUPPORTED", "the ", properties.name, " is a ", chip,
              ", and the 'hip' backend needs a gfx90a (MI200), a gfx942 (MI300) or a "
              "gfx950 (MI350)");
}

int count_devices() {
  int count = 0;
  const hipError_t status = hipGetDeviceCount(&count);
  if (status != hipSuccess) {
    (void)hipGetLastError();
    if (access("/dev/kfd", F_OK) != 0) {
      throw Error(
          "NO_DEVICE",
          "no AMD GPU driver was found (/dev/kfd). Install amdgpu; in a container, pass the "
          "GPU in, as with docker run --device /dev/kfd --device /dev/dri");
    }
    throw Error("NO_DEVICE", "ROCm gave no GPU (", hipGetErrorString(status),
                "). Check rocminfo, HIP_VISIBLE_DEVICES, and that you are in the group 'render'");
  }
  // Before 6.2, destroying a graph freed what its launches in flight still read.
  const auto [major, minor] = gpu::runtime_release();
  if (major == 6 ? minor < 2 : major < 6)
    throw Error("NO_DEVICE", "this is ROCm ", major, ".", minor, ". Install 6.2 or later");
  return count;
}

}  // namespace ft
