// Chooses attention's kernels, and runs them on tensors that they can read.
#include "gpu/attention/costs.h"
#include "gpu/attention/mods/exact_gradients.h"
#include "gpu/attention/outside.h"
#include "gpu/attention/pages.h"
#include "gpu/attention/paths.h"
#include "gpu/attention/repack.h"

namespace ft::gpu {
namespace {

// What head dims are padded to a multiple of. A row of float8 needs more to fill 16 bytes.
int dim_step(const AttentionProblem& p) { return p.key_dtype() == DType::Float8 ? 16 : 8; }

// lib/attention/paths.ts words these refusals for users.
void expect_path(const Context& context, const AttentionProblem& p) {
  require(vendor::has_path(context, p.path), "an attention path that this GPU has");
  require(p.dtype != DType::Float8 || p.path == AttentionPath::Sm90, "the sm90 path for float8");
}

void pad_dims(AttentionProblem& p) {
  p.head_dim = round_up(p.head_dim, dim_step(p));
  p.value_dim = round_up(p.value_dim, dim_step(p));
}

bool has_scores(const AttentionProblem& p) {
  return p.sequences > 0 && p.queries > 0 && p.keys > 0;
}

// Whether the decoding kernels have the problem's options.
bool can_decode(const AttentionProblem& p) {
  if (p.dtype == DType::Float8 || p.bias.data || p.query_segments || p.dropout.state) return false;
  if (p.mods) return p.mods->decodes && p.queries <= 16 && !p.query_offsets;
  return p.pages.table || !p.query_offsets;
}

// Where a tile of queries would be mostly padding, and there are keys enough to share out. They
// also have the only batch-invariant form.
bool is_decoding(const Context& context, const AttentionProblem& p) {
  constexpr int64_t kLeastPagedQueries =
      32;  // As a mean, where prompts and decoding share a batch.
  if (context.batch_invariant && !p.dropout.state) {
    require(p.dtype != DType::Float8 && !p.bias.data && !p.mods,
            "no float8, bias or mod, for batch invariance");
    return true;
  }
  if (!can_decode(p)) return false;
  if (p.mods) return true;
  if (!p.pages.table) return p.queries <= 16 && p.keys >= 256 && vendor::scores_as_decoding_does(p);
  return vendor::reads_pages(p)
             ? p.queries < kLeastPagedQueries * (p.query_offsets ? p.sequences : 1)
             : !is_worth_gathering(p);
}

// A lone query that sees all its keys has nothing that tells the heads of a group apart. So a large
// group can stand as the queries of one head, and fill a tall tile; `lse` lies the same either way.
// That takes more launches than decoding does, which only long caches repay.
bool take_group_as_queries(const Context& context, AttentionForward& p) {
  constexpr double kLeastGroup = 17, kLeastBytesOfAllHeads = 2e9;
  const int group = p.group_size();
  const bool has_like_heads = p.queries == 1 && !p.query_offsets && !p.reach.top_left &&
                              p.reach.left >= p.keys && !p.slopes && !p.sinks && !p.mods;
  if (!has_like_heads || group < kLeastGroup ||
      group * key_and_value_bytes(p) < kLeastBytesOfAllHeads || context.batch_invariant ||
      !can_decode(p) || !(p.pages.table ? vendor::reads_pages(p) : vendor::has_tall_tiles(p)))
    return false;
  for (HeadTensor* tensor : {&p.q, &p.out})
    tensor->position_stride = tensor->head_stride, tensor->head_stride *= group;
  p.queries = group, p.heads = p.kv_heads;
  p.reach = {kMaxSequence, kMaxSequence, false};
  return true;
}

void take_keys(Repacker& repacker, AttentionProblem& p, bool decoding) {
  const Operand operands[] = {like_k(p, p.k, p.head_dim), like_k(p, p.v, p.value_dim)};
  for (const Operand& operand : operands) repacker.input(operand);
  if (decoding || p.pages.table || !vendor::needs_packed_keys(p)) return;
  for (const Operand& operand : operands) repacker.input(operand, true);
}

Array floats(const float* data) { return {const_cast<float*>(data), DType::Float32}; }

}  // namespace

void run(const Context& context, const AttentionForward& given) {
  AttentionForward p = given;
  expect_path(context, p);
  if (!p.lse) {  // The kernels always write it.
    const int64_t rows = p.row_index(p.batch, 0, 0);
    p.lse = context.scratch.take<float>(2 * rows);
    p.lse_residual = p.lse + rows;
  }
  // The kernel for wide heads reads its keys and reports its faults as the decoding ones do.
  const bool decoding =
      has_scores(p) && (p.is_wide() || p.has_float8_cache ||
                        (!take_group_as_queries(context, p) && is_decoding(context, p)));
  require(!p.has_float8_cache || (can_decode(p) && !context.batch_invariant),
          "a float8 cache only where it can be decoded");
  Repacker repacker(context, dim_step(p));
  repacker.output(out_of(p));
  if (has_scores(p)) {
    repacker.input(like_q(p, p.q, p.head_dim));
    take_keys(repacker, p, decoding);
  } else {
    repacker.clear(out_of(p));
    copy<3>(context, {p.batch, p.heads, p.queries},
            {floats(p.lse), {p.row_index(1, 0, 0), p.queries, 1}}, {floats(p.sinks), {0, 1, 0}},
            -kInfinity);
    copy<1>(context, {p.row_index(p.batch, 0, 0)}, {floats(p.lse_residual), {1}}, {});
  }
  pad_dims(p);
  if (decoding) {
    p.is_wide() ? vendor::forward(context, p) : portable::decode(context, p);
    if (p.query_offsets) fill_outside(context, p);
  } else {
    fill_outside(context, p);
    if (has_scores(p) && p.pages.table && (!vendor::reads_pages(p) || is_worth_gathering(p)))
      gather_pages(context, p);
    if (has_scores(p)) vendor::forward(context, p);
  }
  repacker.finish();
}

void run(const Context& context, const AttentionBackward& given) {
  AttentionBackward p = given;
  expect_path(context, p);
  Repacker repacker(context, dim_step(p));
  for (const Operand& output :
       {like_q(p, p.dq, p.head_dim), like_k(p, p.dk, p.head_dim), like_k(p, p.dv, p.value_dim)}) {
    repacker.output(output);
    if (!has_scores(p)) repacker.clear(output);
  }
  if (has_scores(p)) {
    for (const Operand& input :
         {like_q(p, p.q, p.head_dim), out_of(p), like_q(p, p.d_out, p.value_dim)}) {
      repacker.input(input);
    }
    take_keys(repacker, p, false);
  } else {  // `out` is 0, which leaves softmax_d = 0 - d_lse.
    run(context, Pointwise{ScalarFunction::sub,
                           false,
                           1,
                           {p.row_index(p.batch, 0, 0)},
                           {floats(p.softmax_d), {1}},
                           {{}, {floats(p.d_lse), {1}}},
                           {}});
  }
  pad_dims(p);
  fill_outside(context, p);
  const ExactGradients exact(context, p);
  if (has_scores(p)) vendor::backward(context, p);
  exact.finish();
  repacker.finish();
}

}  // namespace ft::gpu
