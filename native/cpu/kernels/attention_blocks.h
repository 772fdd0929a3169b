// Building a block mask: the mask mod runs over each block a tile at a time, and only counts stay.
#pragma once

#include "cpu/kernels/attention_interpreter.h"

namespace ft::cpu::FT_ISA {

inline int64_t count_visible(const Interpreter& mask, int32_t value, const Head& head, Span queries,
                             Span keys) {
  int32_t visible = 0;
  mask.start(head, queries, keys, value);
  for (int32_t key = 0; key < keys.size(); ++key) {
    mask.advance(key, queries.size(), nullptr, value);
    const int32_t* const line = mask.along_queries<int32_t>(value, key);
    for (int32_t i = 0; i < queries.size(); ++i) visible += line[i] != 0;
  }
  return visible;
}

inline void run(Context& context, const ClassifyBlocks& problem) {
  check_sequences(problem);
  const Expression& expression = problem.mods->mask;
  const BlockTable& table = problem.mods->blocks;
  if (problem.sequences == 0) return fill(table.kinds, table.count(), BlockKind::Empty);
  const int64_t area = int64_t(lesser(table.block_queries, problem.queries)) *
                       lesser(table.block_keys, problem.keys);

  FaultRecord faults;
  BumpAllocator measure;
  Interpreter{&expression, measure, &faults};
  const Team team(context, table.count(), area / kLanes * expression.step_count);
  const Scratch<float> scratch(context, measure.used(), team.size());
  team.for_each([&](int64_t index, int member) {
    const auto [sequence, head, queries, keys] = table.block(problem, index);
    BumpAllocator memory(scratch.get(member));
    const Interpreter mask(&expression, memory, &faults);
    int64_t visible = 0;
    for (int32_t down = 0; down < ceil_div(queries.size(), kPanelQueries); ++down) {
      for (int32_t along = 0; along < ceil_div(keys.size(), kTileKeys); ++along) {
        visible += count_visible(mask, expression.value, {problem, sequence, head},
                                 piece(queries, queries.begin, kPanelQueries, down),
                                 piece(keys, keys.begin, kTileKeys, along));
      }
    }
    const bool is_full = visible == int64_t(queries.size()) * keys.size();
    table.kinds[index] = visible == 0 ? BlockKind::Empty
                         : is_full    ? BlockKind::Full
                                      : BlockKind::Partial;
  });
  faults.raise();
}

}  // namespace ft::cpu::FT_ISA
