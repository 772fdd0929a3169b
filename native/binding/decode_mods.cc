// The mods' share of decode.cc. lib/attention/mods/launches.ts writes them.
#include "binding/decode_mods.h"

#include "binding/decode_steps.h"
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

class ModDecoder : StepDecoder {
 public:
  ModDecoder(const args::Mod& given, Expression& expression, bool is_score)
      : StepDecoder(given.reader, given.steps, kMaxSteps),
        given_(given),
        expression_(expression),
        is_score_(is_score) {}

  void decode(bool has_scores, bool differentiated) {
    Captures& captures = expression_.captures;
    const int32_t tables = bounded(given_.tables.size(), 0, kMaxTables);
    for (int i = 0; i < tables; ++i)
      captures.tables[i] = decode_table(given_.tables[i], has_scores);
    decode_steps(given_.steps);
    int numbers = 0;
    for (const Step& step : steps_) {
      if (step.kind == StepKind::Constant)
        captures.numbers[bounded(numbers++, 0, kMaxNumbers - 1)] = step.value;
    }
    expression_.steps = steps_.data(), expression_.step_count = count_;
    expression_.value = earlier_step(given_.value, !is_score_);
    if (differentiated) decode_derivatives();
  }

 private:
  void decode_derivatives() {
    expression_.slope = earlier_step(needed(given_.slope), false);
    auto& partials = given_.reader.make<std::vector<Partial>>();
    for (const args::ModPartial& given : given_.partials) {
      partials.push_back({earlier_step(given.load, false), earlier_step(given.derivative, false)});
      const Step& load = steps_[given.load];
      require(load.kind == StepKind::Lookup && expression_.captures.tables[load.tensor].sums,
              "a gradient for each load that has a derivative");
    }
    expression_.partials = partials.data();
    expression_.partial_count = bounded(partials.size(), 0, kMaxSteps);
  }

  void decode_access(const args::Step& given, Step& step) override {
    if (step.kind == StepKind::Input) {
      step.input = needed(given.input);
      const bool is_score = step.input == ModInput::Score;
      require(step.exact != is_score && (is_score_ || !is_score), "an input that the mod has");
      step.by_query = is_score || step.input == ModInput::Query;
      step.by_key = is_score || step.input == ModInput::Key;
      return;
    }
    require(step.kind == StepKind::Lookup, "a step that a mod may have");
    step.tensor = bounded(needed(given.tensor), 0, int32_t(given_.tables.size()) - 1);
    require(is_floating(expression_.captures.tables[step.tensor].dtype) != step.exact,
            "a load of its table's type");
    take_operands(given, step, bounded(given.operands.size(), 0, kMaxTableRank), true);
  }

  const args::Mod& given_;
  Expression& expression_;
  const bool is_score_;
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
  if (given.score) ModDecoder(*given.score, mods.score, true).decode(has_scores, backward);
  if (given.mask) ModDecoder(*given.mask, mods.mask, false).decode(has_scores, false);
  require(!given.blocks == !given.mask, "a block mask with each mask mod");
  if (given.blocks) mods.blocks = decode_blocks(*given.blocks, p);
  mods.decodes = given.decodes;
  const int32_t kernels = bounded(given.kernels.size(), 0, 2);
  for (int i = 0; i < 2; ++i)
    mods.kernels[i] = i < kernels ? bounded(given.kernels[i], 0, INT32_MAX) : -1;
  p.mods = &mods;
}

}  // namespace ft
