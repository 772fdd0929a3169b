// Adding up the splits of each row, in a fixed order.
#pragma once

#include "gpu/attention/decode/partial.cuh"

namespace ft::portable::decoding {

// A panel is as much of a row as one warp covers.
inline constexpr int kPanelDims = kPartDims * gpu::kWarpSize;

FT_INLINE int64_t count_panels(const AttentionProblem& p) {
  return p.row_index(p.batch, 0, 0) * ceil_div(p.value_dim, kPanelDims);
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
    const auto parts = partials.parts(p, row, dim);

    auto own = Part<Mma>::none();
#pragma unroll 1
    for (int32_t first = warp_index(); first < partials.splits; first += kInFlight * kWarps) {
      own = own.template plus<kInFlight>([&](int i) {
        const int32_t split = first + i * kWarps;
        return split < partials.splits && dim < p.value_dim ? parts.read(split) : Part<Mma>::none();
      });
    }
    parts_[warp_index()][lane_index()] = own;
    __syncthreads();
    if (warp_index() > 0 || dim >= p.value_dim) return;
    const uint32_t heads_before = row / p.queries;
    own.template plus<kWarps - 1>([&](int i) { return parts_[i + 1][lane_index()]; })
        .write_result(p, heads_before / p.heads, heads_before % p.heads, row % p.queries, dim);
  }

 private:
  static constexpr int kInFlight = 8;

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
