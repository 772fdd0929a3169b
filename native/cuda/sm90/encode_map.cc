#include "cuda/sm90/encode_map.h"

#include "cuda/driver.h"

namespace ft::sm90 {
namespace {

// The stride of a dim of size 1 is never used, but must still be a legal one.
cuuint64_t stride_bytes(int64_t stride, int size, int element_bytes) {
  return size == 1 ? 16 : stride * element_bytes;
}

}  // namespace

CUtensorMap encode_map(const HeadTensor& tensor, DType dtype, int batch, int positions, int heads,
                       int dims, int rows, bool ragged) {
  const int bytes = size_of(dtype);
  const RowSteps steps(tensor, batch, positions);
  const cuuint64_t pitch = steps.pitch * bytes;
  cuuint64_t sizes[] = {cuuint64_t(dims), cuuint64_t(positions), cuuint64_t(heads),
                        cuuint64_t(batch), 1};
  cuuint64_t strides[] = {pitch, stride_bytes(tensor.head_stride, heads, bytes),
                          stride_bytes(tensor.batch_stride, batch, bytes), pitch};
  if (ragged) {
    sizes[1] = kRaggedRows, sizes[3] = kRaggedRows + 1;
    sizes[4] = steps.per_entry * batch + positions + 1;
    strides[2] = kWrapBytes - pitch;
    require(sizes[4] <= INT32_MAX && pitch < kWrapBytes, "ragged tensors of fewer than 2^31 rows");
  }
  const cuuint32_t box[] = {128u / bytes, cuuint32_t(rows), 1, 1, 1}, ones[] = {1, 1, 1, 1, 1};
  static const auto encoder = FT_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status =
      encoder(&map, type, 5, tensor.data, sizes, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("DEVICE_ERROR", "the CUDA driver refused a tensor map, with error ", int(status));
  }
  return map;
}

}  // namespace ft::sm90
