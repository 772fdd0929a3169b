// Fails the build if rocblas.h disagrees with the installed header.
#if __has_include(<rocblas/rocblas.h>)
#include "hip/rocblas.h"

#include <rocblas/rocblas.h>

#include <type_traits>

namespace ft::rocblas {
namespace {

// What a type is to a call: an enum is a number, and a pointer an address.
template <class T>
using Passed =
    std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_pointer_v<T>, void*, T>>;

template <class Result, class... Parameters>
auto as_called(Result (*)(Parameters...)) -> Passed<Result> (*)(Passed<Parameters>...);

template <class Ours, class Theirs>
constexpr bool kAgree = std::is_same_v<decltype(as_called(std::declval<Ours*>())),
                                       decltype(as_called(std::declval<Theirs*>()))>;

#define FT_CHECK_FUNCTION(name) static_assert(kAgree<name, decltype(rocblas_##name)>)
FT_CHECK_FUNCTION(create_handle);
FT_CHECK_FUNCTION(destroy_handle);
FT_CHECK_FUNCTION(set_atomics_mode);
FT_CHECK_FUNCTION(set_stream);
FT_CHECK_FUNCTION(set_workspace);
FT_CHECK_FUNCTION(status_to_string);
FT_CHECK_FUNCTION(gemm_strided_batched_ex);

#define FT_CHECK_VALUE(ours, theirs) static_assert(int(ours) == int(rocblas_##theirs))
FT_CHECK_VALUE(kSuccess, status_success);
FT_CHECK_VALUE(kMemoryError, status_memory_error);
FT_CHECK_VALUE(kSlowForLackOfMemory, status_perf_degraded);
FT_CHECK_VALUE(kAsItIs, operation_none);
FT_CHECK_VALUE(kTransposed, operation_transpose);
FT_CHECK_VALUE(kFloat16, datatype_f16_r);
FT_CHECK_VALUE(kFloat32, datatype_f32_r);
FT_CHECK_VALUE(kBFloat16, datatype_bf16_r);
FT_CHECK_VALUE(kStandard, gemm_algo_standard);
FT_CHECK_VALUE(kNoAtomics, atomics_not_allowed);

}  // namespace
}  // namespace ft::rocblas
#endif
