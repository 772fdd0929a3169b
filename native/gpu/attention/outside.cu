#include "common/score.h"
#include "gpu/attention/outside.h"
#include "gpu/attention/plan.h"
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// The rows before sequence `index` and after the one before it, with the batch laid end to end.
// `slices` blocks share it.
class Gap {
 public:
  FT_DEVICE Gap(const AttentionProblem& p, Axis axis, int slices)
      : p_(p),
        length_(axis == Axis::Queries ? p.queries : p.keys),
        first_thread_(blockIdx.x % slices * kThreads + threadIdx.x),
        threads_(slices * kThreads) {
    const int index = blockIdx.x / slices;
    const auto row = [&](const Sequence& s, bool end) {
      const int64_t start = s.entry * length_;
      return start + (axis == Axis::Queries ? s.first_query + end * s.band.queries
                                            : s.first_key + end * s.band.keys);
    };
    begin_ = index == 0 ? 0 : row(p.sequence(index - 1), true);
    end_ = index == p.sequences ? p.batch * length_ : row(p.sequence(index), false);
  }

  FT_DEVICE void clear(const HeadTensor& tensor, int heads, int dims) const {
    const int size = size_of(p_.out_dtype()), chunks = dims * size / sizeof(uint4);
    for (int64_t i = first_thread_; i < (end_ - begin_) * heads * chunks; i += threads_) {
      const int64_t row = begin_ + i / chunks / heads;
      char* start = static_cast<char*>(tensor.data) +
                    tensor.offset(row / length_, row % length_, i / chunks % heads) * size;
      reinterpret_cast<uint4*>(start)[i % chunks] = {};
    }
  }

  FT_DEVICE void fill(float* statistics, float value) const {
    for (int64_t i = first_thread_; i < (end_ - begin_) * p_.heads; i += threads_) {
      const int64_t row = begin_ + i / p_.heads;
      statistics[p_.row_index(row / length_, i % p_.heads, row % length_)] = value;
    }
  }

 private:
  const AttentionProblem& p_;
  int64_t length_, first_thread_, threads_, begin_, end_;
};

FT_DEVICE void fill_gaps(const AttentionForward& p, int slices) {
  const Gap queries(p, Axis::Queries, slices);
  queries.clear(p.out, p.heads, p.value_dim);
  queries.fill(p.lse, -kInfinity);
  queries.fill(p.lse_residual, 0.f);
}

FT_DEVICE void fill_gaps(const AttentionBackward& p, int slices) {
  const Gap queries(p, Axis::Queries, slices), keys(p, Axis::Keys, slices);
  queries.clear(p.dq, p.heads, p.head_dim);
  queries.fill(p.softmax_d, 0.f);
  keys.clear(p.dk, p.kv_heads, p.head_dim);
  keys.clear(p.dv, p.kv_heads, p.value_dim);
}

template <class Problem>
__global__ void __launch_bounds__(kThreads)
    outside(const FT_GRID_CONSTANT Problem problem, int slices, Fault* record) {
  if (thread_index() < problem.sequences) {
    const Fault fault = sequence_fault(problem, thread_index());
    if (fault.kind != Fault::None) report(record, fault);
  }
  if (slices > 0) fill_gaps(problem, slices);
}

template <class Problem>
void launch_outside(const Context& context, const Problem& problem) {
  if (!problem.is_ragged()) return;
  // Where only the keys are ragged, the forward pass writes every row.
  if (kIsSame<Problem, AttentionForward> && !problem.query_offsets)
    return launch(context, outside<Problem>, thread_for_each(problem.sequences), problem, 0,
                  context.fault);
  const int64_t gaps = int64_t(problem.sequences) + 1;
  const int slices = int(std::max<int64_t>(8 * context.multiprocessors / gaps, 16));
  launch(context, outside<Problem>, {gaps * slices, kThreads}, problem, slices, context.fault);
}

}  // namespace

void fill_outside(const Context& context, const AttentionForward& problem) {
  launch_outside(context, problem);
}
void fill_outside(const Context& context, const AttentionBackward& problem) {
  launch_outside(context, problem);
}

}  // namespace ft::gpu
