#include "common/device.h"
#include "gpu/runtime.h"

namespace ft {

int count_devices() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  (void)cudaGetLastError();
  (void)cudaDriverGetVersion(&driver);
  if (driver == 0) {
    throw Error("NO_DEVICE",
                "no NVIDIA driver was found (libcuda.so.1). Install one; in a container, pass the "
                "GPU in, as with docker run --gpus all");
  }
  if (status == cudaErrorInsufficientDriver) {
    throw Error("NO_DEVICE", "the NVIDIA driver supports CUDA ", driver / 1000, ".",
                driver % 1000 / 10, ", and this addon was built with CUDA ", CUDART_VERSION / 1000,
                ". Update the driver, or build again with an older toolkit");
  }
  throw Error("NO_DEVICE", "the NVIDIA driver gave no GPU (", cudaGetErrorString(status),
              "). Check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

}  // namespace ft
