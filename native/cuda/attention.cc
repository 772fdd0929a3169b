// Chooses attention's kernels, and brings their inputs into a form that they can read.
#include "cuda/sm90/attention.h"

#include "cuda/sm90/tensor_map.h"
#include "gpu/kernels.h"

namespace ft::gpu {
namespace {

// One of a problem's tensors, with its sizes.
struct Operand {
  HeadTensor& tensor;
  int32_t positions, heads, dims;
};

class Preparer {
 public:
  // lib/attention/paths.ts words these refusals for users.
  Preparer(const Context& context, const AttentionProblem& problem)
      : context_(context), problem_(problem) {
    require(context.capability == 90, "a Hopper GPU for attention");
    require(size_of(problem.dtype) == 2, "float16 or bfloat16 for attention");
    require(problem.head_dim % 8 == 0 && problem.value_dim % 8 == 0,
            "head dims that are multiples of 8");
  }

  bool has_scores() const {
    return problem_.batch > 0 && problem_.band.queries > 0 && problem_.band.keys > 0;
  }

  // An input that TMA cannot reach (misaligned, expanded, strided along its dim) is copied first.
  void input(Operand operand) const {
    if (is_tileable(operand)) return;
    const int64_t row = int64_t(operand.heads) * operand.dims, entry = row * operand.positions;
    const HeadTensor packed{context_.scratch.take<uint16_t>(problem_.batch * entry), entry, row,
                            operand.dims, 1};
    copy(context_, {problem_.batch, operand.positions, operand.heads, operand.dims},
         strided(packed), strided(operand.tensor));
    operand.tensor = packed;
  }

  // With no scores to compute, an output is just zeros.
  void output(Operand operand) const {
    if (has_scores()) return require(is_tileable(operand), "aligned attention outputs");
    copy(context_, {problem_.batch, operand.positions, operand.heads, operand.dims},
         strided(operand.tensor), {});
  }

  Strided<1> rows(const float* data) const {
    return {{const_cast<float*>(data), DType::Float32}, {1}};
  }
  int64_t row_count() const { return problem_.row_index(problem_.batch, 0, 0); }

 private:
  bool is_tileable(Operand operand) const {
    return sm90::is_tileable(operand.tensor, problem_.batch, operand.positions, operand.heads);
  }

  Strided<4> strided(const HeadTensor& t) const {
    return {{t.data, problem_.dtype},
            {t.batch_stride, t.position_stride, t.head_stride, t.dim_stride}};
  }

  const Context& context_;
  const AttentionProblem& problem_;
};

Operand like_q(const AttentionProblem& p, HeadTensor& t) {
  return {t, p.band.queries, p.heads, p.head_dim};
}
Operand like_k(const AttentionProblem& p, HeadTensor& t) {
  return {t, p.band.keys, p.kv_heads, p.head_dim};
}
Operand like_v(const AttentionProblem& p, HeadTensor& t) {
  return {t, p.band.keys, p.kv_heads, p.value_dim};
}
Operand like_out(const AttentionProblem& p, HeadTensor& t) {
  return {t, p.band.queries, p.heads, p.value_dim};
}

}  // namespace

void run(const Context& context, const AttentionForward& given) {
  AttentionForward p = given;
  const Preparer prepare(context, p);
  prepare.output(like_out(p, p.out));
  if (!prepare.has_scores())
    return copy(context, {prepare.row_count()}, prepare.rows(p.lse), {}, -kInfinity);
  for (const Operand& input : {like_q(p, p.q), like_k(p, p.k), like_v(p, p.v)})
    prepare.input(input);
  sm90::forward(context, p);
}

void run(const Context& context, const AttentionBackward& given) {
  AttentionBackward p = given;
  const Preparer prepare(context, p);
  for (const Operand& output : {like_q(p, p.dq), like_k(p, p.dk), like_v(p, p.dv)})
    prepare.output(output);
  if (!prepare.has_scores()) {
    // `out` is 0, so softmax_d is 0 - d_lse.
    Pointwise negate{ScalarFunction::sub,
                     false,
                     1,
                     {prepare.row_count()},
                     {prepare.rows(p.softmax_d), {1}},
                     {},
                     {}};
    negate.inputs[1] = {prepare.rows(p.d_lse), {1}};
    return run(context, negate);
  }
  for (const Operand& input :
       {like_q(p, p.q), like_k(p, p.k), like_v(p, p.v), like_out(p, p.out), like_out(p, p.d_out)}) {
    prepare.input(input);
  }
  sm90::backward(context, p);
}

}  // namespace ft::gpu
