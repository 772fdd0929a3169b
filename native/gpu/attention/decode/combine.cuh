// Adding up the splits of each row, in a fixed order.
#pragma once

#include "gpu/attention/decode/partial.cuh"

namespace ft::portable::decoding {

// A panel is as much of a row as one warp covers.
inline constexpr int kPanelDims = kPartDims * gpu::kWarpSize;

FT_INLINE int64_t count_panels(const AttentionProblem& p) {
  return p.row_index(p.batch, 0, 0) * ceil_div(p.value_dim, kPanelDims);
}

// How many splits a thread reads at once.
inline constexpr int kInFlight = 8;

// `row` is a place in `lse`.
template <class Mma>
FT_DEVICE void write_row(const AttentionProblem& p, uint32_t row, int dim, const Part<Mma>& whole) {
  const uint32_t heads_before = row / p.queries;
  whole.write_result(p, heads_before / p.heads, heads_before % p.heads, row % p.queries, dim);
}

// Lies in the shared memory of a block that finishes one panel. The work is all latency, so the
// warps share out the splits and each has several loads in flight.
template <class Mma, int kWarps>
class Combiner {
 public:
  FT_DEVICE void finish(const AttentionProblem& p, const Partials<Mma>& partials, uint32_t panel) {
    const uint32_t in_row = ceil_div(p.value_dim, kPanelDims);
    const uint32_t row = in_row > 1 ? panel / in_row : panel;
    const int dim = (panel - row * in_row) * kPanelDims + lane_index() * kPartDims;
    const Part<Mma> own = partials.template sum<Part<Mma>, kInFlight>(
        p, row, dim, {warp_index(), partials.splits}, kWarps);
    parts_[warp_index()][lane_index()] = own;
    __syncthreads();
    if (warp_index() > 0 || dim >= p.value_dim) return;
    write_row(p, row, dim,
              own.template plus<kWarps - 1>([&](int i) { return parts_[i + 1][lane_index()]; }));
  }

 private:
  Part<Mma> parts_[kWarps][gpu::kWarpSize];
};

inline constexpr int kCombineWarps = 4;

template <class Mma>
__global__ void __launch_bounds__(kCombineWarps* gpu::kWarpSize)
    combine_splits(const FT_GRID_CONSTANT AttentionForward p, Partials<Mma> partials) {
  __shared__ Combiner<Mma, kCombineWarps> combiner;
  gpu::admit_next_kernel();
  gpu::await_last_kernel();
  combiner.finish(p, partials, blockIdx.x);
}

// For splits so few that a thread can add up all of them.
template <class Mma>
__global__ void __launch_bounds__(kCombineWarps* gpu::kWarpSize)
    combine_few_splits(const FT_GRID_CONSTANT AttentionForward p, Partials<Mma> partials) {
  const uint32_t along = p.value_dim / kPartDims;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, row = index / along;
  const int dim = int(index - row * along) * kPartDims;
  gpu::admit_next_kernel();
  gpu::await_last_kernel();
  if (row < p.row_index(p.batch, 0, 0))
    write_row(p, row, dim,
              partials.template sum<Part<Mma>, kInFlight>(p, row, dim, {0, partials.splits}));
}

// With few panels, a second launch would take longer than they do. So the last blocks to write
// their partials stay on, wait for the rest, and finish a panel each. Those that wait and those
// waited for are `count` in all, so nothing can hang on a GPU that holds so many blocks at once.
struct LastBlocks {
  uint32_t count;     // One for each panel, or 0 where `combine_splits` follows.
  uint32_t* counter;  // Raised as each block arrives and as each of the last leaves, then 0 again.

  // One thread calls this for its block, after a barrier behind the block's writes. Returns the
  // block's panel, or a negative number.
  template <class Counter>
  FT_DEVICE int32_t arrive() const {
    const uint32_t highest = gridDim.x + count - 1;
    uint32_t arrived = Counter::increment(counter, highest) + 1;
    const int32_t panel = int32_t(arrived - 1 - (gridDim.x - count));
    if (panel < 0) return panel;
    while (arrived < gridDim.x) arrived = Counter::read(counter);
    atomicInc(counter, highest);
    return panel;
  }
};

}  // namespace ft::portable::decoding
