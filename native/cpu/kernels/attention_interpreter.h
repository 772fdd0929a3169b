// Runs a mod's expression over a tile, a line of values for each step.
//
// A step that varies with the query or the key alone is computed once for the tile. The others are
// computed for one key at a time, along the queries, so that every line stays in L1.
#pragma once

#include "cpu/kernels/attention_tiles.h"
#include "cpu/kernels/steps.h"

namespace ft::cpu::FT_ISA {

class Interpreter {
 public:
  static_assert(kTileKeys == kPanelQueries, "a line holds either");

  // With no `faults`, bad indices are only clamped, and int32 results go unchecked.
  Interpreter(const Expression* expression, BumpAllocator& memory, FaultRecord* faults)
      : expression_(expression),
        faults_(faults),
        lines_(memory.tile(expression ? expression->step_count : 0, kPanelQueries)),
        spread_(memory.tile(expression ? kMaxTableRank : 0, kPanelQueries)) {}

  // Computes what does not vary with both the query and the key, up to step `last`.
  void start(const Head& head, Span queries, Span keys, int32_t last) const {
    for (int32_t index = 0; index <= last; ++index) {
      const Step& step = expression_->steps[index];
      if (step.by_query && step.by_key) continue;
      const int32_t count = step.by_query ? queries.size()
                            : step.by_key ? keys.size()
                                          : greater(queries.size(), keys.size());
      if (step.kind == StepKind::Input) {
        read_input(index, head, step.by_key ? keys.begin : queries.begin, count);
      } else {
        compute(index, count, -1, nullptr);
      }
    }
  }

  // Computes the rest for the tile's `key`th key. A score of -infinity is a hidden one.
  void advance(int32_t key, int32_t queries, const float* scores, int32_t last) const {
    for (int32_t index = 0; index <= last; ++index) {
      const Step& step = expression_->steps[index];
      if (!step.by_query || !step.by_key) continue;
      if (step.kind == StepKind::Input) {
        if (scores) __builtin_memcpy(lines_[index], scores, queries * sizeof(float));
      } else {
        compute(index, queries, key, scores);
      }
    }
  }

  // A step's values along the queries, for the key last advanced to. With a `key` of -1, as it
  // lies.
  template <class T>
  const T* along_queries(int32_t index, int32_t key, int spare = 0) const {
    const Step& step = expression_->steps[index];
    if (key < 0 || step.by_query || !step.by_key) return line<T>(index);
    T* const spread = reinterpret_cast<T*>(spread_[spare]);
    fill(spread, kPanelQueries, line<T>(index)[key]);
    return spread;
  }

  // Where a load's elements lie, by these strides.
  void locate(int64_t* offsets, const Step& load, const int64_t* strides, int32_t count,
              int32_t key, const float* scores) const {
    fill<int64_t>(offsets, count, 0);
    for (int dim = 0; dim < load.operand_count; ++dim) {
      const int32_t* const indices = along_queries<int32_t>(load.operands[dim], key);
      const int32_t size = expression_->captures.tables[load.tensor].sizes[dim];
      const uint32_t last = size - 1;
      const int64_t stride = strides[dim];
      uint32_t highest = 0;
      for (int32_t i = 0; i < count; ++i) {
        const uint32_t index = wrapped_index(indices[i], size);
        highest = greater(highest, index);
        offsets[i] += lesser(index, last) * stride;
      }
      if (highest <= last || !faults_) continue;
      for (int32_t i = 0; i < count; ++i) {
        if (wrapped_index(indices[i], size) <= last || (scores && scores[i] == -kInfinity))
          continue;
        faults_->report({Fault::ModIndex, indices[i], last + 1});
        break;
      }
    }
  }

 private:
  template <class T>
  T* line(int32_t index) const {
    return reinterpret_cast<T*>(lines_[index]);
  }

  void read_input(int32_t index, const Head& head, int32_t first_position, int32_t count) const {
    const Step& step = expression_->steps[index];
    const Sequence& s = head.sequence;
    // By ModInput.
    const int32_t firsts[] = {
        0,           s.index,   head.index, first_position, first_position, s.first_query,
        s.first_key, s.diagonal};
    const int32_t first = firsts[int(step.input)], rise = step.by_query || step.by_key;
    for (int32_t i = 0; i < count; ++i) line<int32_t>(index)[i] = first + rise * i;
  }

  void compute(int32_t index, int32_t count, int32_t key, const float* scores) const {
    const Step& step = expression_->steps[index];
    step.exact ? compute(step, line<int32_t>(index), count, key, scores)
               : compute(step, line<float>(index), count, key, scores);
  }

  template <class T>
  void compute(const Step& step, T* out, int32_t count, int32_t key, const float* scores) const {
    if (step.kind == StepKind::Lookup) return gather(out, step, count, key, scores);
    StepOperands operands{{out, out, out}};
    for (int i = 0; i < step.operand_count; ++i) {
      const int32_t operand = step.operands[i];
      operands.lines[i] = expression_->steps[operand].exact
                              ? static_cast<const void*>(along_queries<int32_t>(operand, key, i))
                              : along_queries<float>(operand, key, i);
    }
    const auto over = [&](int32_t first, int32_t length) {
      return compute_line(expression_->steps, step, out + first, operands.from(first), length);
    };
    if (over(0, count) == Fault::None || !faults_) return;
    for (int32_t i = 0; i < count; ++i) {
      if (!scores || scores[i] != -kInfinity) faults_->report(over(i, 1));
    }
  }

  template <class T>
  void gather(T* out, const Step& load, int32_t count, int32_t key, const float* scores) const {
    const Table& table = expression_->captures.tables[load.tensor];
    int64_t offsets[kPanelQueries];
    locate(offsets, load, table.strides, count, key, scores);
    with_elements({const_cast<void*>(table.data), table.dtype}, [&](auto* elements) {
      if constexpr (kIsFloating<std::remove_pointer_t<decltype(elements)>> == kIsFloating<T>) {
        for (int32_t i = 0; i < count; ++i) out[i] = convert<T>(elements[offsets[i]]);
      }
    });
  }

  const Expression* expression_;
  FaultRecord* faults_;
  Tile<float> lines_, spread_;
};

}  // namespace ft::cpu::FT_ISA
