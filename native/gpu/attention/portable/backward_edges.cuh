// The two small kernels around the backward pass. Each takes a planned tile of one head's queries.
#pragma once

#include "gpu/attention/portable/query_sums.cuh"

namespace ft::portable {

inline constexpr int kEdgeRows = 64, kEdgeThreads = kEdgeRows / kBlock * gpu::kWarpSize;
// They take so many of a row's dims at a time.
inline constexpr int kEdgeColumns = 64;

// softmax_d <- each row's sum of d_out * out, less its d_lse.
template <class T>
__global__ void __launch_bounds__(kEdgeThreads)
    fill_softmax_d(const FT_GRID_CONSTANT AttentionBackward p, const gpu::PlannedTile* tiles) {
  using Chunk = gpu::Pack<T, gpu::kWide>;
  constexpr int kTeam = kEdgeColumns / gpu::kWide, kTeams = kEdgeThreads / kTeam;
  const gpu::PlannedTile planned = tiles[blockIdx.x / p.heads];
  const Sequence& sequence = planned.sequence;
  if (sequence.index < 0) return;
  const int head = blockIdx.x % p.heads, member = threadIdx.x % kTeam;
  const int first = planned.position + threadIdx.x / kTeam;

  float sums[kEdgeRows / kTeams] = {};
#pragma unroll 1
  for (int column = member * gpu::kWide; column < p.value_dim; column += kEdgeColumns) {
    unrolled<kEdgeRows / kTeams>([&](int pass) {
      const int query = lesser(first + pass * kTeams, sequence.band.queries - 1);
      const auto read = [&](const HeadTensor& tensor) {
        return *reinterpret_cast<const Chunk*>(
            query_rows<T>(tensor, sequence, head, p.value_dim).from(query).data + column);
      };
      const Chunk out = read(p.out), d_out = read(p.d_out);
      unrolled<gpu::kWide>(
          [&](int i) { sums[pass] = fmaf(float(out[i]), float(d_out[i]), sums[pass]); });
    });
  }
  unrolled<kEdgeRows / kTeams>([&](int pass) {
#pragma unroll
    for (int lanes = kTeam / 2; lanes > 0; lanes /= 2)
      sums[pass] += gpu::shuffle_xor(sums[pass], lanes);
    const int query = first + pass * kTeams;
    if (member != 0 || query >= sequence.band.queries) return;
    const int64_t row = p.row_index(sequence.entry, head, sequence.first_query + query);
    p.softmax_d[row] = sums[pass] - (p.d_lse ? p.d_lse[row] : 0.f);
  });
}

// dq <- the sums, scaled and narrowed.
template <class Mma>
__global__ void __launch_bounds__(kEdgeThreads)
    fill_dq(const FT_GRID_CONSTANT AttentionBackward p, const gpu::PlannedTile* tiles,
            const QuerySums sums) {
  __shared__ SharedTile<Mma, kEdgeRows, kEdgeColumns> panel;
  const gpu::PlannedTile planned = tiles[blockIdx.x / p.heads];
  const Sequence& sequence = planned.sequence;
  if (sequence.index < 0) return;
  const int head = blockIdx.x % p.heads, first_row = warp_index() * kBlock;
  auto dq =
      query_rows<typename Mma::Element>(p.dq, sequence, head, p.head_dim).from(planned.position);
  const float* from = sums.strip(p, sequence, head, planned.position + first_row);

#pragma unroll 1
  for (; dq.dims > 0;
       dq.dims -= kEdgeColumns, dq.data += kEdgeColumns, from += kBlock * kEdgeColumns) {
    if (first_row < dq.count) {
      Accumulator<Mma, kBlock, kEdgeColumns> strip;
      strip.each_block([&](auto& block, int, int column) {
        unrolled<Mma::kLaneRows, Mma::kLaneColumns>([&](int i, int j) {
          block.at[i][j] = from[QuerySums::offset<Mma>(column, i, j)] * p.scale;
        });
      });
      strip.store(panel.view().from(first_row, 0));
    }
    __syncthreads();
    panel.template store<kEdgeThreads>(dq);
    __syncthreads();
  }
}

}  // namespace ft::portable
