// Adding up the splits of each row, in a fixed order.
#pragma once

#include "gpu/attention/decode/partial.cuh"

namespace ft::portable::decoding {

// A panel is as much of a row as one warp covers.
inline constexpr int kLaneDims = 4, kPanelDims = kLaneDims * gpu::kWarpSize;

FT_INLINE int64_t count_panels(const AttentionProblem& p) {
  return p.row_index(p.batch, 0, 0) * ceil_div(p.value_dim, kPanelDims);
}

// Lies in the shared memory of a block that finishes one panel. The work is all latency, so the
// warps share out the splits and each has several loads in flight.
template <class Mma, int kWarps>
class Combiner {
 public:
  FT_DEVICE void finish(const AttentionProblem& p, const Partials<Mma>& partials, uint32_t panel) {
    const uint32_t row_panels = ceil_div(p.value_dim, kPanelDims), row = panel / row_panels;
    const int dim = panel % row_panels * kPanelDims + lane_index() * kLaneDims;
    const auto read = [&](int32_t split) {
      if (split >= partials.splits || dim >= p.value_dim) return Part::none();
      const int64_t at = int64_t(row) * partials.splits + split;
      return Part{partials.masses[at],
                  *reinterpret_cast<const Sums*>(partials.sums + at * p.value_dim + dim)};
    };

    Part own = Part::none();
#pragma unroll 1
    for (int32_t first = warp_index(); first < partials.splits; first += kInFlight * kWarps) {
      own = add_to<kInFlight>(own, [&](int i) { return read(first + i * kWarps); });
    }
    parts_[warp_index()][lane_index()] = own;
    __syncthreads();
    if (warp_index() > 0 || dim >= p.value_dim) return;
    write(p, row, dim, add_to<kWarps - 1>(own, [&](int i) { return parts_[i + 1][lane_index()]; }));
  }

 private:
  static constexpr int kInFlight = 8;
  using Sums = gpu::Pack<float, kLaneDims>;

  struct Part {
    Mass<Mma> mass;
    Sums sums;

    static FT_DEVICE Part none() { return {Mass<Mma>::none(), {}}; }
  };

  template <int kCount, class Reader>
  static FT_DEVICE Part add_to(const Part& first, Reader read) {
    Part parts[1 + kCount] = {first}, whole = Part::none();
    unrolled<kCount>([&](int i) { parts[1 + i] = read(i); });
    unrolled<1 + kCount>(
        [&](int i) { whole.mass.maximum = fmaxf(whole.mass.maximum, parts[i].mass.maximum); });
    unrolled<1 + kCount>([&](int i) {
      const float worth = parts[i].mass.worth_in(whole.mass);
      whole.mass.total += parts[i].mass.total * worth;
      unrolled<kLaneDims>([&](int j) { whole.sums[j] += parts[i].sums[j] * worth; });
    });
    return whole;
  }

  static FT_DEVICE void write(const AttentionProblem& p, uint32_t row, int dim, const Part& whole) {
    using T = typename Mma::Element;
    const int32_t query = row % p.queries, head = row / p.queries % p.heads;
    const FinishedRow<Mma> finished(p, head, whole.mass);
    gpu::Pack<T, kLaneDims> out;
    unrolled<kLaneDims>([&](int i) { out[i] = T(whole.sums[i] * finished.factor); });
    T* const to =
        static_cast<T*>(p.out.data) + p.out.offset(row / p.queries / p.heads, query, head);
    *reinterpret_cast<decltype(out)*>(to + dim) = out;
    if (dim == 0) p.lse[row] = finished.lse;
  }

  Part parts_[kWarps][gpu::kWarpSize];
};

inline constexpr int kCombineWarps = 4;

template <class Mma>
__global__ void __launch_bounds__(kCombineWarps* gpu::kWarpSize)
    combine_splits(const FT_GRID_CONSTANT AttentionForward p, Partials<Mma> partials) {
  __shared__ Combiner<Mma, kCombineWarps> combiner;
  combiner.finish(p, partials, blockIdx.x);
}

// With few panels, a second launch would take longer than they do. So the last blocks to write
// their partials stay on, wait for the rest, and finish a panel each. Those that wait and those
// waited for are `count` in all, so nothing can hang on a GPU that holds so many blocks at once.
struct LastBlocks {
  uint32_t count;     // One for each panel, or 0 where `combine_splits` follows.
  uint32_t* counter;  // Raised as each block arrives and as each of the last leaves, then 0 again.

  // One thread calls this for its block. Returns the block's panel, or a negative number.
  FT_DEVICE int32_t arrive() const {
    const uint32_t highest = gridDim.x + count - 1;
    const int32_t panel = int32_t(atomicInc(counter, highest) - (gridDim.x - count));
    if (panel < 0) return panel;
    while (*static_cast<volatile uint32_t*>(counter) < gridDim.x) continue;
    __threadfence();
    atomicInc(counter, highest);
    return panel;
  }
};

}  // namespace ft::portable::decoding
