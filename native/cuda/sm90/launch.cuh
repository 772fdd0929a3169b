// What launching the two passes has in common: the choice of shapes, and the order of work.
#pragma once

#include <algorithm>

#include "cuda/sm90/plain_variant.cuh"
#include "cuda/sm90/shapes.h"
#include "gpu/attention/costs.h"
#include "gpu/attention/mods/arguments.h"
#include "gpu/context.h"

namespace ft::sm90 {

// `section` is in heads.
template <class Variant>
Schedule make_schedule(const gpu::Context& context, const Variant& variant, int heads,
                       int64_t section, int shares = 1) {
  const int64_t all_heads = int64_t(shares) * variant.batch * heads;
  require(all_heads * variant.tiles <= INT32_MAX, "fewer than 2^31 attention tiles");
  section = std::min(section, all_heads);
  return {context.work_counters,        uint32_t(all_heads * variant.tiles),
          uint32_t(variant.batch),      uint32_t(heads),
          uint32_t(variant.tiles),      uint32_t(section),
          uint32_t(all_heads % section)};
}

// `streamed` is the bytes that pass by the jobs of `sharing` heads. Even work needs no sections:
// taking one head at a time reuses L2 best.
template <class Variant>
int64_t section_of(const Variant& variant, int64_t streamed, int sharing, int shares = 1) {
  return variant.uneven() ? std::max<int64_t>(gpu::kSectionBytes * shares / streamed, 1) * sharing
                          : 1;
}

// Under a causal mask the last queries see the most keys. A block mask can make rows so short that
// Q and O push as much out of L2 as K and V bring in, so then they count too.
template <class Variant>
Schedule over_queries(const gpu::Context& context, const AttentionProblem& p,
                      const Variant& variant, int shares = 1, int heads_in_job = 1) {
  const int64_t rows = p.keys + (Variant::kGenerated ? int64_t(p.queries) * p.group_size() : 0);
  const int64_t streamed = 2 * rows * (p.head_dim + p.value_dim);
  Schedule schedule =
      make_schedule(context, variant, p.heads / heads_in_job,
                    section_of(variant, streamed, p.group_size() / heads_in_job, shares), shares);
  schedule.last_first = variant.uneven();
  return schedule;
}

// `which` is its place among a pass's kernels.
template <class Kernel>
void launch_persistent(const gpu::Context& context, const typename Kernel::Params& params,
                       int which = 0) {
  constexpr int kInJob = Kernel::kInPairs ? 2 : 1;
  const int64_t blocks =
      kInJob *
      std::min<int64_t>(params.schedule.total, Kernel::kBlocks * context.multiprocessors / kInJob);
  const gpu::Grid grid{blocks, kBlockThreads<Kernel>, sizeof(typename Kernel::Shared)};
  if constexpr (decltype(params.variant)::kGenerated) {
    gpu::launch_generated(context, params.problem, which, grid, &params, gpu::Start::Early);
  } else {
    gpu::launch(context, entry_of<Kernel>(), grid, params);
  }
}

// Blocks that share a multiprocessor read each key for fewer queries, which costs some speed.
template <class Shape>
gpu::Pace pace_of(int queries, double steps_around_job) {
  constexpr double kSharedShare = 0.91;
  const double operations = gpu::Pace::kWarpgroupProducts * (Shape::kBlocks > 1 ? kSharedShare : 1);
  return {queries, Shape::kKeys, Shape::kPacedDim, operations, Shape::kBlocks, steps_around_job};
}

// Calls visit(element, shapes) with the problem's types. TMA pads a narrower head with zeros.
template <class Variant, class Visitor>
void with_types(const AttentionProblem& problem, Visitor visit) {
  constexpr bool kWithOptions = Variant::kGeneral || Variant::kDrops;
  const auto with_shapes = [&](auto element) {
    const int dim = std::max(problem.head_dim, problem.value_dim);
    if constexpr (Variant::kBiased) {
      dim <= 64 ? visit(element, BiasedShapes<64>{}) : visit(element, BiasedShapes<128>{});
    } else {
      if (dim <= 64) return visit(element, Shapes<64, kWithOptions>{});
      if constexpr (kIsSame<Variant, PlainVariant>) {
        if (dim <= 80) return visit(element, NarrowShapes<80>{});
        if (dim <= 96) return visit(element, NarrowShapes<96>{});
      }
      if (dim <= 128) return visit(element, Shapes<128, kWithOptions>{});
      if constexpr (!kWithOptions) {
        if (dim <= 192 && problem.value_dim <= 128) return visit(element, UnequalShapes{});
      }
      visit(element, Shapes<256, kWithOptions>{});
    }
  };
  problem.dtype == DType::Float16 ? with_shapes(gpu::Float16{}) : with_shapes(gpu::BFloat16{});
}

template <class Variant>
inline constexpr bool kHasSmallShapes = kIsSame<Variant, PlainVariant> || Variant::kBiased;

}  // namespace ft::sm90
