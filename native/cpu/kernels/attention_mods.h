// Score and mask mods as passes over a tile of [key, query], and the gradients of their tables.
#pragma once

#include "common/exact_sum.h"
#include "cpu/kernels/attention_interpreter.h"

namespace ft::cpu::FT_ISA {

// The sums that every thread adds to: the gradients themselves, or exact ones that are rounded into
// them at the end.
class TableGradients {
 public:
  TableGradients(Context& context, const AttentionBackward& problem)
      : tables_(problem.mods ? problem.mods->score.captures.tables : nullptr),
        is_exact_(tables_ && problem.deterministic),
        exact_(context, is_exact_ ? lay_out() : 0) {
    fill(exact_.get(), firsts_[kMaxTables], ExactSum{});
  }

  void add(int32_t table, int64_t element, float term) const {
    if (term == 0) return;
    if (is_exact_) {
      return exact_.get()[firsts_[table] + element].add(term, [](int64_t& word, int64_t amount) {
        __atomic_fetch_add(&word, amount, __ATOMIC_RELAXED);
      });
    }
    float* const sum = static_cast<float*>(tables_[table].sums) + element;
    float seen, next;
    __atomic_load(sum, &seen, __ATOMIC_RELAXED);
    do next = seen + term;
    while (!__atomic_compare_exchange(sum, &seen, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  }

  void finish() const {
    for (int table = 0; table < kMaxTables; ++table) {
      for (int64_t at = firsts_[table]; at < firsts_[table + 1]; ++at)
        static_cast<float*>(tables_[table].sums)[at - firsts_[table]] = exact_.get()[at].total();
    }
  }

 private:
  int64_t lay_out() {
    for (int i = 0; i < kMaxTables; ++i)
      firsts_[i + 1] = firsts_[i] + (tables_[i].sums ? tables_[i].count() : 0);
    return firsts_[kMaxTables];
  }

  const Table* tables_;
  bool is_exact_;
  int64_t firsts_[kMaxTables + 1] = {};  // Of each table's exact sums.
  Scratch<ExactSum> exact_;
};

class ModTile {
 public:
  ModTile(const AttentionProblem& problem, BumpAllocator& memory, FaultRecord* faults)
      : mods_(problem.mods),
        mask_(mods_ ? &mods_->mask : nullptr, memory, nullptr),
        score_(mods_ ? &mods_->score : nullptr, memory, faults),
        unmodified_(memory.tile(mods_ ? kTileKeys : 0, kPanelQueries)) {}

  // Masking comes first, so that the score mod knows which scores count.
  void apply(Tile<float> scores, const Head& head, Span queries, Span keys) const {
    if (block_kind(head, queries, keys) != BlockKind::Full) mask(scores, head, queries, keys);
    if (mods_->score.step_count > 0) modify(scores, head, queries, keys);
  }

  // For the tile last modified.
  void differentiate(Tile<float> d_scores, const Head& head, Span queries, Span keys,
                     const TableGradients& tables) const {
    const Expression& score = mods_->score;
    if (score.step_count == 0) return;
    const int32_t count = queries.size(), last = score.step_count - 1;
    score_.start(head, queries, keys, last);
    for (int32_t key = 0; key < keys.size(); ++key) {
      score_.advance(key, count, unmodified_[key], last);
      for (int i = 0; i < score.partial_count; ++i)
        add_gradient(tables, score.partials[i], d_scores[key], count, key);
      chain(d_scores[key], d_scores[key], score_.along_queries<float>(score.slope, key), count);
    }
  }

 private:
  void mask(Tile<float> scores, const Head& head, Span queries, Span keys) const {
    const int32_t count = queries.size(), value = mods_->mask.value;
    mask_.start(head, queries, keys, value);
    for (int32_t key = 0; key < keys.size(); ++key) {
      mask_.advance(key, count, nullptr, value);
      const int32_t* const visible = mask_.along_queries<int32_t>(value, key);
      float* const line = scores[key];
      FT_INDEPENDENT
      for (int32_t i = 0; i < count; ++i) line[i] = visible[i] ? line[i] : -kInfinity;
    }
  }

  void modify(Tile<float> scores, const Head& head, Span queries, Span keys) const {
    const int32_t count = queries.size(), value = mods_->score.value;
    score_.start(head, queries, keys, value);
    for (int32_t key = 0; key < keys.size(); ++key) {
      float* const line = scores[key];
      __builtin_memcpy(unmodified_[key], line, count * sizeof(float));
      score_.advance(key, count, line, value);
      const float* const modified = score_.along_queries<float>(value, key);
      FT_INDEPENDENT
      for (int32_t i = 0; i < count; ++i) line[i] = line[i] == -kInfinity ? line[i] : modified[i];
    }
  }

  // A score that has no weight passes nothing back, even where the derivative is NaN.
  static void chain(float* to, const float* gradient, const float* derivative, int32_t count) {
    FT_INDEPENDENT
    for (int32_t i = 0; i < count; ++i) to[i] = gradient[i] == 0 ? 0 : gradient[i] * derivative[i];
  }

  // Neighbours that read one element add their terms together first.
  void add_gradient(const TableGradients& tables, Partial partial, const float* d_scores,
                    int32_t count, int32_t key) const {
    const Step& load = mods_->score.steps[partial.load];
    const Table& table = mods_->score.captures.tables[load.tensor];
    int64_t strides[kMaxTableRank], elements[kPanelQueries];
    for (int64_t dim = kMaxTableRank - 1, stride = 1; dim >= 0; stride *= table.sizes[dim--])
      strides[dim] = stride;
    score_.locate(elements, load, strides, count, key, nullptr);
    float terms[kPanelQueries], sum = 0;
    chain(terms, d_scores, score_.along_queries<float>(partial.derivative, key), count);
    for (int32_t i = 0; i < count; ++i) {
      sum += terms[i];
      if (i + 1 < count && elements[i + 1] == elements[i]) continue;
      tables.add(load.tensor, elements[i], sum);
      sum = 0;
    }
  }

  const Mods* mods_;
  Interpreter mask_, score_;
  Tile<float> unmodified_;
};

}  // namespace ft::cpu::FT_ISA
