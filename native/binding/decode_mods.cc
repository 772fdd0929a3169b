// The mods' share of decode.cc. lib/attention/mods/launches.ts writes them.
#include "binding/decode_mods.h"

#include "binding/operands.h"
#include "common/mods.h"

namespace ft {
namespace {

Table decode_table(Arguments& arguments, bool has_scores) {
  const TensorView &view = arguments.tensor(), &gradient = arguments.optional();
  require(view.rank <= kMaxTableRank, "a table of rank 5 at most");
  require(view.count() > 0 || !has_scores, "a table with something to read");
  Table table{view.data, floats(gradient, view.count()), {}, {}, view.dtype};
  for (int dim = 0; dim < kMaxTableRank; ++dim) {
    table.sizes[dim] = dim < view.rank ? whole(view.sizes[dim], 0, INT32_MAX, "a table's size") : 1;
    table.strides[dim] = dim < view.rank ? view.strides[dim] : 0;
  }
  return table;
}

class ExpressionReader {
 public:
  ExpressionReader(Arguments& arguments, Expression& expression)
      : arguments_(arguments), expression_(expression) {}

  void read(bool has_scores, bool is_score, bool differentiated) {
    const int64_t steps = arguments_.integer(0, kMaxSteps);
    if (steps == 0) return;
    tables_ = arguments_.integer(0, kMaxTables);
    for (int i = 0; i < tables_; ++i)
      expression_.captures.tables[i] = decode_table(arguments_, has_scores);
    for (; expression_.step_count < steps; ++expression_.step_count)
      read_step(expression_.steps[expression_.step_count], is_score);
    expression_.value = earlier_step(is_score);
    if (!differentiated) return;
    expression_.slope = earlier_step(true);
    expression_.partial_count = int32_t(arguments_.integer(0, kMaxSteps));
    for (int i = 0; i < expression_.partial_count; ++i) {
      expression_.partials[i] = {earlier_step(true), earlier_step(true)};
      const Step& load = expression_.steps[expression_.partials[i].load];
      require(load.kind == Step::Load && expression_.captures.tables[load.slot].sums,
              "a gradient for each load that has a derivative");
    }
  }

 private:
  int32_t earlier_step(bool is_float) {
    const int32_t index = int32_t(arguments_.integer(0, expression_.step_count - 1));
    require(expression_.steps[index].is_float == is_float, "a step of the matching type");
    return index;
  }

  void read_step(Step& step, bool is_score) {
    step.kind = Step::Kind(arguments_.integer(Step::Input, Step::Apply));
    step.is_float = arguments_.flag();
    bool takes_floats = step.is_float;
    switch (step.kind) {
      case Step::Input:
        read_input(step, is_score);
        break;
      case Step::Number:
        require(numbers_ < kMaxNumbers, "fewer numbers in a mod");
        expression_.captures.numbers[step.slot = numbers_++] = read_word(step.is_float);
        break;
      case Step::Literal:
        step.slot = int32_t(arguments_.integer(0, kMaxSteps));
        break;
      case Step::Load:
        step.slot = int32_t(arguments_.integer(0, tables_ - 1));
        require(is_floating(expression_.captures.tables[step.slot].dtype) == step.is_float,
                "a load of its table's type");
        step.operand_count = int32_t(arguments_.integer(0, kMaxTableRank));
        takes_floats = false;
        break;
      case Step::Convert:
        step.operand_count = 1;
        takes_floats = !step.is_float;
        break;
      case Step::Apply:
        read_function(step);
    }
    for (int i = 0; i < step.operand_count; ++i) {
      const Step& operand = expression_.steps[step.operands[i] = earlier_step(takes_floats)];
      step.by_query |= operand.by_query;
      step.by_key |= operand.by_key;
    }
  }

  void read_input(Step& step, bool is_score) {
    const auto input = ModInput(arguments_.integer(!is_score, int64_t(ModInput::Diagonal)));
    require(step.is_float == (input == ModInput::Score), "an input of its own type");
    step.slot = int32_t(input);
    step.by_query = input == ModInput::Score || input == ModInput::Query;
    step.by_key = input == ModInput::Score || input == ModInput::Key;
  }

  Word read_word(bool is_float) {
    if (is_float) return {float(arguments_.number())};
    return bit_cast<Word>(int32_t(arguments_.integer(INT32_MIN, INT32_MAX)));
  }

  void read_function(Step& step) {
    step.slot = int32_t(arguments_.integer(0, INT32_MAX));
    with_functor(ScalarFunction(step.slot), [&](auto functor) {
      if (functor.kExact || step.is_float) step.operand_count = functor.kInputs;
    });
    require(step.operand_count > 0, "a function of the matching type");
  }

  Arguments& arguments_;
  Expression& expression_;
  int64_t tables_ = 0;
  int32_t numbers_ = 0;
};

BlockTable decode_blocks(const TensorView& view, Arguments& arguments, const AttentionProblem& p) {
  const int32_t queries = int32_t(arguments.integer(1, kMaxSequence));
  const int32_t keys = int32_t(arguments.integer(1, kMaxSequence));
  const bool packed = p.query_offsets;
  const int64_t rows = ceil_div(p.queries, queries) + int64_t(packed ? p.sequences : 0);
  const int32_t sequences = packed || view.sizes[0] == 1 ? 1 : p.sequences;
  const int32_t heads = view.sizes[1] == 1 ? 1 : p.heads, columns = ceil_div(p.keys, keys);
  require(rows <= INT32_MAX && view.has_shape({sequences, heads, rows, columns}),
          "a block mask of the problem's sizes");
  return {
      ints(view, view.count()), sequences, heads, int32_t(rows), columns, queries, keys, packed};
}

}  // namespace

void decode_mods(Arguments& arguments, AttentionProblem& p, bool backward) {
  require(!p.has_score_terms(), "mods without softcap, slopes or a bias");
  Mods& mods = arguments.make<Mods>();
  const TensorView& blocks = arguments.optional();
  const bool has_scores = p.sequences > 0 && p.queries > 0 && p.keys > 0;
  ExpressionReader(arguments, mods.score).read(has_scores, true, backward);
  ExpressionReader(arguments, mods.mask).read(has_scores, false, false);
  require(bool(blocks) == (mods.mask.step_count > 0), "a block mask with each mask mod");
  if (blocks) mods.blocks = decode_blocks(blocks, arguments, p);
  mods.decodes = arguments.flag();
  for (int32_t& kernel : mods.kernels) kernel = int32_t(arguments.integer(-1, INT32_MAX));
  p.mods = &mods;
}

}  // namespace ft
