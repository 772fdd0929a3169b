// Attention's share of decode.cc. lib/attention/launches.ts writes these launches.
#include "binding/decode_mods.h"
#include "binding/operands.h"
#include "common/mods.h"

namespace ft {
namespace {

using Sizes = std::initializer_list<int64_t>;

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

void decode_sequences(const args::Sequences& given, AttentionProblem& p, bool may_be_paged) {
  const TensorView& query_offsets = given.cu_seqlens_q;
  p.sequences = query_offsets ? bounded(query_offsets.count() - 1, 0, INT32_MAX - 1) : p.batch;
  p.query_offsets = ints(query_offsets, p.sequences + int64_t(1));
  p.key_offsets = ints(given.cu_seqlens_kv, p.sequences + int64_t(1));
  p.key_lengths = ints(given.kv_lengths, p.sequences);
  p.key_starts = ints(given.kv_starts, p.sequences);
  require(p.key_offsets ? p.query_offsets != nullptr : !p.query_offsets || may_be_paged,
          "offsets in pairs");
  require(!p.query_offsets || p.batch == 1, "packed tensors with a batch of one");
}

void decode_options(const args::Attention& given, AttentionProblem& p) {
  p.query_segments = ints(given.segment_ids_q, int64_t(p.batch) * p.queries);
  p.key_segments = ints(given.segment_ids_kv, int64_t(p.batch) * p.keys);
  p.slopes = floats(given.alibi_slopes, int64_t(p.sequences) * p.heads);
  p.sinks = floats(given.sinks, p.heads);
  p.bias = score_tensor(given.bias, p);
  p.dropout.state = random_state(given.rng_state);
  require(!p.query_segments == !p.key_segments, "segments in pairs");
  require(!p.pages.table || !p.query_offsets || !(p.key_offsets || p.query_segments || p.bias.data),
          "packed queries over pages with no key offsets, segments or bias");

  p.path = given.path;
  p.reach = {bounded(given.left, 0, kMaxSequence), bounded(given.right, 0, kMaxSequence),
             given.top_left};
  p.scale = float(given.scale);
  p.softcap = float(given.softcap);
  require(std::isfinite(p.scale) && std::isfinite(p.softcap) && p.softcap >= 0,
          "a finite scale and softcap");
  decode_probability(given.dropout, p.dropout.threshold, p.dropout.scale);
  p.dropout.first_sequence = bounded(given.batch_offset, 0, INT32_MAX);
  p.dropout.first_head = bounded(given.head_offset, 0, INT32_MAX);
}

void decode_problem(const args::Attention& given, AttentionProblem& p, bool forward) {
  const TensorView &q = given.q, &k = given.k, &v = given.v;
  require(q.rank == 4 && k.rank == 4 && v.rank == 4 &&
              (is_floating(q.dtype) || q.dtype == DType::Float8),
          "floating q, k and v of rank 4");
  p.dtype = q.dtype;
  p.has_float8_cache = k.dtype == DType::Float8 && size_of(q.dtype) == 2;
  p.batch = bounded(q.sizes[0], 0, INT32_MAX);
  p.queries = bounded(q.sizes[1], 0, kMaxSequence);
  p.heads = bounded(q.sizes[2], 1, INT32_MAX);
  p.kv_heads = bounded(k.sizes[2], 1, p.heads);
  require(p.heads % p.kv_heads == 0, "whole groups of heads");
  p.head_dim = bounded(q.sizes[3], 1, kMaxWideHeadDim);
  p.value_dim = bounded(v.sizes[3], 1, kMaxWideValueDim);
  p.q = head_tensor(q, p.dtype, {p.batch, p.queries, p.heads, p.head_dim});
  p.k = head_tensor(k, p.key_dtype(), {k.sizes[0], k.sizes[1], p.kv_heads, p.head_dim});
  p.v = head_tensor(v, p.key_dtype(), {k.sizes[0], k.sizes[1], p.kv_heads, p.value_dim});
  p.out =
      head_tensor(given.out, p.out_dtype(), {p.batch, p.queries, p.heads, p.value_dim}, forward);
  p.lse = floats(given.lse, row_count(p));
  p.lse_residual = floats(given.lse_residual, row_count(p));
  require(!given.lse == !given.lse_residual && (forward || given.lse),
          "both parts of lse, which only a forward pass may leave out");
  const TensorView& table = given.block_table;
  decode_sequences(given.sequences, p, bool(table));
  p.keys = decode_pages(table, k, table ? p.sequences : p.batch, p.pages);
  require(forward || (!p.pages.table && p.key_dtype() != DType::Float8),
          "pages and float8 only in the forward pass");
  decode_options(given, p);
  require(
      !p.is_wide() || (forward && p.path == AttentionPath::Sm90 && size_of(p.key_dtype()) == 2 &&
                       !p.has_score_terms() && !p.query_segments && !p.dropout.state),
      "head dims of up to 256, but in Hopper's plain forward pass");
}

}  // namespace

void decode(const args::AttentionForward& given, AttentionForward& p) {
  decode_problem(given.problem, p, true);
  if (given.mods) decode_mods(*given.mods, p, false);
  require(!p.is_wide() || !p.mods, "head dims of up to 256, for mods");
  if (p.key_dtype() != DType::Float8) return;
  const int64_t factors = int64_t(p.sequences) * p.kv_heads;
  p.descale = {floats(given.descale_q, factors), floats(given.descale_k, factors),
               floats(given.descale_v, factors)};
  require(!p.mods, "float8 with no mods");
  if (p.has_float8_cache) {
    require(p.path == AttentionPath::Sm90 || p.path == AttentionPath::PortableSm80 ||
                p.path == AttentionPath::PortableSm86,
            "a path that decodes a float8 cache");
  } else {
    require(
        !p.has_score_terms() && !p.query_segments && !p.sinks && !p.pages.table && !p.dropout.state,
        "float8 with no option but the band and ragged sequences");
  }
}

void decode(const args::AttentionBackward& given, AttentionBackward& p) {
  decode_problem(given.problem, p, false);
  p.d_out = head_tensor(given.d_out, p.dtype, {p.batch, p.queries, p.heads, p.value_dim});
  p.d_lse = floats(given.d_lse, row_count(p));
  p.dq = head_tensor(given.dq, p.dtype, {p.batch, p.queries, p.heads, p.head_dim}, true);
  p.dk = head_tensor(given.dk, p.dtype, {p.batch, p.keys, p.kv_heads, p.head_dim}, true);
  p.dv = head_tensor(given.dv, p.dtype, {p.batch, p.keys, p.kv_heads, p.value_dim}, true);
  p.softmax_d = floats(given.softmax_d, row_count(p));
  p.d_bias = score_tensor(given.d_bias, p);
  require(!p.d_bias.data || (p.d_bias.dtype == kFloat && p.bias.data),
          "a float32 gradient, for a bias");
  p.deterministic = given.deterministic;
  if (given.mods) decode_mods(*given.mods, p, true);
}

void decode(const args::AttentionWeights& given, AttentionWeights& p) {
  decode_problem(given.problem, p, false);
  const TensorView& weights = given.weights;
  require(weights.rank == 4 && weights.sizes[0] == p.sequences && weights.sizes[1] == p.heads,
          "weights for each sequence and head");
  p.weights = floats(weights, weights.count());
  p.rows = bounded(weights.sizes[2], 0, kMaxSequence);
  p.columns = bounded(weights.sizes[3], 0, kMaxSequence);
}

void decode(const args::ClassifyBlocks& given, ClassifyBlocks& p) {
  p.batch = p.sequences = bounded(given.batch, 0, INT32_MAX);
  p.heads = bounded(given.heads, 1, INT32_MAX);
  p.queries = bounded(given.queries, 0, kMaxSequence);
  p.keys = bounded(given.keys, 0, kMaxSequence);
  decode_sequences(given.sequences, p, true);
  decode_mods(given.mods, p, false);
  require(p.mods->mask.step_count > 0, "a mask mod");
}

void decode(const args::ListKeys& given, ListKeys& p) {
  const TensorView& indices = given.indices;
  require(indices.rank == 4, "indices of rank 4");
  p.batch = bounded(indices.sizes[0], 0, INT32_MAX);
  p.queries = bounded(indices.sizes[1], 0, kMaxSequence);
  p.sets = bounded(indices.sizes[2], 1, INT32_MAX);
  p.count = bounded(indices.sizes[3], 1, kMaxSequence);
  p.keys = bounded(given.keys, 0, kMaxSequence);
  require(double(p.batch) * p.keys * p.sets <= INT32_MAX, "fewer than 2^31 keys in all");
  p.indices = ints(indices, indices.count());
  p.firsts = ints(given.firsts, p.rows() / p.sets);
  p.ends = ints(given.ends, p.rows() / p.sets);
  p.table = ints(given.table, indices.count());
  p.lengths = ints(given.lengths, p.rows());
}

void decode(const args::CacheAppend& given, CacheAppend& p) {
  const TensorView &fresh = given.fresh, &cache = given.cache;
  require(fresh.rank == 4 && cache.rank == 4 &&
              (is_floating(fresh.dtype) || fresh.dtype == DType::Float8),
          "floating tensors of rank 4");
  p.dtype = fresh.dtype;
  p.batch = bounded(fresh.sizes[0], 0, INT32_MAX);
  p.count = bounded(fresh.sizes[1], 0, kMaxSequence);
  p.heads = bounded(fresh.sizes[2], 1, INT32_MAX);
  p.dims = bounded(fresh.sizes[3], 1, INT32_MAX);
  p.fresh = head_tensor(fresh, p.dtype, {p.batch, p.count, p.heads, p.dims});
  p.cache = head_tensor(cache, p.dtype, {cache.sizes[0], cache.sizes[1], p.heads, p.dims});
  p.lengths = ints(given.lengths, p.batch);
  p.capacity = decode_pages(given.block_table, cache, p.batch, p.pages);
}

}  // namespace ft
