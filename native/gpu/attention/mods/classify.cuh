// Builds a block mask. A thread block takes a block of scores: its lanes the keys, which they keep
// in registers, and its warps the queries.
#pragma once

#include "gpu/attention/mods/mod.cuh"

namespace ft::gpu {

template <class Mods>
struct Classifier {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kLaneKeys = 4;

  struct Params {
    ClassifyBlocks problem;
    BlockTable table;
    Fault* fault;
    Captures captures;
  };

  static FT_DEVICE void run(const Params& params) {
    admit_next_kernel();
    const auto [sequence, head, queries, keys] = params.table.block(params.problem, blockIdx.x);
    bool any = false, all = true;
    if (!queries.empty() && !keys.empty()) {
      typename Mods::Mask mask(params.captures, sequence, head);
      for (int32_t first = keys.begin; first < keys.end; first += kLaneKeys * kWarpSize) {
        // Spare lanes repeat the last key.
        typename Mods::Mask::Key own[kLaneKeys];
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i)
          own[i] = mask.template key<FreeReader>(
              lesser<int32_t>(first + i * kWarpSize + threadIdx.x % kWarpSize, keys.end - 1));
#pragma unroll 16
        for (int32_t at = queries.begin + threadIdx.x / kWarpSize; at < queries.end; at += kWarps) {
          const auto query = mask.template query<FreeReader>(at);
#pragma unroll
          for (const auto& key : own) {
            const bool sees = mask.template at<false>(query, key, 0.f, true);
            any |= sees;
            all &= sees;
          }
        }
      }
      mask.report_faults(params.fault);
    }
    any = __syncthreads_or(any);
    all = __syncthreads_and(all);
    if (threadIdx.x == 0)
      params.table.kinds[blockIdx.x] = !any  ? BlockKind::Empty
                                       : all ? BlockKind::Full
                                             : BlockKind::Partial;
  }
};

}  // namespace ft::gpu
