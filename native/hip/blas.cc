// Matrix products through rocBLAS. It is column-major, so out = a b is computed as out' = b' a'.
#include "gpu/blas.h"

#include <algorithm>

#include "common/libraries.h"
#include "hip/libraries.h"
#include "hip/rocblas.h"

namespace ft::gpu {
namespace {

constexpr size_t kWorkspaceBytes = 128 << 20;

struct Api {
  // ROCm 6 has rocBLAS 4, and ROCm 7 has 5. Any other would bring a second runtime with it.
  Library library{{"rocBLAS",
                   "FLASHTRACE_ROCBLAS",
                   {"librocblas.so." + std::to_string(runtime_release().major - 2)},
                   kLibraryFolders,
                   "Matrix products on a GPU need it: install ROCm's rocblas package"}};

#define FT_IMPORT(name) rocblas::name* name = library.find<rocblas::name>("rocblas_" #name)
  FT_IMPORT(create_handle);
  FT_IMPORT(destroy_handle);
  FT_IMPORT(gemm_strided_batched_ex);
  FT_IMPORT(set_atomics_mode);
  FT_IMPORT(set_stream);
  FT_IMPORT(set_workspace);
  FT_IMPORT(status_to_string);
#undef FT_IMPORT

  void check(rocblas::Status status) const {
    if (status == rocblas::kSuccess || status == rocblas::kSlowForLackOfMemory) return;
    (void)hipGetLastError();
    throw Error(status == rocblas::kMemoryError ? "OUT_OF_MEMORY" : "DEVICE_ERROR",
                "rocBLAS failed in a matrix product: ", status_to_string(status));
  }
};

rocblas::Datatype type_of(DType dtype) {
  return dtype == DType::Float32   ? rocblas::kFloat32
         : dtype == DType::Float16 ? rocblas::kFloat16
                                   : rocblas::kBFloat16;
}

rocblas::Operation operation_on(const Operand& x) {
  return x.transposed ? rocblas::kTransposed : rocblas::kAsItIs;
}

}  // namespace

struct Blas::State {
  const Api api;
  std::shared_ptr<void> workspace;
  std::shared_ptr<rocblas::Session> handle;

  explicit State(Stream stream) {
    // Left to itself, rocBLAS allocates in the middle of a product, which a capture does not allow.
    void* memory;
    check(hipMalloc(&memory, kWorkspaceBytes), "allocating memory for rocBLAS");
    workspace.reset(memory, hipFree);
    rocblas::Handle made;
    api.check(api.create_handle(&made));
    handle.reset(made, api.destroy_handle);
    api.check(api.set_stream(made, stream));
    api.check(api.set_workspace(made, memory, kWorkspaceBytes));
    api.check(api.set_atomics_mode(made, rocblas::kNoAtomics));  // A split sum keeps its order.
  }
};

Blas::Blas() = default;
Blas::~Blas() = default;

void Blas::multiply(const Context& context, const FusedMatmul& kernel) {
  const int64_t batch = kernel.batch, m = kernel.m, n = kernel.n, k = kernel.k;
  if (batch == 0 || m == 0 || n == 0) return;
  if (context.batch_invariant) refuse_batch_invariance();
  require(kernel.activation == Activation::None, "no activation, since rocBLAS has none");
  if (!state_) state_ = std::make_unique<State>(context.stream);
  const Operand a = describe(context, kernel.a, batch, m, k);
  const Operand b = describe(context, kernel.b, batch, k, n);
  require(std::max({batch, m, n, k, a.pitch, b.pitch}) <= INT32_MAX,
          "matrix sizes and row strides below 2^31");
  // The product is added to the bias, so the sum is still rounded once.
  if (kernel.bias.data)
    copy<2>(context, {batch * m, n}, {kernel.out, {n, 1}}, {kernel.bias, {0, 1}});
  if (context.dry_run) return;

  const Api& api = state_->api;
  const float alpha = 1.f, beta = kernel.bias.data || kernel.adds ? 1.f : 0.f;
  const rocblas::Datatype given = type_of(kernel.a.dtype), made = type_of(kernel.out.dtype);
  // clang-format off
  api.check(api.gemm_strided_batched_ex(
      state_->handle.get(), operation_on(b), operation_on(a), n, m, k, &alpha,
      b.data, given, b.pitch, b.batch_stride,
      a.data, given, a.pitch, a.batch_stride, &beta,
      kernel.out.data, made, n, m * n,
      kernel.out.data, made, n, m * n,
      batch, rocblas::kFloat32, rocblas::kStandard, 0, 0));
  // clang-format on
}

}  // namespace ft::gpu

void ft::open_products_library() { gpu::Api(); }
