// rocBLAS's general product, as its reference defines it, with the numbers of rocblas-types.h.
#include <cstdint>

#include "hip/hip_runtime_api.h"

namespace {

enum Status { kSuccess = 0, kNotImplemented = 2, kInvalidSize = 4 };
enum Operation { kNone = 111, kTranspose = 112 };
enum Datatype { kF16 = 150, kF32 = 151, kBF16 = 168 };

struct Handle {
  hipStream_t stream;
};

// Column-major.
struct Matrices {
  const void* data;
  Datatype type;
  int64_t leading, stride;
  Operation operation = kNone;

  bool holds(int rows, int columns) const {
    return leading >= (operation == kNone ? rows : columns);
  }

  int64_t index(int batch, int row, int column) const {
    return batch * stride + (operation == kNone ? row + column * leading : column + row * leading);
  }

  double get(int batch, int row, int column) const {
    const int64_t at = index(batch, row, column);
    if (type == kF32) return static_cast<const float*>(data)[at];
    if (type == kF16) return float(static_cast<const _Float16*>(data)[at]);
    return __builtin_bit_cast(float, uint32_t(static_cast<const uint16_t*>(data)[at]) << 16);
  }

  void set(int batch, int row, int column, float value) const {
    void* const to = const_cast<void*>(data);
    const int64_t at = index(batch, row, column);
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    if (type == kF32) static_cast<float*>(to)[at] = value;
    if (type == kF16) static_cast<_Float16*>(to)[at] = value;
    if (type == kBF16)
      static_cast<uint16_t*>(to)[at] =
          value != value ? 0x7fc0 : (bits + 0x7fff + bits / 65536 % 2) >> 16;
  }
};

}  // namespace

extern "C" {

int rocblas_create_handle(void** handle) { return *handle = new Handle, kSuccess; }
int rocblas_destroy_handle(void* handle) { return delete static_cast<Handle*>(handle), kSuccess; }
int rocblas_set_atomics_mode(void*, int) { return kSuccess; }
int rocblas_set_workspace(void*, void*, size_t) { return kSuccess; }

int rocblas_set_stream(void* handle, hipStream_t stream) {
  return static_cast<Handle*>(handle)->stream = stream, kSuccess;
}

const char* rocblas_status_to_string(int status) {
  return status == kInvalidSize ? "rocblas_status_invalid_size" : "rocblas_status_not_implemented";
}

int rocblas_gemm_strided_batched_ex(void* handle, int trans_a, int trans_b, int m, int n, int k,
                                    const float* alpha, const void* a, int a_type, int lda,
                                    int64_t stride_a, const void* b, int b_type, int ldb,
                                    int64_t stride_b, const float* beta, const void* c, int c_type,
                                    int ldc, int64_t stride_c, void* d, int d_type, int ldd,
                                    int64_t stride_d, int batch_count, int compute_type, int, int,
                                    uint32_t) {
  const Matrices left{a, Datatype(a_type), lda, stride_a, Operation(trans_a)},
      right{b, Datatype(b_type), ldb, stride_b, Operation(trans_b)},
      addend{c, Datatype(c_type), ldc, stride_c}, result{d, Datatype(d_type), ldd, stride_d};
  if (!left.holds(m, k) || !right.holds(k, n) || !addend.holds(m, n) || !result.holds(m, n))
    return kInvalidSize;
  if (a_type != b_type || c_type != d_type || (c_type != a_type && c_type != kF32) ||
      compute_type != kF32)
    return kNotImplemented;

  static_cast<Handle*>(handle)->stream->queue([=, alpha = *alpha, beta = *beta] {
    for (int batch = 0; batch < batch_count; ++batch) {
      for (int j = 0; j < n; ++j) {
        for (int i = 0; i < m; ++i) {
          double sum = 0;
          for (int l = 0; l < k; ++l) sum += left.get(batch, i, l) * right.get(batch, l, j);
          result.set(batch, i, j, alpha * sum + (beta == 0 ? 0 : beta * addend.get(batch, i, j)));
        }
      }
    }
  });
  return kSuccess;
}
}
