// The parameters of the attention kernels, for every backend and path.
#pragma once

#include "common/band.h"
#include "common/dtype.h"

namespace ft {

inline constexpr int kMaxHeadDim = 256;

// A tensor seen as [batch, position, head, dim]. Strides count elements and may be 0 in an input.
// An output's `dim_stride` is 1.
struct HeadTensor {
  void* data;
  int64_t batch_stride, position_stride, head_stride, dim_stride;

  FT_INLINE int64_t offset(int64_t batch, int64_t position, int64_t head) const {
    return batch * batch_stride + position * position_stride + head * head_stride;
  }
};

// What the two passes share. Any of `batch`, `band.queries` and `band.keys` may be 0.
struct AttentionProblem {
  DType dtype;  // Of every HeadTensor.
  int32_t batch, heads, kv_heads;
  int32_t head_dim, value_dim;  // From 1 to kMaxHeadDim.
  Band band;
  float scale;  // Any finite number.
  HeadTensor q, k, v, out;
  float* lse;  // [batch, heads, queries], natural log.

  FT_INLINE int32_t group_size() const { return heads / kv_heads; }

  // A query's place in `lse`.
  FT_INLINE int64_t row_index(int64_t entry, int64_t head, int64_t query) const {
    return (entry * heads + head) * band.queries + query;
  }
};

// Fills `out` and `lse`. A query that sees no key gets 0 and -infinity.
struct AttentionForward : AttentionProblem {};

// Reads `out` and `lse`, and fills `dq`, `dk`, `dv` and `softmax_d`.
struct AttentionBackward : AttentionProblem {
  HeadTensor d_out, dq, dk, dv;
  const float* d_lse;  // Like `lse`, or null.
  float* softmax_d;    // Like `lse`: each row's sum of d_out * out, less its d_lse.
  bool deterministic;
};

}  // namespace ft
