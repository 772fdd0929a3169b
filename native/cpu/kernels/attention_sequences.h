// Where attention's sequences lie: checking them, sizing up their work, and addressing their rows.
#pragma once

#include "common/score.h"
#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

FT_INLINE Span overlap(Span a, Span b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }

// The part of `whole` that lies in the `index`th run of `length` positions from `origin`.
FT_INLINE Span piece(Span whole, int32_t origin, int32_t length, int32_t index) {
  return overlap(whole, {origin + index * length, origin + (index + 1) * length});
}

// One head of `tensor` as [position, dim], from `position` on.
FT_INLINE Matrix rows_of(const HeadTensor& tensor, DType dtype, int64_t entry, int64_t position,
                         int64_t head) {
  return {advance({tensor.data, dtype}, tensor.offset(entry, position, head)),
          tensor.position_stride, tensor.dim_stride};
}

// One head of one sequence. Positions count from the sequence's start.
struct Head {
  const AttentionProblem& problem;
  Sequence sequence;
  int32_t index;

  Head key_head() const { return {problem, sequence, index / problem.group_size()}; }

  Matrix queries(const HeadTensor& tensor, int32_t query) const {
    return rows_of(tensor, problem.dtype, sequence.entry, sequence.first_query + query, index);
  }

  Matrix keys(const HeadTensor& tensor, int32_t key) const {
    return rows_of(tensor, problem.dtype, sequence.entry, sequence.first_key + key, index);
  }

  int64_t row_index(int32_t query) const {
    return problem.row_index(sequence.entry, index, sequence.first_query + query);
  }

  int64_t offset(const ScoreTensor& tensor, int32_t query, int32_t key) const {
    return tensor.offset(sequence.entry, index, sequence.first_query + query,
                         sequence.first_key + key);
  }
};

FT_INLINE int32_t page_of(const Pages& pages, int64_t sequence, int32_t position) {
  return pages.table[sequence * pages.per_sequence + position / pages.size];
}

inline void check_pages(const Pages& pages, int32_t sequence, Span positions) {
  for (int64_t at = positions.begin; at < positions.end; at += pages.size - at % pages.size) {
    const int32_t page = page_of(pages, sequence, int32_t(at));
    if (page < 0 || page >= pages.count) raise_fault(Fault::Page, page, pages.count);
  }
}

// After this, sequences are in order and apart, and every key that a query sees is on a real page.
inline void check_sequences(const AttentionProblem& problem) {
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Fault fault = sequence_fault(problem, index);
    if (fault.kind != Fault::None) raise_fault(fault.kind, fault.value, fault.limit);
    const Sequence sequence = problem.sequence(index);
    if (!problem.pages.table || sequence.band.queries == 0) continue;
    const Span seen = sequence.band.keys_of({0, sequence.band.queries});
    check_pages(problem.pages, index,
                {sequence.first_key + seen.begin, sequence.first_key + seen.end});
  }
}

// What scratch and teams are sized by.
struct SequenceSizes {
  int32_t most_queries = 0, most_keys = 0;
  // Roughly what one product costs, per head and dim: over all sequences, and over the dearest.
  double cycles = 0, most_cycles = 0;

  explicit SequenceSizes(const AttentionProblem& problem) {
    for (int32_t index = 0; index < problem.sequences; ++index) {
      const Band band = problem.sequence(index).band;
      const int64_t seen = lesser<int64_t>(band.keys, int64_t(band.highest) - band.lowest + 1);
      const double own = double(ceil_div(band.queries + 1, kLanes) * (seen / 2 + kLanes));
      most_queries = greater(most_queries, band.queries);
      most_keys = greater(most_keys, band.keys);
      most_cycles = greater(most_cycles, own);
      cycles += own;
    }
  }

  // The mean cost of one of `items`, where all the products together have this many dims.
  int64_t item_cycles(int64_t items, int64_t dims) const {
    return int64_t(lesser(cycles * double(dims) / double(greater<int64_t>(items, 1)), 1e15));
  }
};

// Numbers the items of a job in which each sequence has as many as its length calls for.
class ItemList {
 public:
  struct Item {
    Sequence sequence;
    int64_t index, count;  // Among that sequence's items.
  };

  template <class Counter>
  ItemList(Context& context, const AttentionProblem& problem, const Counter& count_items)
      : problem_(problem), firsts_(context, int64_t(problem.sequences) + 1) {
    int64_t* const firsts = firsts_.get();
    firsts[0] = 0;
    for (int32_t index = 0; index < problem.sequences; ++index) {
      firsts[index + 1] = firsts[index] + count_items(problem.sequence(index).band);
    }
  }

  int64_t size() const { return firsts_.get()[problem_.sequences]; }

  Item operator[](int64_t item) const {
    const int64_t* const firsts = firsts_.get();
    int32_t low = 0, high = problem_.sequences;
    while (high - low > 1) {
      const int32_t middle = low + (high - low) / 2;
      (firsts[middle] <= item ? low : high) = middle;
    }
    return {problem_.sequence(low), item - firsts[low], firsts[high] - firsts[low]};
  }

 private:
  const AttentionProblem& problem_;
  Scratch<int64_t> firsts_;
};

// Calls `visit(rows)` for the packed queries before the first sequence and after the last.
template <class Visitor>
void for_padding_queries(const AttentionProblem& problem, const Visitor& visit) {
  if (!problem.query_offsets) return;
  if (problem.sequences == 0) return visit(Span{0, problem.queries});
  visit(Span{0, problem.query_offsets[0]});
  visit(Span{problem.query_offsets[problem.sequences], problem.queries});
}

// The keys that sequence `index` answers for: its own, and the unused ones around them. The first
// and the last of packed sequences take what lies beyond, so that every key is in one such span.
inline Span key_room(const AttentionProblem& problem, int32_t index) {
  if (!problem.key_offsets) return {0, problem.keys};
  return {index == 0 ? 0 : problem.key_offsets[index],
          index == problem.sequences - 1 ? problem.keys : problem.key_offsets[index + 1]};
}

// Zeroes some positions of one head of an output.
inline void clear_rows(const HeadTensor& tensor, DType dtype, int32_t entry, Span positions,
                       int32_t head, int32_t dims) {
  for (int32_t position = positions.begin; position < positions.end; ++position) {
    __builtin_memset(rows_of(tensor, dtype, entry, position, head).origin.data, 0,
                     size_t(dims) * size_of(dtype));
  }
}

}  // namespace ft::cpu::FT_ISA
