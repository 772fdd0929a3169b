// The two memory-bound kernels before and after the backward pass. Each has a block per query tile.
#pragma once

#include "cuda/sm90/backward_keys.cuh"

namespace ft::sm90 {

inline constexpr int kEdgeThreads = 2 * kWarpgroupThreads;

template <class Shape, class Variant>
struct EdgeParams {
  static constexpr int kQueries = Shape::kQueries;

  AttentionBackward problem;
  Variant variant;  // Its jobs are the query tiles.
  QuerySlots<kQueries> slots;
  RowStatistics<kQueries>* statistics;
  QuerySums<Shape> dq;
  FarTiles far_tiles;
};

// A block's query tile. Blocks run over heads fastest, which in the usual layout is memory's order.
struct EdgeTile {
  Sequence sequence;
  int head, position;
  int rows = 0;  // 0 for a spare block.
  int slot;

  template <class Shape, class Variant>
  FT_DEVICE explicit EdgeTile(const EdgeParams<Shape, Variant>& params) {
    const Variant& variant = params.variant;
    const int heads = params.problem.heads, index = blockIdx.x / heads;
    const Ticket ticket{index / variant.tiles, int(blockIdx.x % heads), index % variant.tiles};
    if (!variant.has_work(ticket)) return;
    const typename Variant::Job job = variant.job(ticket);
    sequence = variant.sequence(job), head = job.head, position = job.position;
    rows = min(Shape::kQueries, sequence.band.queries - position);
    slot = params.slots.of(sequence, head, position / Shape::kQueries);
  }

  FT_DEVICE int first_row() const { return sequence.first_query + position; }

  template <class T>
  FT_DEVICE uint4& chunk(const HeadTensor& tensor, int row, int column) const {
    T* start =
        static_cast<T*>(tensor.data) + tensor.offset(sequence.entry, first_row() + row, head);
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

// Leaves a tile's dQ as the pass over keys expects to find it. In turn, no job writes the rows of a
// tile that sees no key.
template <class T, class Shape, class Variant>
FT_DEVICE void prepare_dq(const EdgeParams<Shape, Variant>& params, const EdgeTile& tile) {
  using Dq = DqTile<Shape>;
  const int part = threadIdx.x / kWarpgroupThreads;
  if (part >= Dq::kParts || (!params.dq.tiles && !params.dq.turns)) return;
  typename Dq::Part zeros{};
  if (!params.dq.turns) return params.dq.tiles[tile.slot].put(part, zeros);
  if (threadIdx.x == 0) params.dq.turns[tile.slot] = 0;
  if (tile.sequence.band.keys_of({tile.position, tile.position + tile.rows}).empty())
    Dq::template deliver<T>(part, zeros, params.problem, tile.sequence, tile.head, tile.position);
}

// Fills `softmax_d` and the tile's statistics.
template <class T, class Shape, class Variant>
__global__ void __launch_bounds__(kEdgeThreads)
    prepare_backward(const __grid_constant__ EdgeParams<Shape, Variant> params) {
  constexpr int kQueries = Shape::kQueries;
  constexpr int kRowLanes = round_up(Shape::kValueDim, 64) / 8,
                kRowsAtOnce = kEdgeThreads / kRowLanes;
  constexpr int kRounds = (kQueries + kRowsAtOnce - 1) / kRowsAtOnce;
  const AttentionBackward& problem = params.problem;
  const EdgeTile tile(params);
  if (tile.rows == 0) return params.far_tiles.record(false);

  const int first_row = threadIdx.x / kRowLanes, column = threadIdx.x % kRowLanes * 8;
  __shared__ float sums[kRounds * kRowsAtOnce];

  const int own_row = threadIdx.x;
  const int64_t index =
      problem.row_index(tile.sequence.entry, tile.head, tile.first_row() + own_row);
  const Lse lse = own_row < tile.rows ? problem.load_lse(index) : Lse::none();
  uint4 outs[kRounds], d_outs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = first_row + round * kRowsAtOnce;
    const bool inside = row < tile.rows && column < problem.value_dim;
    outs[round] = inside ? tile.chunk<T>(problem.out, row, column) : uint4{};
    d_outs[round] = inside ? tile.chunk<T>(problem.d_out, row, column) : uint4{};
  }
  prepare_dq<T>(params, tile);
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

// Scales and narrows a dQ that was summed in any order.
template <class T, class Shape, class Variant>
__global__ void __launch_bounds__(kEdgeThreads)
    finish_dq(const __grid_constant__ EdgeParams<Shape, Variant> params) {
  using Dq = DqTile<Shape>;
  const EdgeTile tile(params);
  const int part = threadIdx.x / kWarpgroupThreads;
  if (tile.rows == 0 || part >= Dq::kParts) return;
  typename Dq::Part sums;
  params.dq.tiles[tile.slot].get(part, sums);
  Dq::template deliver<T>(part, sums, params.problem, tile.sequence, tile.head, tile.position);
}

}  // namespace ft::sm90
