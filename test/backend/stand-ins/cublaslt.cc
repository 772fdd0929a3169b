// A cuBLASLt that offers no kernel with an epilogue, or for a batch of more than 65,535. It is
// linked to the real one, which has the rest.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

extern "C" {
int cublasLtMatmulDescGetAttribute(void*, int, void*, size_t, size_t*);
int cublasLtMatrixLayoutGetAttribute(void*, int, void*, size_t, size_t*);

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d,
                                   void* wishes, int count, void* results, int* found) {
  constexpr int kEpilogue = 7, kNoEpilogue = 1, kBatchCount = 5, kNotSupported = 15;
  uint32_t epilogue = 0, batch = 0;
  size_t written;
  cublasLtMatmulDescGetAttribute(operation, kEpilogue, &epilogue, sizeof(epilogue), &written);
  cublasLtMatrixLayoutGetAttribute(d, kBatchCount, &batch, sizeof(batch), &written);
  if (epilogue != kNoEpilogue || batch > 65535) return kNotSupported;
  const auto real = reinterpret_cast<decltype(&cublasLtMatmulAlgoGetHeuristic)>(
      dlsym(dlopen(REAL, RTLD_NOW), "cublasLtMatmulAlgoGetHeuristic"));
  return real(handle, operation, a, b, c, d, wishes, count, results, found);
}
}
