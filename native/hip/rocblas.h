// The little of rocBLAS that is called, so that the addon builds without its headers. Where those
// are installed, rocblas.cc holds all this to them.
#pragma once

#include "gpu/runtime.h"

namespace ft::rocblas {

struct Session;
using Handle = Session*;

enum Status { kSuccess = 0, kMemoryError = 5, kSlowForLackOfMemory = 7 };
enum Operation { kAsItIs = 111, kTransposed = 112 };
enum Datatype { kFloat16 = 150, kFloat32 = 151, kBFloat16 = 168 };
enum Algorithm { kStandard = 0 };
enum Atomics { kNoAtomics = 0 };

// Each is the type of the function with that name after "rocblas_".
using create_handle = Status(Handle*);
using destroy_handle = Status(Handle);
using set_atomics_mode = Status(Handle, Atomics);
using set_stream = Status(Handle, hipStream_t);
using set_workspace = Status(Handle, void* memory, size_t bytes);
using status_to_string = const char*(Status);

// d = alpha a b + beta c, in column-major matrices.
// clang-format off
using gemm_strided_batched_ex = Status(
    Handle, Operation on_a, Operation on_b, int32_t m, int32_t n, int32_t k, const void* alpha,
    const void* a, Datatype, int32_t a_pitch, int64_t a_batch_stride,
    const void* b, Datatype, int32_t b_pitch, int64_t b_batch_stride, const void* beta,
    const void* c, Datatype, int32_t c_pitch, int64_t c_batch_stride,
    void* d, Datatype, int32_t d_pitch, int64_t d_batch_stride,
    int32_t batch, Datatype of_sums, Algorithm, int32_t solution, uint32_t flags);
// clang-format on

}  // namespace ft::rocblas
