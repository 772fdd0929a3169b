// The kernel that adds up the splits of each row.
#pragma once

#include "gpu/attention/decode/partial.cuh"

namespace ft::portable::decoding {

inline constexpr int kCombineWarps = 8, kLaneDims = 4, kCombineDims = kLaneDims * gpu::kWarpSize;

// A block for each kCombineDims of each row. This is all latency, so the warps share out the splits
// and each has several loads in flight. The order of the additions is fixed.
template <class Mma>
__global__ void __launch_bounds__(kCombineWarps* gpu::kWarpSize)
    combine_splits(const FT_GRID_CONSTANT AttentionForward p, Partials<Mma> partials,
                   int32_t splits) {
  using T = typename Mma::Element;
  using Sums = gpu::Pack<float, kLaneDims>;
  struct Part {
    Mass<Mma> mass;
    Sums sums;

    FT_DEVICE void add(const Part& other) {
      const Mass<Mma> both = mass + other.mass;
      const float own_worth = mass.worth_in(both), other_worth = other.mass.worth_in(both);
      unrolled<kLaneDims>(
          [&](int i) { sums[i] = sums[i] * own_worth + other.sums[i] * other_worth; });
      mass = both;
    }
  };
  __shared__ Part parts[kCombineWarps][gpu::kWarpSize];

  const uint32_t panels = ceil_div(p.value_dim, kCombineDims), row = blockIdx.x / panels;
  const int dim = blockIdx.x % panels * kCombineDims + lane_index() * kLaneDims;
  const auto read = [&](int32_t split) {
    if (split >= splits || dim >= p.value_dim) return Part{Mass<Mma>::none(), {}};
    const int64_t at = int64_t(row) * splits + split;
    return Part{partials.masses[at],
                *reinterpret_cast<const Sums*>(partials.sums + at * p.value_dim + dim)};
  };

  constexpr int kInFlight = 8;
  Part own{Mass<Mma>::none(), {}};
  for (int32_t first = warp_index(); first < splits; first += kInFlight * kCombineWarps) {
    Part loaded[kInFlight];
    unrolled<kInFlight>([&](int i) { loaded[i] = read(first + i * kCombineWarps); });
    unrolled<kInFlight>([&](int i) { own.add(loaded[i]); });
  }
  parts[warp_index()][lane_index()] = own;
  __syncthreads();
  if (warp_index() > 0 || dim >= p.value_dim) return;
  unrolled<kCombineWarps - 1>([&](int warp) { own.add(parts[warp + 1][lane_index()]); });

  const int32_t query = row % p.queries, head = row / p.queries % p.heads;
  const FinishedRow<Mma> finished(p, head, own.mass);
  gpu::Pack<T, kLaneDims> out;
  unrolled<kLaneDims>([&](int i) { out[i] = T(own.sums[i] * finished.factor); });
  T* const to = static_cast<T*>(p.out.data) + p.out.offset(row / p.queries / p.heads, query, head);
  *reinterpret_cast<decltype(out)*>(to + dim) = out;
  if (dim == 0) p.lse[row] = finished.lse;
}

}  // namespace ft::portable::decoding
