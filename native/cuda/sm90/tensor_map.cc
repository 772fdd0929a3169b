#include "cuda/sm90/tensor_map.h"

#include "cuda/sm90/encode_map.h"

namespace ft::sm90 {

CUtensorMap TensorMaps::of_queries(const HeadTensor& tensor, int dims, int rows) const {
  return encode_map(tensor, problem.dtype, problem.batch, problem.queries, problem.heads, dims,
                    rows, problem.query_offsets);
}

CUtensorMap TensorMaps::of_keys(const HeadTensor& tensor, int dims, int rows) const {
  return encode_map(tensor, problem.dtype, problem.batch, problem.keys, problem.kv_heads, dims,
                    rows, problem.is_ragged());
}

}  // namespace ft::sm90
