// The stored probabilities that tests ask for: a thread to each, straight from the definition.
#include "common/score.h"
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

FT_DEVICE float weight_of(const AttentionWeights& p, const Sequence& s, int head, int query, int key) {
  const int64_t row = s.first_query + query, column = s.first_key + key;
  const int64_t q = p.q.offset(s.entry, row, head), k = p.k.offset(s.entry, column, head / p.group_size());
  float product = 0.f;
  for (int dim = 0; dim < p.head_dim; ++dim) {
    product += load({p.q.data, p.dtype}, q + dim * p.q.dim_stride)[0] * load({p.k.data, p.dtype}, k + dim * p.k.dim_stride)[0];
  }
  const float bias = p.bias.data ? bias_term(load(p.bias, p.bias.offset(s.entry, head, row, column))[0], p.bias.dtype) : 0.f;
  const float score = score_of(p, s, head, query, key, product, bias);
  const float weight = score == -kInfinity ? 0.f : expf(score - p.lse[p.row_index(s.entry, head, row)]);
  return p.dropout.state && !DropoutMask(p.dropout, s.index, head).keeps_score(query, key) ? -weight : weight;
}

__global__ void store_weights(const FT_GRID_CONSTANT AttentionWeights p, int64_t count) {
  const int64_t index = thread_index();
  if (index >= count) return;
  const int64_t line = index / p.columns, slice = line / p.rows;
  const int key = index % p.columns, query = line % p.rows;
  const Sequence sequence = p.sequence(slice / p.heads);
  const bool inside = query < sequence.band.queries && key < sequence.band.keys;
  p.weights[index] = inside ? weight_of(p, sequence, slice % p.heads, query, key) : 0.f;
}

}  // namespace

void run(const Context& context, const AttentionWeights& kernel) {
  const int64_t count = int64_t(kernel.sequences) * kernel.heads * kernel.rows * kernel.columns;
  launch(context, store_weights, thread_for_each(count), kernel, count);
}

}  // namespace ft::gpu
