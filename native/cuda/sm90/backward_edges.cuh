// The two memory-bound kernels before and after the backward pass. Each has a block per query tile.
#pragma once

#include "cuda/sm90/backward_fused.cuh"

namespace ft::sm90 {

inline constexpr int kEdgeThreads = 2 * kWarpgroupThreads;

template <int kQueries, class Variant>
struct EdgeParams {
  AttentionBackward problem;
  Variant variant;  // Its jobs are the query tiles.
  QuerySlots<kQueries> slots;
  RowStatistics<kQueries>* statistics;
  void* dq_sums;  // Null where another kernel makes dQ.
  FarTiles far_tiles;
};

// A block's query tile. Blocks run over heads fastest, which in the usual layout is memory's order.
struct EdgeTile {
  Corner corner;
  int rows = 0;  // 0 for a spare block.
  int slot;

  template <int kQueries, class Variant>
  FT_DEVICE explicit EdgeTile(const EdgeParams<kQueries, Variant>& params) {
    const Variant& variant = params.variant;
    const int heads = params.problem.heads, index = blockIdx.x / heads;
    const Ticket ticket{index / variant.tiles, int(blockIdx.x % heads), index % variant.tiles};
    if (!variant.has_work(ticket)) return;
    const typename Variant::Job job = variant.job(ticket);
    const Sequence sequence = variant.sequence(job);
    corner = {sequence.entry, job.head, sequence.first_query + job.position};
    rows = min(kQueries, sequence.band.queries - job.position);
    slot = params.slots.of(sequence, job.head, job.position / kQueries);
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
template <class T, int kDim, int kQueries, class Variant>
__global__ void __launch_bounds__(kEdgeThreads)
    prepare_backward(const __grid_constant__ EdgeParams<kQueries, Variant> params) {
  constexpr int kRowLanes = kDim / 8, kRowsAtOnce = kEdgeThreads / kRowLanes;
  constexpr int kRounds = (kQueries + kRowsAtOnce - 1) / kRowsAtOnce;
  const AttentionBackward& problem = params.problem;
  const EdgeTile tile(params);
  if (tile.rows == 0) return params.far_tiles.record(false);

  const int first_row = threadIdx.x / kRowLanes, column = threadIdx.x % kRowLanes * 8;
  __shared__ float sums[kRounds * kRowsAtOnce];

  const int own_row = threadIdx.x;
  const int64_t index =
      problem.row_index(tile.corner.batch, tile.corner.head, tile.corner.position + own_row);
  const Lse lse = own_row < tile.rows ? problem.load_lse(index) : Lse::none();
  uint4 outs[kRounds], d_outs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = first_row + round * kRowsAtOnce;
    const bool inside = row < tile.rows && column < problem.value_dim;
    outs[round] = inside ? tile.chunk<T>(problem.out, row, column) : uint4{};
    d_outs[round] = inside ? tile.chunk<T>(problem.d_out, row, column) : uint4{};
  }
  if (auto* dq_sums = static_cast<float4*>(params.dq_sums)) {
    constexpr int kQuads = kQueries * kDim / 4;
    for (int i = threadIdx.x; i < kQuads; i += kEdgeThreads)
      dq_sums[int64_t(tile.slot) * kQuads + i] = {};
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = dot<T>(outs[round], d_outs[round]);
#pragma unroll
    for (int lanes = kRowLanes / 2; lanes > 0; lanes /= 2) sum += gpu::shuffle_xor(sum, lanes);
    if (column == 0) sums[first_row + round * kRowsAtOnce] = sum;
  }
  const Baseline baseline = FoldedScale::baseline(lse);
  const int has_origins = __syncthreads_or(baseline.origin != 0.f);
  params.far_tiles.record(has_origins);

  if (own_row >= kQueries) return;
  float softmax_d = 0.f;
  if (own_row < tile.rows) {
    softmax_d = sums[own_row] - (problem.d_lse ? problem.d_lse[index] : 0.f);
    problem.softmax_d[index] = softmax_d;
  }
  RowStatistics<kQueries>& statistics = params.statistics[tile.slot];
  statistics.origins[own_row] = baseline.origin, statistics.offsets[own_row] = baseline.offset;
  statistics.deltas[own_row] = delta_of_row(lse, softmax_d);
  if (own_row == 0) statistics.has_origins = has_origins;
}

// Scales the summed dQ, narrows it, and puts it back in rows.
template <class T, int kDim, int kQueries, class Variant>
__global__ void __launch_bounds__(kEdgeThreads)
    finish_dq(const __grid_constant__ EdgeParams<kQueries, Variant> params) {
  using Dq = DqTile<kDim, kQueries>;
  const AttentionBackward& problem = params.problem;
  const EdgeTile tile(params);
  if (tile.rows == 0) return;
  const int group = threadIdx.x / kWarpgroupThreads;
  __shared__ SharedTile<T, kQueries, kDim> staging;

  Fragments<T, Dq::kShare> dq;
#pragma unroll
  for (int quad = 0; quad < Dq::kShare / 8; ++quad) {
    const float4 sums = static_cast<const Dq*>(params.dq_sums)[tile.slot]
                            .parts[group][warp_in_group()]
                            .quads[quad][lane_index()];
    dq.words[2 * quad] = pack<T>(sums.x * problem.scale, sums.y * problem.scale);
    dq.words[2 * quad + 1] = pack<T>(sums.z * problem.scale, sums.w * problem.scale);
  }
  store_transposed(staging, Dq::first_query(group), Dq::panel(group), dq);
  __syncthreads();

  const int column = threadIdx.x % (kDim / 8) * 8;
  if (column >= problem.head_dim) return;
  for (int row = threadIdx.x / (kDim / 8); row < tile.rows; row += kEdgeThreads / (kDim / 8)) {
    tile.chunk<T>(problem.dq, row, column) = staging.chunk(row, column);
  }
}

}  // namespace ft::sm90
