// The general variant's forward pass without a bias, segments or dropout, which is all that packed
// sequences and caches mostly need. Most tiles then cost what plain ones do, and it can read pages.
#pragma once

#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/page_reader.cuh"

namespace ft::sm90 {

struct RaggedVariant : GeneralVariant {
  static constexpr bool kRagged = true, kDrops = false;

  Fault* fault;
  uint32_t reciprocal;  // Of the page size, rounded down, so a quotient is at most 1 too small.

  RaggedVariant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : GeneralVariant(context, problem, tiling),
        fault(context.fault),
        reciprocal(UINT32_MAX / greater(problem.pages.size, 1)) {}

  template <int kKeys>
  FT_DEVICE Span untouched(const Job& job, int first_query) const {
    if (p.has_score_terms() || factor != 1.f) return {0, 0};
    return job.sequence.band.whole_tiles({first_query, first_query + kGroupRows}, kKeys);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job& job, Patch patch, Visit) const {
    Fragments<Slope, kColumns> unused;
    cap_and_slope<kDown>(scores, unused, job.sequence, patch);
    if (!is_interior<kDown, kColumns>(job.sequence.band, patch))
      apply_band<kDown>(scores, job.sequence.band, patch);
  }

  // A whole warp loads a job's keys, or else its values. It calls `before_last` a tile from the
  // end.
  template <class T, int kRows, int kColumns, int kStages, class Signal>
  FT_DEVICE void load_pages(Writer<kStages, TensorCores>& writer,
                            SharedTile<T, kRows, kColumns>* stages, bool of_keys, const Job& job,
                            int key_head, Span steps, Signal before_last) const {
    PageReader<T, kRows, kColumns> reader(p.pages, reciprocal, of_keys ? p.k : p.v,
                                          of_keys ? p.head_dim : p.value_dim, job.sequence,
                                          job.visible, key_head);
    reader.look_up((steps.end - 1) * kRows);
    // Where the stages allow, a tile is requested before the one ahead of it has arrived.
    constexpr int kAhead = kStages > 2;
    auto requests = writer;
#pragma unroll 1
    for (int step = steps.end - 1; step >= steps.begin; --step) {
      if (step == steps.begin) before_last();
      reader.copy(stages[requests.acquire()], fault, [&] {
        if (step > steps.begin) reader.look_up((step - 1) * kRows);
      });
      requests.skip();
      step < steps.end - kAhead ? writer.template commit_chunks<kAhead>() : await_chunks<kAhead>();
    }
    if (kAhead) writer.commit_chunks();
  }
};

}  // namespace ft::sm90
