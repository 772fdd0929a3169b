#include "gpu/attention/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gpu/attention/plan.h"

namespace ft::gpu {
namespace {

constexpr double kLaunchMicroseconds = 4;
constexpr double kBytesInMicrosecond = 20e3;  // A multiprocessor's share of the memory's bandwidth.
constexpr double kLeastGain = 0.03;           // The estimate is no better than this.

// Of a sequence of the mean lengths.
Band typical_band(const AttentionProblem& p) {
  const int32_t sharing = p.query_offsets ? p.sequences : 1;
  return p
      .sequence_over(0, {0, ceil_div(p.queries, sharing)},
                     {0, ceil_div(p.keys, p.pages.table ? 1 : sharing)})
      .band;
}

// A pass's jobs. Their lengths, in steps, are taken to be spread evenly around the mean.
struct Jobs {
  double count, longest, mean;
  double sections;  // They come in so many, each longest first.
  double around;    // The pace's steps around each.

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
            (first + 2 * middle + last) / 4, std::ceil(streamed_bytes / kSectionBytes),
            pace.steps_around_job};
  }

  Jobs cut(int parts) const {
    return {count * parts, std::ceil(longest / parts) + around, mean / parts + around, sections,
            around};
  }

  double shortest() const { return std::max(2 * mean - longest, 0.); }

  // What all jobs have in common runs in whole waves. The rest evens out, unless the last section's
  // longest job outlasts that section's other work.
  double steps_on(int blocks) const {
    constexpr double kLateness = 0.8;  // Of that job's start. The section before covers the rest.
    const double waves = count / blocks;
    if (waves <= 1) return longest;
    const double even = std::ceil(waves) * shortest() + waves * (mean - shortest());
    const double overhang = sections > 1 ? std::max(longest - shortest() - even / sections, 0.) : 0;
    return std::max(longest, even + kLateness * overhang);
  }
};

// A block runs faster while it has its multiprocessor to itself, up to a point.
double microseconds_of(const Jobs& jobs, const Pace& pace, int products, int multiprocessors) {
  constexpr double kAlone = 0.55;
  const double sharing =
      std::clamp(std::ceil(jobs.count / multiprocessors) / pace.blocks, kAlone, 1.);
  return sharing * pace.step(products) * jobs.steps_on(pace.blocks * multiprocessors);
}

double microseconds_to_move(double bytes, int multiprocessors) {
  return bytes / (kBytesInMicrosecond * multiprocessors);
}

struct Cut {
  int parts;
  double microseconds;
};

// Each part writes `result_bytes`, which the merge reads again.
template <class Allowed>
Cut best_cut(const Jobs& jobs, const Pace& pace, int products, double result_bytes,
             int multiprocessors, int most, Allowed allowed) {
  const double each_part = microseconds_to_move(2 * result_bytes, multiprocessors);
  const double spread_evenly =
      pace.step(products) * jobs.count * jobs.mean / (pace.blocks * multiprocessors);
  Cut best{1, microseconds_of(jobs.cut(1), pace, products, multiprocessors)};
  for (int parts = 2; parts <= most; ++parts) {
    const double merge = kLaunchMicroseconds + parts * each_part;
    const double to_beat = (1 - kLeastGain) * best.microseconds;
    if (spread_evenly + merge >= to_beat) break;
    const double time = microseconds_of(jobs.cut(parts), pace, products, multiprocessors) + merge;
    if (allowed(parts) && time < to_beat) best = {parts, time};
  }
  return best;
}

double out_bytes(const AttentionProblem& p) {
  return double(p.row_index(p.batch, 0, 0)) * p.value_dim * size_of(p.out_dtype());
}

Cut best_forward_cut(const AttentionForward& p, const Pace& pace, int multiprocessors) {
  const Jobs jobs = Jobs::of(p, pace, Axis::Queries, p.heads, 1, key_and_value_bytes(p));
  return best_cut(jobs, pace, 2, out_bytes(p), multiprocessors, KeyShares::kMost,
                  [](int) { return true; });
}

// What streams past the keys for each query: q, d_out, and the sums of dQ.
int streamed_row_bytes(const AttentionProblem& p) {
  return (p.head_dim + p.value_dim) * size_of(p.dtype) + p.head_dim * sizeof(float);
}

Jobs backward_jobs(const AttentionBackward& p, const Pace& pace) {
  const double streamed = double(p.row_index(p.batch, 0, 0)) * streamed_row_bytes(p);
  return Jobs::of(p, pace, Axis::Keys, p.kv_heads, p.group_size(), streamed);
}

}  // namespace

double key_and_value_bytes(const AttentionProblem& p) {
  return double(p.batch) * p.keys * p.kv_heads * (p.head_dim + p.value_dim) * size_of(p.dtype);
}

int count_key_shares(const AttentionForward& p, const Pace& pace, int multiprocessors) {
  return best_forward_cut(p, pace, multiprocessors).parts;
}

// Rows are shared out in groups that divide both tiles, and a group with none costs half as much.
bool is_faster(const AttentionForward& p, const Pace& other, const Pace& usual,
               int multiprocessors) {
  constexpr double kClearly = 0.95;
  const double least =
      microseconds_to_move(key_and_value_bytes(p) + 2 * out_bytes(p), multiprocessors);
  const double used = round_up(p.queries, std::gcd(other.queries, usual.queries));
  const auto time = [&](const Pace& pace) {
    const double busy = (1 + used / round_up(p.queries, pace.queries)) / 2;
    return std::max(busy * best_forward_cut(p, pace, multiprocessors).microseconds, least);
  };
  return time(other) < kClearly * time(usual);
}

int count_group_shares(const AttentionBackward& p, const Pace& pace, int multiprocessors) {
  const int group = p.group_size();
  return best_cut(backward_jobs(p, pace), pace, 5, key_and_value_bytes(p), multiprocessors, group,
                  [&](int parts) { return group % parts == 0; })
      .parts;
}

bool turns_pay(const AttentionBackward& p, const Pace& pace, int multiprocessors) {
  constexpr double kStepsForTurn = 1.2;  // From one tile's addition to the next one's.
  constexpr double kWaiting = 0.15;      // The share of their time that jobs lose so.
  const Jobs jobs = backward_jobs(p, pace).cut(1);
  const double free = microseconds_of(jobs, pace, 5, multiprocessors);
  const int turns = ceil_div(typical_band(p).keys, pace.keys) - 1;
  const double chain = (turns * kStepsForTurn + jobs.shortest()) * pace.step(5);
  // Clearing the sums, reading them again, and writing dQ.
  const double spared =
      double(p.row_index(p.batch, 0, 0)) * p.head_dim * (2 * sizeof(float) + size_of(p.dtype));
  return turns == 0 ||
         std::max((1 + kWaiting) * free, chain) <
             free + kLaunchMicroseconds + microseconds_to_move(spared, multiprocessors);
}

// The more heads, the further a job starts behind the one that it waits for. But what that one has
// streamed must still be in L2. Uneven jobs drift together, and need more room.
int count_chained_heads(const AttentionBackward& p, const Pace& pace) {
  constexpr double kEvenBytes = 20 << 20, kLeastUneven = 12;
  const Jobs jobs = backward_jobs(p, pace).cut(1);
  const double unevenness = jobs.longest / jobs.mean;
  const double streamed = double(round_up(typical_band(p).queries, pace.queries)) * p.group_size() *
                          streamed_row_bytes(p);
  return int(std::max(unevenness * kEvenBytes / streamed, 1 + (unevenness - 1) * kLeastUneven));
}

}  // namespace ft::gpu
