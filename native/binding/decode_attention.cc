// Attention's share of decode.cc. lib/attention/launches.ts writes these launches.
#include "binding/decode_mods.h"
#include "binding/operands.h"
#include "common/mods.h"

namespace ft {
namespace {

using Sizes = std::initializer_list<int64_t>;

int32_t bounded(int64_t value, int64_t low, int64_t high) {
  require(low <= value && value <= high, "attention sizes within their limits");
  return int32_t(value);
}

HeadTensor head_tensor(const TensorView& view, DType dtype, Sizes shape, bool output = false) {
  require(view.dtype == dtype && view.has_shape(shape), "attention tensors that agree");
  require(!output || view.strides[3] == 1, "an output that is dense along its head dim");
  return {view.data, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

ScoreTensor score_tensor(const TensorView& view, const AttentionProblem& p) {
  if (!view) return {};
  require((is_floating(view.dtype) || view.dtype == DType::Bool) &&
              view.has_shape({p.batch, p.heads, p.queries, p.keys}),
          "a bias for each score");
  return {view, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

// Gives the positions that each of `batch` sequences can have in `cache`.
int32_t decode_pages(const TensorView& table, const TensorView& cache, int32_t batch,
                     Pages& pages) {
  const int32_t rows = bounded(cache.sizes[1], 0, kMaxSequence);
  if (!table) return require(cache.sizes[0] == batch, "one batch size"), rows;
  require(table.rank == 2 && table.sizes[0] == batch, "a row of pages for each sequence");
  pages = {ints(table, table.count()), bounded(cache.sizes[0], 1, INT32_MAX),
           bounded(rows, 1, kMaxSequence), bounded(table.sizes[1], 0, kMaxSequence)};
  return bounded(int64_t(pages.per_sequence) * rows, 0, kMaxSequence);
}

int64_t row_count(const AttentionProblem& p) { return p.row_index(p.batch, 0, 0); }

// The tensors that place each sequence in q and k.
void decode_sequences(Arguments& arguments, AttentionProblem& p, bool may_be_paged) {
  const TensorView& query_offsets = arguments.optional();
  p.sequences = query_offsets ? bounded(query_offsets.count() - 1, 0, INT32_MAX - 1) : p.batch;
  p.query_offsets = ints(query_offsets, p.sequences + int64_t(1));
  p.key_offsets = ints(arguments.optional(), p.sequences + int64_t(1));
  p.key_lengths = ints(arguments.optional(), p.sequences);
  p.key_starts = ints(arguments.optional(), p.sequences);
  require(p.key_offsets ? p.query_offsets != nullptr : !p.query_offsets || may_be_paged,
          "offsets in pairs");
  require(!p.query_offsets || p.batch == 1, "packed tensors with a batch of one");
}

void decode_options(Arguments& arguments, AttentionProblem& p) {
  p.query_segments = ints(arguments.optional(), int64_t(p.batch) * p.queries);
  p.key_segments = ints(arguments.optional(), int64_t(p.batch) * p.keys);
  p.slopes = floats(arguments.optional(), int64_t(p.sequences) * p.heads);
  p.sinks = floats(arguments.optional(), p.heads);
  p.bias = score_tensor(arguments.optional(), p);
  p.dropout.state = random_state(arguments.optional());
  require(!p.query_segments == !p.key_segments, "segments in pairs");
  require(!p.pages.table || !p.query_offsets || !(p.key_offsets || p.query_segments || p.bias.data),
          "packed queries over pages with no key offsets, segments or bias");

  p.path = AttentionPath(arguments.integer(0, int64_t(AttentionPath::PortableMfma)));
  p.reach = {int32_t(arguments.integer(0, kMaxSequence)),
             int32_t(arguments.integer(0, kMaxSequence)), arguments.flag()};
  p.scale = float(arguments.number());
  p.softcap = float(arguments.number());
  require(std::isfinite(p.scale) && std::isfinite(p.softcap) && p.softcap >= 0,
          "a finite scale and softcap");
  decode_probability(arguments, p.dropout.threshold, p.dropout.scale);
  p.dropout.first_sequence = int32_t(arguments.integer(0, INT32_MAX));
  p.dropout.first_head = int32_t(arguments.integer(0, INT32_MAX));
}

void decode_problem(Arguments& arguments, AttentionProblem& p, bool forward) {
  const TensorView &q = arguments.tensor(), &k = arguments.tensor(), &v = arguments.tensor();
  require(q.rank == 4 && k.rank == 4 && v.rank == 4 &&
              (is_floating(q.dtype) || q.dtype == DType::Float8),
          "floating q, k and v of rank 4");
  p.dtype = q.dtype;
  p.batch = bounded(q.sizes[0], 0, INT32_MAX);
  p.queries = bounded(q.sizes[1], 0, kMaxSequence);
  p.heads = bounded(q.sizes[2], 1, INT32_MAX);
  p.kv_heads = bounded(k.sizes[2], 1, p.heads);
  require(p.heads % p.kv_heads == 0, "whole groups of heads");
  p.head_dim = bounded(q.sizes[3], 1, kMaxHeadDim);
  p.value_dim = bounded(v.sizes[3], 1, kMaxHeadDim);
  p.q = head_tensor(q, p.dtype, {p.batch, p.queries, p.heads, p.head_dim});
  p.k = head_tensor(k, p.dtype, {k.sizes[0], k.sizes[1], p.kv_heads, p.head_dim});
  p.v = head_tensor(v, p.dtype, {k.sizes[0], k.sizes[1], p.kv_heads, p.value_dim});
  p.out = head_tensor(arguments.tensor(), p.out_dtype(), {p.batch, p.queries, p.heads, p.value_dim},
                      forward);
  p.lse = floats(arguments.tensor(), row_count(p));
  p.lse_residual = floats(arguments.tensor(), row_count(p));
  const TensorView& table = arguments.optional();
  decode_sequences(arguments, p, bool(table));
  p.keys = decode_pages(table, k, table ? p.sequences : p.batch, p.pages);
  require(forward || !p.pages.table, "pages only in the forward pass");
  decode_options(arguments, p);
}

void decode_descale(Arguments& arguments, AttentionProblem& p) {
  for (const float** factors : {&p.descale.q, &p.descale.k, &p.descale.v})
    *factors = floats(arguments.optional(), int64_t(p.batch) * p.kv_heads);
  require(p.is_plain() && !arguments.tensors_left(), "float8 with no option but the band");
}

}  // namespace

void decode(Arguments& arguments, AttentionForward& p) {
  decode_problem(arguments, p, true);
  if (p.dtype == DType::Float8) return decode_descale(arguments, p);
  if (arguments.tensors_left()) decode_mods(arguments, p, false);
}

void decode(Arguments& arguments, AttentionBackward& p) {
  decode_problem(arguments, p, false);
  p.d_out = head_tensor(arguments.tensor(), p.dtype, {p.batch, p.queries, p.heads, p.value_dim});
  p.d_lse = floats(arguments.optional(), row_count(p));
  p.dq = head_tensor(arguments.tensor(), p.dtype, {p.batch, p.queries, p.heads, p.head_dim}, true);
  p.dk = head_tensor(arguments.tensor(), p.dtype, {p.batch, p.keys, p.kv_heads, p.head_dim}, true);
  p.dv = head_tensor(arguments.tensor(), p.dtype, {p.batch, p.keys, p.kv_heads, p.value_dim}, true);
  p.softmax_d = floats(arguments.tensor(), row_count(p));
  p.d_bias = score_tensor(arguments.optional(), p);
  require(!p.d_bias.data || (p.d_bias.dtype == kFloat && p.bias.data),
          "a float32 gradient, for a bias");
  p.deterministic = arguments.flag();
  if (arguments.tensors_left()) decode_mods(arguments, p, true);
}

void decode(Arguments& arguments, AttentionWeights& p) {
  decode_problem(arguments, p, false);
  const TensorView& weights = arguments.tensor();
  require(weights.rank == 4 && weights.sizes[0] == p.sequences && weights.sizes[1] == p.heads,
          "weights for each sequence and head");
  p.weights = floats(weights, weights.count());
  p.rows = bounded(weights.sizes[2], 0, kMaxSequence);
  p.columns = bounded(weights.sizes[3], 0, kMaxSequence);
}

void decode(Arguments& arguments, ClassifyBlocks& p) {
  p.batch = p.sequences = int32_t(arguments.integer(0, INT32_MAX));
  p.heads = int32_t(arguments.integer(1, INT32_MAX));
  p.queries = int32_t(arguments.integer(0, kMaxSequence));
  p.keys = int32_t(arguments.integer(0, kMaxSequence));
  decode_sequences(arguments, p, true);
  decode_mods(arguments, p, false);
  require(p.mods->mask.step_count > 0, "a mask mod");
}

void decode(Arguments& arguments, CacheAppend& p) {
  const TensorView &fresh = arguments.tensor(), &cache = arguments.tensor();
  require(fresh.rank == 4 && cache.rank == 4 && is_floating(fresh.dtype),
          "floating tensors of rank 4");
  p.dtype = fresh.dtype;
  p.batch = bounded(fresh.sizes[0], 0, INT32_MAX);
  p.count = bounded(fresh.sizes[1], 0, kMaxSequence);
  p.heads = bounded(fresh.sizes[2], 1, INT32_MAX);
  p.dims = bounded(fresh.sizes[3], 1, INT32_MAX);
  p.fresh = head_tensor(fresh, p.dtype, {p.batch, p.count, p.heads, p.dims});
  p.cache = head_tensor(cache, p.dtype, {cache.sizes[0], cache.sizes[1], p.heads, p.dims});
  p.lengths = ints(arguments.tensor(), p.batch);
  p.capacity = decode_pages(arguments.optional(), cache, p.batch, p.pages);
}

}  // namespace ft
