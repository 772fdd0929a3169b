// Chooses attention's kernels, and first brings their tensors into the form that paths.h promises.
#include <vector>

#include "gpu/attention/mods/exact_gradients.h"
#include "gpu/attention/outside.h"
#include "gpu/attention/pages.h"
#include "gpu/attention/paths.h"
#include "gpu/kernels.h"

namespace ft::gpu {
namespace {

// What head dims are padded to a multiple of. A row of float8 needs more to fill 16 bytes.
int dim_step(const AttentionProblem& p) { return p.dtype == DType::Float8 ? 16 : 8; }

// One of a problem's tensors, with its sizes as [batch, position, head, dim].
struct Operand {
  HeadTensor& tensor;
  DType dtype;
  int64_t sizes[4];
};

Operand like_q(const AttentionProblem& p, HeadTensor& tensor, int dims) {
  return {tensor, p.dtype, {p.batch, p.queries, p.heads, dims}};
}

Operand out_of(AttentionProblem& p) {
  return {p.out, p.out_dtype(), {p.batch, p.queries, p.heads, p.value_dim}};
}

Operand like_k(const AttentionProblem& p, HeadTensor& tensor, int dims) {
  return {tensor,
          p.dtype,
          {p.pages.table ? p.pages.count : p.batch, p.pages.table ? p.pages.size : p.keys,
           p.kv_heads, dims}};
}

// Swaps each tensor that is misaligned, expanded, strided along its dim or of an odd width for a
// padded copy in scratch memory.
class Repacker {
 public:
  Repacker(const Context& context, int dim_step) : context_(context), dim_step_(dim_step) {}

  void input(const Operand& operand, bool always = false) {
    if (is_ready(operand) && !always) return;
    const Strided<4> given = strided(operand);
    const int64_t elements = repack(operand);
    if (operand.sizes[3] % dim_step_)
      copy<1>(context_, {elements}, {{operand.tensor.data, operand.dtype}, {1}}, {});
    copy(context_, operand.sizes, strided(operand), given);
  }

  void output(const Operand& operand) {
    if (is_ready(operand)) return;
    returns_.push_back({operand, strided(operand)});
    repack(operand);
  }

  void clear(const Operand& operand) const { copy(context_, operand.sizes, strided(operand), {}); }

  void finish() const {
    for (const auto& [operand, given] : returns_)
      copy(context_, operand.sizes, given, strided(operand));
  }

 private:
  static Strided<4> strided(const Operand& operand) {
    const HeadTensor& t = operand.tensor;
    return {{t.data, operand.dtype},
            {t.batch_stride, t.position_stride, t.head_stride, t.dim_stride}};
  }

  bool is_ready(const Operand& operand) const {
    const Strided<4> x = strided(operand);
    for (int dim = 0; dim < 3; ++dim) {
      if (operand.sizes[dim] > 1 &&
          (x.strides[dim] == 0 || x.strides[dim] * size_of(operand.dtype) % 16))
        return false;
    }
    return operand.sizes[3] % dim_step_ == 0 && x.strides[3] == 1 &&
           reinterpret_cast<uintptr_t>(x.data) % 16 == 0;
  }

  // Returns the copy's count of elements.
  int64_t repack(const Operand& operand) const {
    const int64_t head = round_up(operand.sizes[3], dim_step_), row = head * operand.sizes[2],
                  entry = row * operand.sizes[1];
    operand.tensor = {
        context_.scratch.take<char>(entry * operand.sizes[0] * size_of(operand.dtype)), entry, row,
        head, 1};
    return entry * operand.sizes[0];
  }

  const Context& context_;
  int dim_step_;
  std::vector<std::pair<Operand, Strided<4>>> returns_;
};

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

// Whether the decoding kernels have the problem's options. Only they read pages.
bool can_decode(const AttentionProblem& p) {
  if (p.dtype == DType::Float8 || p.bias.data || p.query_segments || p.dropout.state) return false;
  if (p.mods) return p.mods->decodes && p.queries <= 16 && !p.query_offsets;
  return p.pages.table || !p.query_offsets;
}

// A tile of queries would be mostly padding, and there are keys enough to share out.
bool is_decoding(const AttentionProblem& p) {
  if (!can_decode(p)) return false;
  if (p.mods) return true;
  if (p.pages.table) return !is_worth_gathering(p);
  return p.queries <= 16 && p.keys >= 256 && vendor::scores_as_decoding_does(p);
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
  Repacker repacker(context, dim_step(p));
  repacker.output(out_of(p));
  if (has_scores(p)) {
    repacker.input(like_q(p, p.q, p.head_dim));
    take_keys(repacker, p, is_decoding(p));
  } else {
    repacker.clear(out_of(p));
    copy<3>(context, {p.batch, p.heads, p.queries},
            {floats(p.lse), {p.row_index(1, 0, 0), p.queries, 1}}, {floats(p.sinks), {0, 1, 0}},
            -kInfinity);
    copy<1>(context, {p.row_index(p.batch, 0, 0)}, {floats(p.lse_residual), {1}}, {});
  }
  pad_dims(p);
  if (has_scores(p) && is_decoding(p)) {
    portable::decode(context, p);
    if (p.query_offsets) fill_outside(context, p);
  } else {
    fill_outside(context, p);
    if (has_scores(p) && p.pages.table) gather_pages(context, p);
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
