#include "gpu/attention/costs.h"

#include <algorithm>
#include <cmath>

#include "gpu/attention/plan.h"

namespace ft::gpu {
namespace {

constexpr double kLaunchMicroseconds = 4;
constexpr double kBytesInMicrosecond = 20e3;  // A multiprocessor's share of the memory's bandwidth.
constexpr double kStepsAroundJob = 2;         // For its first loads and its stores.
constexpr double kLeastGain = 0.03;           // The estimate is no better than this.

// Of a sequence of the mean lengths.
Band typical_band(const AttentionProblem& p) {
  const int32_t sharing = p.query_offsets ? p.sequences : 1;
  return p.sequence_over(0, {0, ceil_div(p.queries, sharing)}, {0, ceil_div(p.keys, sharing)}).band;
}

// A pass's jobs. Their lengths, in steps, are taken to be spread evenly around the mean.
struct Jobs {
  double count, longest, mean;
  double sections;  // They come in so many, each longest first.

  // One for each tile along `axis` of each of `heads`, which walks the other axis `walks` times.
  static Jobs of(const AttentionProblem& p, const Pace& pace, Axis axis, int heads, int walks,
                 double streamed_bytes) {
    const Band band = typical_band(p);
    const bool of_queries = axis == Axis::Queries;
    const int length = of_queries ? pace.queries : pace.keys;
    const int tiles = ceil_div(of_queries ? band.queries : band.keys, length);
    const auto steps = [&](int tile) {
      const Span own{tile * length, (tile + 1) * length};
      const Span visited = of_queries ? band.keys_of(own).tiles(pace.keys)
                                      : band.queries_of(own).tiles(pace.queries);
      return double(walks) * visited.size();
    };
    const double first = steps(0), middle = steps(tiles / 2), last = steps(tiles - 1);
    return {double(p.sequences) * heads * tiles, std::max({first, middle, last}),
            (first + 2 * middle + last) / 4, std::ceil(streamed_bytes / kSectionBytes)};
  }

  Jobs cut(int parts) const {
    return {count * parts, std::ceil(longest / parts) + kStepsAroundJob,
            mean / parts + kStepsAroundJob, sections};
  }

  // What all jobs have in common runs in whole waves. The rest evens out, unless the last section's
  // longest job outlasts that section's other work.
  double steps_on(int multiprocessors) const {
    constexpr double kLateness = 0.8;  // Of that job's start. The section before covers the rest.
    const double waves = count / multiprocessors, shortest = std::max(2 * mean - longest, 0.);
    if (waves <= 1) return longest;
    const double even = std::ceil(waves) * shortest + waves * (mean - shortest);
    const double overhang = sections > 1 ? std::max(longest - shortest - even / sections, 0.) : 0;
    return std::max(longest, even + kLateness * overhang);
  }
};

// Each part writes `result_bytes`, which the merge reads again.
template <class Allowed>
int best_parts(const Jobs& jobs, double step, double result_bytes, int multiprocessors, int most,
               Allowed allowed) {
  const double each_part = 2 * result_bytes / (kBytesInMicrosecond * multiprocessors);
  const double spread_evenly = step * jobs.count * jobs.mean / multiprocessors;
  int best = 1;
  double to_beat = (1 - kLeastGain) * step * jobs.cut(1).steps_on(multiprocessors);
  for (int parts = 2; parts <= most; ++parts) {
    const double merge = kLaunchMicroseconds + parts * each_part;
    if (spread_evenly + merge >= to_beat) break;
    const double time = step * jobs.cut(parts).steps_on(multiprocessors) + merge;
    if (allowed(parts) && time < to_beat) best = parts, to_beat = (1 - kLeastGain) * time;
  }
  return best;
}

}  // namespace

double key_and_value_bytes(const AttentionProblem& p) {
  return double(p.batch) * p.keys * p.kv_heads * (p.head_dim + p.value_dim) * size_of(p.dtype);
}

int count_key_shares(const AttentionForward& p, const Pace& pace, int multiprocessors) {
  const Jobs jobs = Jobs::of(p, pace, Axis::Queries, p.heads, 1, key_and_value_bytes(p));
  const double bytes = double(p.row_index(p.batch, 0, 0)) * p.value_dim * size_of(p.out_dtype());
  return best_parts(jobs, pace.step(2), bytes, multiprocessors, KeyShares::kMost,
                    [](int) { return true; });
}

int count_group_shares(const AttentionBackward& p, const Pace& pace, int multiprocessors) {
  const int group = p.group_size();
  const int row_bytes = (p.head_dim + p.value_dim) * size_of(p.dtype) + p.head_dim * sizeof(float);
  const double streamed = double(p.row_index(p.batch, 0, 0)) * row_bytes;
  const Jobs jobs = Jobs::of(p, pace, Axis::Keys, p.kv_heads, group, streamed);
  return best_parts(jobs, pace.step(5), key_and_value_bytes(p), multiprocessors, group,
                    [&](int parts) { return group % parts == 0; });
}

}  // namespace ft::gpu
