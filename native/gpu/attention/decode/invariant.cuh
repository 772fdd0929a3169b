// The decoding kernel for `setBatchInvariant`, which serves any count of queries. A row's keys are
// never split, and their tiles start from the first key of its sequence or segment. A tile that
// the row cannot see changes nothing in its sums, so its result has the same bits whichever rows
// share the block.
#pragma once

#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

// A block goes over its keys once for each run of queries in one segment.
class InvariantVariant : public BuiltInVariant {
 public:
  using BuiltInVariant::BuiltInVariant;

  // Takes the run that starts at the first of `queries`, and gives its keys. `found` is shared.
  template <int kKeys>
  FT_DEVICE Span take_run(const AttentionProblem& p, const Sequence& sequence, Span queries,
                          Span& found) {
    run_ = queries;
    Span segment{0, sequence.band.keys};
    if (p.query_segments) segment = find_segment(p, sequence, found);
    const Span visible = sequence.band.keys_of(run_);
    read_ = {greater(visible.begin, segment.begin), lesser(visible.end, segment.end)};
    if (read_.empty()) return {0, 0};
    return {read_.begin - (read_.begin - segment.begin) % kKeys, read_.end};
  }

  FT_DEVICE int32_t run_end() const { return run_.end; }
  FT_DEVICE bool has_query(int32_t query) const { return run_.contains(query); }
  FT_DEVICE bool reads_key(int32_t key) const { return key >= read_.begin; }

  template <class Mma, int kKeys>
  FT_DEVICE void modify(Accumulator<Mma, kBlock, kKeys>& scores, const Row*,
                        int32_t first_key) const {
    if (!key_segments_) return;
    scores.each_block([&](auto& block, int, int column) {
      unrolled<Mma::kLaneColumns>([&](int j) {
        const int32_t key = first_key + column + Mma::column(j);
        if (key >= read_.end || key_segments_[key] != id_)
          unrolled<Mma::kLaneRows>([&](int i) { block.at[i][j] = -kInfinity; });
      });
    });
  }

 private:
  // Ends the run with its segment, and gives the keys from that segment's first to its last.
  FT_DEVICE Span find_segment(const AttentionProblem& p, const Sequence& sequence, Span& found) {
    const int32_t* const ids =
        p.query_segments + int64_t(sequence.entry) * p.queries + sequence.first_query;
    key_segments_ = p.key_segments + int64_t(sequence.entry) * p.keys + sequence.first_key;
    id_ = ids[run_.begin];
    int32_t end = run_.begin + 1;
    while (end < run_.end && ids[end] == id_) ++end;
    run_.end = end;

    Span own{sequence.band.keys, 0};
    if (threadIdx.x == 0) found = own;
    __syncthreads();
    for (int32_t key = threadIdx.x; key < sequence.band.keys; key += blockDim.x) {
      if (key_segments_[key] == id_) own = {lesser(own.begin, key), key + 1};
    }
    atomicMin(&found.begin, own.begin);
    atomicMax(&found.end, own.end);
    __syncthreads();
    own = found;
    __syncthreads();
    return own;
  }

  Span run_, read_;
  const int32_t* key_segments_ = nullptr;
  int32_t id_ = 0;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attend_invariantly(const FT_GRID_CONSTANT AttentionForward p,
                       const FT_GRID_CONSTANT Plan<Shape> plan) {
  extern __shared__ __align__(128) uint4 memory[];
  Task<Shape> task(p, plan.row_tiles, 1, plan.arguments);
  Span left = task.queries;
  if (left.empty() && threadIdx.x == 0) task.report_sequence(p, plan.fault);
  for (; !left.empty(); left.begin = task.variant.run_end()) {
    task.keys = task.variant.template take_run<Shape::kKeys>(p, task.sequence, left,
                                                             *reinterpret_cast<Span*>(memory));
    attend_task(p, plan, task);
    __syncthreads();
  }
}

template <class Chip>
void launch_invariant(const gpu::Context& context, const AttentionForward& p) {
  with_element_and_dim(p, [&](auto element, auto dim) {
    using Chosen =
        Shape<Chip, decltype(element), decltype(dim)::value, WarpsShare::Rows, InvariantVariant>;
    const int32_t row_tiles = count_row_tiles_of<Chip, Chosen>(p);
    const Plan<Chosen> plan{row_tiles, {1}, {}, should_evict_first(p, row_tiles), context.fault};
    gpu::launch(
        context, attend_invariantly<Chosen>,
        {int64_t(p.batch) * p.kv_heads * row_tiles, Chosen::kThreads, sizeof(SharedMemory<Chosen>)},
        p, plan);
  });
}

}  // namespace ft::portable::decoding
