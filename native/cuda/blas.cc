// Matrix products through cuBLASLt. It is column-major, so out = a b is computed as out' = b' a'.
#include "gpu/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/libraries.h"
#include "cuda/libraries.h"

namespace ft::gpu {
namespace {

constexpr size_t kWorkspaceLimit = 32 << 20, kPlanLimit = 4096;
// Many of the library's kernels put the batch in a grid's third dim.
constexpr int64_t kBatchLimit = 65535;
// For batch invariance, any count of rows sums as the kernel that is best for this many does.
constexpr int64_t kInvariantRows = 512;
// The library's number for its family of wgmma kernels.
constexpr int32_t kWgmmaFamily = 66;
// Scales for every 128 terms came with 12.9, so older headers have no names for these.
constexpr size_t kBlockScalesVersion = 120900;
constexpr int32_t kScaleModeOfA = 31, kScaleModeOfB = 32, kScalesByLine = 4, kScalesBySquare = 5;

struct Api {
  Library library{{"cuBLASLt", "FLASHTRACE_CUBLASLT", usable_files("libcublasLt"), kLibraryFolders,
                   "Matrix products on a GPU need it: " + kToolkitRemedy}};

#define FT_IMPORT(name) \
  decltype(cublasLt##name)* name = library.find<decltype(cublasLt##name)>("cublasLt" #name)
  FT_IMPORT(Create);
  FT_IMPORT(Destroy);
  FT_IMPORT(GetStatusString);
  FT_IMPORT(Matmul);
  FT_IMPORT(MatmulAlgoCheck);
  FT_IMPORT(MatmulAlgoConfigGetAttribute);
  FT_IMPORT(MatmulAlgoGetHeuristic);
  FT_IMPORT(MatmulDescInit_internal);
  FT_IMPORT(MatmulDescSetAttribute);
  FT_IMPORT(MatmulPreferenceInit_internal);
  FT_IMPORT(MatmulPreferenceSetAttribute);
  FT_IMPORT(MatrixLayoutInit_internal);
  FT_IMPORT(MatrixLayoutSetAttribute);
#undef FT_IMPORT

  void check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    (void)cudaGetLastError();
    throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? "OUT_OF_MEMORY" : "DEVICE_ERROR",
                "cuBLASLt failed in a matrix product: ", GetStatusString(status));
  }

  template <class Setter, class Object, class Attribute, class Value>
  void set(Setter setter, Object& object, Attribute attribute, Value value) const {
    check(setter(&object, attribute, &value, sizeof(value)));
  }
};

// Capped at 16, the most that any kernel wants, so that the choice does not vary with the address.
uint32_t alignment_of(const void* data) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) | 16;
  return uint32_t(address & -address);
}

cudaDataType type_of(DType dtype) {
  if (dtype == DType::Float8) return CUDA_R_8F_E4M3;
  return dtype == DType::Float32 ? CUDA_R_32F : dtype == DType::Float16 ? CUDA_R_16F : CUDA_R_16BF;
}

// Each of these is a bit or two of its own, and the named combinations are their unions.
uint32_t epilogue_of(const FusedMatmul& kernel) {
  const uint32_t activation = kernel.activation == Activation::None ? 0
                              : kernel.activation == Activation::Relu
                                  ? uint32_t(CUBLASLT_EPILOGUE_RELU)
                              : kernel.before.data ? uint32_t(CUBLASLT_EPILOGUE_GELU_AUX)
                                                   : uint32_t(CUBLASLT_EPILOGUE_GELU);
  static_assert((CUBLASLT_EPILOGUE_GELU_AUX | CUBLASLT_EPILOGUE_BIAS) ==
                CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
  const uint32_t epilogue = activation | (kernel.bias.data ? CUBLASLT_EPILOGUE_BIAS : 0);
  return epilogue ? epilogue : uint32_t(CUBLASLT_EPILOGUE_DEFAULT);
}

// The library refuses a description that is smaller than its own, which has grown since CUDA 12.1.
static_assert(sizeof(cublasLtMatmulDescOpaque_t) >= 256, "cublasLt.h is too old");

struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  cublasLtMatmulHeuristicResult_t choice;
  bool found;
};

// out = function(x, y), over the product's [batch * m, n] elements. With no `y` it takes 0.
void apply(const Context& context, const Matmul& product, ScalarFunction function, const Array& x,
           const Array& y = {}, int64_t y_pitch = 0) {
  const int64_t rows = product.batch * product.m, n = product.n;
  run(context, Pointwise{function,
                         false,
                         2,
                         {rows, n},
                         {product.out, {n, 1}},
                         {{x, {n, 1}}, {y, {y_pitch, 1}}},
                         {}});
}

// For where the library has no kernel, as for some epilogues before Ampere. It takes one part off
// the product, and does that in a kernel of its own.
void multiply_in_steps(Blas& blas, const Context& context, const FusedMatmul& kernel) {
  FusedMatmul rest = kernel;
  if (kernel.activation != Activation::None) {
    if (kernel.before.data) rest.out = kernel.before;
    rest.activation = Activation::None;
    rest.before = {};
    blas.multiply(context, rest);
    const bool is_relu = kernel.activation == Activation::Relu;
    apply(context, kernel, is_relu ? ScalarFunction::maximum : ScalarFunction::geluTanh, rest.out);
  } else if (kernel.bias.data) {
    rest.bias = {};
    blas.multiply(context, rest);
    apply(context, kernel, ScalarFunction::add, kernel.out, kernel.bias);
  } else if (kernel.out.dtype != kernel.a.dtype && !kernel.a_scales) {
    const int64_t bytes = kernel.batch * kernel.m * kernel.n * size_of(kernel.a.dtype);
    rest.out = {context.scratch.take<char>(bytes), kernel.a.dtype};
    rest.adds = false;
    blas.multiply(context, rest);
    if (kernel.adds)
      return apply(context, kernel, ScalarFunction::add, rest.out, kernel.out, kernel.n);
    apply(context, kernel, ScalarFunction::copy, rest.out);
  } else {
    throw Error("DEVICE_ERROR", "cuBLASLt has no kernel for a product of ", kernel.m, " by ",
                kernel.k, " by ", kernel.n, " on this GPU");
  }
}

// The first operand in one layout, so that where its rows lie cannot change the kernel.
Operand dense_rows(const Context& context, const Matmul& kernel) {
  const Operand a = describe(context, kernel.a, kernel.batch, kernel.m, kernel.k);
  if (!a.transposed && a.pitch == kernel.k && alignment_of(a.data) == 16) return a;
  return pack(context, kernel.a, kernel.batch, kernel.m, kernel.k);
}

void multiply_in_parts(Blas& blas, const Context& context, const FusedMatmul& kernel) {
  for (int64_t first = 0; first < kernel.batch; first += kBatchLimit) {
    const auto advance = [&](Array& x, int64_t stride) {
      x.data = static_cast<char*>(x.data) + first * stride * size_of(x.dtype);
    };
    FusedMatmul part = kernel;
    part.batch = std::min(kBatchLimit, kernel.batch - first);
    advance(part.a, kernel.a.strides[0]);
    advance(part.b, kernel.b.strides[0]);
    advance(part.out, kernel.m * kernel.n);
    blas.multiply(context, part);
  }
}

}  // namespace

struct Blas::State {
  const Api api;
  cublasLtHandle_t handle;
  std::map<std::array<int64_t, 18>, Plan> plans;

  State() { api.check(api.Create(&handle)); }
  ~State() { api.Destroy(handle); }

  // A plan serves many addresses, so each launch sets these again.
  void point(Plan& plan, const FusedMatmul& kernel) const {
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            kernel.bias.data);
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
            kernel.before.data);
    if (!kernel.a_scales) return;
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            kernel.b_scales);
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
            kernel.a_scales);
  }

  void describe_scales(Plan& plan, const FusedMatmul& kernel) const {
    if (api.library.find<size_t()>("cublasLtGetVersion")() < kBlockScalesVersion)
      throw Error("MISSING_LIBRARY", "Products in float8 need cuBLASLt 12.9 or later");
    for (const int32_t mode : {kScaleModeOfA, kScaleModeOfB}) {
      const bool has_squares = kernel.a_has_squares == (mode == kScaleModeOfB);
      api.set(api.MatmulDescSetAttribute, plan.operation, cublasLtMatmulDescAttributes_t(mode),
              has_squares ? kScalesBySquare : kScalesByLine);
    }
  }

  // With no choice of a kernel yet.
  Plan describe_plan(const FusedMatmul& kernel, const Operand& a, const Operand& b) const {
    const auto lay_out = [&](cublasLtMatrixLayoutOpaque_t& layout, DType dtype, const Operand& x,
                             int64_t rows, int64_t columns) {
      if (x.transposed) std::swap(rows, columns);
      api.check(api.MatrixLayoutInit_internal(&layout, sizeof(layout), type_of(dtype), columns,
                                              rows, x.pitch));
      api.set(api.MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
              int32_t(kernel.batch));
      api.set(api.MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
              x.batch_stride);
    };
    Plan plan;
    lay_out(plan.a, kernel.a.dtype, a, kernel.m, kernel.k);
    lay_out(plan.b, kernel.b.dtype, b, kernel.k, kernel.n);
    lay_out(plan.out, kernel.out.dtype,
            {nullptr, false, kernel.n, kernel.batch > 1 ? kernel.m * kernel.n : 0}, kernel.m,
            kernel.n);

    // True float32: no TF32.
    api.check(api.MatmulDescInit_internal(&plan.operation, sizeof(plan.operation),
                                          CUBLAS_COMPUTE_32F, CUDA_R_32F));
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_TRANSA,
            b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_TRANSB,
            a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
            epilogue_of(kernel));
    if (kernel.before.data) {
      api.set(api.MatmulDescSetAttribute, plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
              kernel.n);
    }
    if (kernel.a_scales) describe_scales(plan, kernel);
    point(plan, kernel);
    return plan;
  }

  Plan make_plan(const FusedMatmul& kernel, const Operand& a, const Operand& b,
                 bool may_split) const {
    Plan plan = describe_plan(kernel, a, b);
    cublasLtMatmulPreferenceOpaque_t preferences;
    api.check(api.MatmulPreferenceInit_internal(&preferences, sizeof(preferences)));
    const auto prefer = [&](auto attribute, auto value) {
      api.set(api.MatmulPreferenceSetAttribute, preferences, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(kWorkspaceLimit));
    // A split sum is combined in float, in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t(may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                              : CUBLASLT_REDUCTION_SCHEME_NONE));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(b.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(a.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(kernel.out.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(kernel.out.data));
    int found = 0;
    const cublasStatus_t status =
        api.MatmulAlgoGetHeuristic(handle, &plan.operation, &plan.b, &plan.a, &plan.out, &plan.out,
                                   &preferences, 1, &plan.choice, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) api.check(status);
    plan.found = status == CUBLAS_STATUS_SUCCESS && found > 0;
    return plan;
  }

  // Whatever its tiles, such a kernel adds 16 terms at a time to one accumulator, first to last.
  bool is_plain_wgmma(const Plan& plan) const {
    const auto setting = [&](cublasLtMatmulAlgoConfigAttributes_t which) {
      int32_t value;
      api.check(api.MatmulAlgoConfigGetAttribute(&plan.choice.algo, which, &value, sizeof(value),
                                                 nullptr));
      return value;
    };
    return plan.found && setting(CUBLASLT_ALGO_CONFIG_ID) == kWgmmaFamily &&
           setting(CUBLASLT_ALGO_CONFIG_SPLITK_NUM) == 1;
  }

  // One kernel that splits no sum adds each row's terms in one order, however many rows there are.
  Plan make_invariant_plan(const Context& context, const FusedMatmul& kernel, const Operand& a,
                           const Operand& b) const {
    FusedMatmul usual = kernel;
    usual.batch = 1, usual.m = kInvariantRows;
    const Plan model = make_plan(usual, a, b, false);
    if (context.capability == 90 && is_plain_wgmma(model)) {
      const Plan own = make_plan(kernel, a, b, false);
      if (is_plain_wgmma(own)) return own;
    }
    Plan plan = describe_plan(kernel, a, b);
    plan.found = model.found && api.MatmulAlgoCheck(handle, &plan.operation, &plan.b, &plan.a,
                                                    &plan.out, &plan.out, &model.choice.algo,
                                                    &plan.choice) == CUBLAS_STATUS_SUCCESS;
    plan.choice.algo = model.choice.algo;
    return plan;
  }

  Plan& plan_for(const Context& context, const FusedMatmul& kernel, const Operand& a,
                 const Operand& b) {
    const bool invariant = context.batch_invariant;
    const std::array<int64_t, 18> key{int64_t(kernel.a.dtype),
                                      int64_t(kernel.out.dtype),
                                      kernel.batch,
                                      kernel.m,
                                      kernel.n,
                                      kernel.k,
                                      epilogue_of(kernel),
                                      a.transposed,
                                      a.pitch,
                                      a.batch_stride,
                                      alignment_of(a.data),
                                      b.transposed,
                                      b.pitch,
                                      b.batch_stride,
                                      alignment_of(b.data),
                                      alignment_of(kernel.out.data),
                                      kernel.a_has_squares,
                                      invariant};
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    if (plans.size() == kPlanLimit) plans.clear();
    return plans
        .emplace(key, invariant ? make_invariant_plan(context, kernel, a, b)
                                : make_plan(kernel, a, b, true))
        .first->second;
  }
};

Blas::Blas() = default;
Blas::~Blas() = default;

void Blas::multiply(const Context& context, const FusedMatmul& given) {
  FusedMatmul kernel = given;
  if (kernel.batch == 0 || kernel.m == 0 || kernel.n == 0) return;
  if (kernel.batch > kBatchLimit) return multiply_in_parts(*this, context, kernel);
  require(std::max({kernel.m, kernel.n, kernel.k}) <= INT32_MAX, "matrix sizes below 2^31");
  require(!kernel.before.data ||
              (kernel.batch == 1 && kernel.n % 8 == 0 && alignment_of(kernel.before.data) == 16),
          "one matrix of aligned rows, to keep an activation's input");
  if (!state_) state_ = std::make_unique<State>();
  if (alignment_of(kernel.bias.data) < 16) {
    kernel.bias.data = context.scratch.take<char>(kernel.n * size_of(kernel.bias.dtype));
    copy<1>(context, {kernel.n}, {kernel.bias, {1}}, {given.bias, {1}});
  }
  const Operand a = context.batch_invariant
                        ? dense_rows(context, kernel)
                        : describe(context, kernel.a, kernel.batch, kernel.m, kernel.k);
  const Operand b = describe(context, kernel.b, kernel.batch, kernel.k, kernel.n);
  Plan& plan = state_->plan_for(context, kernel, a, b);
  if (!plan.found) return multiply_in_steps(*this, context, kernel);
  const size_t workspace_bytes = plan.choice.workspaceSize;
  void* workspace = workspace_bytes ? context.scratch.take<char>(workspace_bytes) : nullptr;
  if (context.dry_run) return;

  const Api& api = state_->api;
  const float alpha = 1.f, beta = kernel.adds ? 1.f : 0.f;
  state_->point(plan, kernel);
  api.check(api.Matmul(state_->handle, &plan.operation, &alpha, b.data, &plan.b, a.data, &plan.a,
                       &beta, kernel.out.data, &plan.out, kernel.out.data, &plan.out,
                       &plan.choice.algo, workspace, workspace_bytes, context.stream));
}

}  // namespace ft::gpu

void ft::open_products_library() { gpu::Api(); }
