// The stored probabilities that tests ask for: a warp to each row, straight from the definition.
#include "common/score.h"
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

FT_DEVICE float compute_score(const AttentionWeights& p, const Sequence& s, int head, int query,
                              int key) {
  const int64_t row = s.first_query + query, column = s.first_key + key;
  const int64_t q = p.q.offset(s.entry, row, head),
                k = p.k.offset(s.entry, column, head / p.group_size());
  float product = 0.f;
  for (int dim = 0; dim < p.head_dim; ++dim) {
    product += load({p.q.data, p.dtype}, q + dim * p.q.dim_stride)[0] *
               load({p.k.data, p.dtype}, k + dim * p.k.dim_stride)[0];
  }
  const float bias =
      p.bias.data
          ? bias_term(load(p.bias, p.bias.offset(s.entry, head, row, column))[0], p.bias.dtype)
          : 0.f;
  return score_of(p, s, head, query, key, product, bias);
}

// A row is normalised by its own sum. `lse` comes from scores that were rounded another way, and
// the exponential would magnify the difference.
__global__ void store_weights(const FT_GRID_CONSTANT AttentionWeights p, int64_t lines) {
  const int64_t line = thread_index() / kWarpSize, slice = line / p.rows;
  if (line >= lines) return;
  const int lane = threadIdx.x % kWarpSize, head = slice % p.heads, query = line % p.rows;
  const Sequence s = p.sequence(slice / p.heads);
  const int keys = query < s.band.queries ? s.band.keys : 0;
  const float sink = p.sinks ? p.sinks[head] : -kInfinity;
  const auto score = [&](int key) { return compute_score(p, s, head, query, key); };

  float peak = sink, sum = 0.f;
  for (int key = lane; key < keys; key += kWarpSize) peak = fmaxf(peak, score(key));
  peak = across_team<kWarpSize>(peak, [](float a, float b) { return fmaxf(a, b); });
  for (int key = lane; key < keys; key += kWarpSize) sum += expf(score(key) - peak);
  sum = team_sum<kWarpSize>(sum) + expf(sink - peak);

  for (int key = lane; key < p.columns; key += kWarpSize) {
    const float weight = key < keys && peak > -kInfinity ? expf(score(key) - peak) / sum : 0.f;
    const bool dropped = key < keys && p.dropout.state &&
                         !DropoutMask(p.dropout, s.index, head).keeps_score(query, key);
    p.weights[line * p.columns + key] = dropped ? -weight : weight;
  }
}

}  // namespace

void run(const Context& context, const AttentionWeights& kernel) {
  const int64_t lines = int64_t(kernel.sequences) * kernel.heads * kernel.rows;
  launch(context, store_weights, thread_for_each(lines * kWarpSize), kernel, lines);
}

}  // namespace ft::gpu
