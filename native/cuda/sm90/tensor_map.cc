#include "cuda/sm90/tensor_map.h"

#include "cuda/driver.h"

namespace ft::sm90 {
namespace {

constexpr int kElementBytes = 2;

// The stride of a dim of size 1 is never used, but must still be a legal one.
cuuint64_t stride_bytes(int64_t stride, int size) {
  return size == 1 ? 16 : stride * kElementBytes;
}

CUtensorMap encode(const AttentionProblem& problem, const HeadTensor& tensor, int positions,
                   int heads, int dims, int rows) {
  const cuuint64_t early = problem.is_ragged() ? positions : 0,
                   pitch = stride_bytes(tensor.position_stride, positions);
  const cuuint64_t sizes[] = {cuuint64_t(dims), cuuint64_t(positions), cuuint64_t(heads),
                              cuuint64_t(problem.batch), early + 1};
  const cuuint64_t strides[] = {pitch, stride_bytes(tensor.head_stride, heads),
                                stride_bytes(tensor.batch_stride, problem.batch), pitch};
  const cuuint32_t box[] = {64, cuuint32_t(rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) - early * pitch);
  static const auto encoder = FT_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  CUtensorMap map;
  const CUresult status =
      encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, start, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("DEVICE_ERROR", "the CUDA driver refused a tensor map, with error ", int(status));
  }
  return map;
}

}  // namespace

CUtensorMap TensorMaps::of_queries(const HeadTensor& tensor, int dims, int rows) const {
  return encode(problem, tensor, problem.queries, problem.heads, dims, rows);
}

CUtensorMap TensorMaps::of_keys(const HeadTensor& tensor, int dims, int rows) const {
  return encode(problem, tensor, problem.keys, problem.kv_heads, dims, rows);
}

}  // namespace ft::sm90
