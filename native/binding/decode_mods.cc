// The mods' share of decode.cc. lib/attention/mods/launches.ts writes them.
#include "binding/decode_mods.h"

#include "binding/operands.h"
#include "common/mods.h"

namespace ft {
namespace {

Table decode_table(const args::ModTable& given, bool has_scores) {
  const TensorView& view = given.values;
  require(view.rank <= kMaxTableRank, "a table of rank 5 at most");
  require(view.count() > 0 || !has_scores, "a table with something to read");
  Table table{view.data, floats(given.gradient, view.count()), {}, {}, view.dtype};
  for (int dim = 0; dim < kMaxTableRank; ++dim) {
    table.sizes[dim] = dim < view.rank ? bounded(view.sizes[dim], 0, INT32_MAX) : 1;
    table.strides[dim] = dim < view.rank ? view.strides[dim] : 0;
  }
  return table;
}

class ExpressionDecoder {
 public:
  ExpressionDecoder(const args::Mod& given, Expression& expression)
      : given_(given), expression_(expression) {}

  void decode(bool has_scores, bool is_score, bool differentiated) {
    const int32_t tables = bounded(given_.tables.size(), 0, kMaxTables);
    for (int i = 0; i < tables; ++i)
      expression_.captures.tables[i] = decode_table(given_.tables[i], has_scores);
    require(given_.numbers.size() <= kMaxNumbers, "fewer numbers in a mod");
    const int32_t steps = bounded(given_.steps.size(), 1, kMaxSteps);
    for (int32_t& i = expression_.step_count; i < steps; ++i)
      decode_step(given_.steps[i], expression_.steps[i], is_score);
    expression_.value = earlier_step(given_.value, is_score);
    if (!differentiated) return;
    expression_.slope = earlier_step(needed(given_.slope), true);
    expression_.partial_count = bounded(given_.partials.size(), 0, kMaxSteps);
    for (int i = 0; i < expression_.partial_count; ++i) {
      const args::ModPartial& partial = given_.partials[i];
      expression_.partials[i] = {earlier_step(partial.load, true),
                                 earlier_step(partial.derivative, true)};
      const Step& load = expression_.steps[partial.load];
      require(load.kind == ModStepKind::Load && expression_.captures.tables[load.slot].sums,
              "a gradient for each load that has a derivative");
    }
  }

 private:
  int32_t earlier_step(int32_t index, bool is_float) {
    const Step& step = expression_.steps[bounded(index, 0, expression_.step_count - 1)];
    require(step.is_float == is_float, "a step of the matching type");
    return index;
  }

  void decode_step(const args::ModStep& given, Step& step, bool is_score) {
    step.kind = given.kind;
    step.is_float = given.is_float;
    bool takes_floats = step.is_float;
    switch (step.kind) {
      case ModStepKind::Input:
        step.slot = bounded(needed(given.slot), !is_score, Choices<ModInput>::kCount - 1);
        decode_input(ModInput(step.slot), step);
        break;
      case ModStepKind::Number:
        step.slot = bounded(needed(given.slot), 0, int32_t(given_.numbers.size()) - 1);
        expression_.captures.numbers[step.slot] = word(given_.numbers[step.slot], step.is_float);
        break;
      case ModStepKind::Literal:
        step.slot = bounded(needed(given.slot), 0, kMaxSteps);
        break;
      case ModStepKind::Load:
        step.slot = bounded(needed(given.slot), 0, int32_t(given_.tables.size()) - 1);
        require(is_floating(expression_.captures.tables[step.slot].dtype) == step.is_float,
                "a load of its table's type");
        step.operand_count = bounded(given.operands.size(), 0, kMaxTableRank);
        takes_floats = false;
        break;
      case ModStepKind::Convert:
        step.operand_count = 1;
        takes_floats = !step.is_float;
        break;
      case ModStepKind::Apply:
        step.slot = int32_t(needed(given.fn));
        step.operand_count = inputs_of(*given.fn, !step.is_float);
    }
    require(int(given.operands.size()) == step.operand_count, "the operands that a step takes");
    for (int i = 0; i < step.operand_count; ++i) {
      step.operands[i] = earlier_step(given.operands[i], takes_floats);
      step.by_query |= expression_.steps[step.operands[i]].by_query;
      step.by_key |= expression_.steps[step.operands[i]].by_key;
    }
  }

  static void decode_input(ModInput input, Step& step) {
    require(step.is_float == (input == ModInput::Score), "an input of its own type");
    step.by_query = input == ModInput::Score || input == ModInput::Query;
    step.by_key = input == ModInput::Score || input == ModInput::Key;
  }

  static Word word(double number, bool is_float) {
    return is_float ? Word{float(number)} : bit_cast<Word>(int32_of(number));
  }

  const args::Mod& given_;
  Expression& expression_;
};

BlockTable decode_blocks(const args::BlockTable& given, const AttentionProblem& p) {
  const TensorView& view = given.kinds;
  const int32_t queries = bounded(given.queries, 1, kMaxSequence);
  const int32_t keys = bounded(given.keys, 1, kMaxSequence);
  const bool packed = p.query_offsets;
  const int64_t rows = ceil_div(p.queries, queries) + int64_t(packed ? p.sequences : 0);
  const int32_t sequences = packed || view.sizes[0] == 1 ? 1 : p.sequences;
  const int32_t heads = view.sizes[1] == 1 ? 1 : p.heads, columns = ceil_div(p.keys, keys);
  require(rows <= INT32_MAX && view.has_shape({sequences, heads, rows, columns}),
          "a block mask of the problem's sizes");
  const auto kinds = reinterpret_cast<BlockKind*>(ints(view, view.count()));
  return {kinds, sequences, heads, int32_t(rows), columns, queries, keys, packed};
}

}  // namespace

void decode_mods(const args::Mods& given, AttentionProblem& p, bool backward) {
  require(!p.has_score_terms(), "mods without softcap, slopes or a bias");
  Mods& mods = given.reader.make<Mods>();
  const bool has_scores = p.sequences > 0 && p.queries > 0 && p.keys > 0;
  if (given.score) ExpressionDecoder(*given.score, mods.score).decode(has_scores, true, backward);
  if (given.mask) ExpressionDecoder(*given.mask, mods.mask).decode(has_scores, false, false);
  require(!given.blocks == !given.mask, "a block mask with each mask mod");
  if (given.blocks) mods.blocks = decode_blocks(*given.blocks, p);
  mods.decodes = given.decodes;
  const int32_t kernels = bounded(given.kernels.size(), 0, 2);
  for (int i = 0; i < 2; ++i)
    mods.kernels[i] = i < kernels ? bounded(given.kernels[i], 0, INT32_MAX) : -1;
  p.mods = &mods;
}

}  // namespace ft
