// The two memory-bound kernels before and after the backward pass. Each has a block per query tile.
#pragma once

#include "cuda/sm90/backward_fused.cuh"

namespace ft::sm90 {

inline constexpr int kEdgeThreads = 2 * kWarpgroupThreads;

// Blocks run over heads fastest, which in the usual layout is the order of memory.
struct EdgeTile {
  Corner corner;
  int index;  // As `BackwardOverKeys::Params::tile_index`.

  FT_DEVICE EdgeTile(const AttentionProblem& problem, int queries_per_tile) {
    const int tiles = ceil_div(problem.band.queries, queries_per_tile);
    const int head = blockIdx.x % problem.heads, tile = blockIdx.x / problem.heads % tiles;
    corner = {int(blockIdx.x / problem.heads / tiles), head, tile * queries_per_tile};
    index = (corner.batch * problem.heads + head) * tiles + tile;
  }

  template <class T>
  FT_DEVICE uint4& chunk(const HeadTensor& tensor, int row, int column) const {
    T* start = static_cast<T*>(tensor.data) +
               tensor.offset(corner.batch, corner.position + row, corner.head);
    return *reinterpret_cast<uint4*>(start + column);
  }
};

template <class T>
FT_DEVICE float dot(uint4 left, uint4 right) {
  const uint32_t a[] = {left.x, left.y, left.z, left.w}, b[] = {right.x, right.y, right.z, right.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = unpack<T>(a[i]), y = unpack<T>(b[i]);
    sum += x.x * y.x + x.y * y.y;
  }
  return sum;
}

// Fills `softmax_d` and the tile's statistics, and clears its dQ sums if there are any.
template <class T, int kDim, int kQueries>
__global__ void __launch_bounds__(kEdgeThreads)
    prepare_backward(const __grid_constant__ AttentionBackward problem,
                     RowStatistics<kQueries>* statistics, float4* dq_sums) {
  constexpr int kRowLanes = kDim / 8, kRowsAtOnce = kEdgeThreads / kRowLanes;
  constexpr int kRounds = (kQueries + kRowsAtOnce - 1) / kRowsAtOnce;
  const EdgeTile tile(problem, kQueries);
  const int rows = min(kQueries, problem.band.queries - tile.corner.position);
  const int first_row = threadIdx.x / kRowLanes, column = threadIdx.x % kRowLanes * 8;
  __shared__ float sums[kRounds * kRowsAtOnce];

  uint4 outs[kRounds], d_outs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = first_row + round * kRowsAtOnce;
    const bool inside = row < rows && column < problem.value_dim;
    outs[round] = inside ? tile.chunk<T>(problem.out, row, column) : uint4{};
    d_outs[round] = inside ? tile.chunk<T>(problem.d_out, row, column) : uint4{};
  }
  if (dq_sums) {
    constexpr int kQuads = kQueries * kDim / 4;
    for (int i = threadIdx.x; i < kQuads; i += kEdgeThreads)
      dq_sums[int64_t(tile.index) * kQuads + i] = {};
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = dot<T>(outs[round], d_outs[round]);
#pragma unroll
    for (int lanes = kRowLanes / 2; lanes > 0; lanes /= 2) sum += gpu::shuffle_xor(sum, lanes);
    if (column == 0) sums[first_row + round * kRowsAtOnce] = sum;
  }
  __syncthreads();

  const int row = threadIdx.x;
  if (row >= kQueries) return;
  float lse = kInfinity, delta = 0.f;
  if (row < rows) {
    const int64_t index =
        problem.row_index(tile.corner.batch, tile.corner.head, tile.corner.position + row);
    lse = lse_in_base_2(problem.lse[index]);
    delta = problem.softmax_d[index] = sums[row] - (problem.d_lse ? problem.d_lse[index] : 0.f);
    // Nothing flows back through a row that saw no key, not even a NaN.
    if (lse == kInfinity) delta = 0.f;
  }
  statistics[tile.index].lse[row] = lse;
  statistics[tile.index].delta[row] = delta;
}

// Scales the summed dQ, narrows it, and puts it back in rows.
template <class T, int kDim, int kQueries>
__global__ void __launch_bounds__(kEdgeThreads)
    finish_dq(const __grid_constant__ AttentionBackward problem,
              const DqTile<kDim, kQueries>* dq_sums) {
  using Dq = DqTile<kDim, kQueries>;
  const EdgeTile tile(problem, kQueries);
  const int group = threadIdx.x / kWarpgroupThreads;
  __shared__ SharedTile<T, kQueries, kDim> staging;

  Fragments<T, Dq::kShare> dq;
#pragma unroll
  for (int quad = 0; quad < Dq::kShare / 8; ++quad) {
    const float4 sums = dq_sums[tile.index].parts[group][warp_in_group()].quads[quad][lane_index()];
    dq.pairs[2 * quad] = pack<T>(sums.x * problem.scale, sums.y * problem.scale);
    dq.pairs[2 * quad + 1] = pack<T>(sums.z * problem.scale, sums.w * problem.scale);
  }
  store_transposed(staging, Dq::first_query(group), Dq::panel(group), dq);
  __syncthreads();

  const int rows = min(kQueries, problem.band.queries - tile.corner.position);
  const int column = threadIdx.x % (kDim / 8) * 8;
  if (column >= problem.head_dim) return;
  for (int row = threadIdx.x / (kDim / 8); row < rows; row += kEdgeThreads / (kDim / 8)) {
    tile.chunk<T>(problem.dq, row, column) = staging.chunk(row, column);
  }
}

}  // namespace ft::sm90
