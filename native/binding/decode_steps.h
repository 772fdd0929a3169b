// Checks that an expression's steps are well formed. A subclass adds the kinds that touch its
// tensors.
#pragma once

#include "binding/operands.h"
#include "common/step.h"

namespace ft {

class StepDecoder {
 protected:
  StepDecoder(Reader& reader, const std::vector<args::Step>& given, int most)
      : steps_(reader.make<std::vector<Step>>(bounded(given.size(), 0, most))) {}

  void decode_steps(const std::vector<args::Step>& all) {
    for (const args::Step& given : all) {
      Step& step = steps_[count_];
      step.kind = given.kind;
      step.exact = given.exact;
      decode_step(given, step);
      require(step.operand_count == int(given.operands.size()), "the operands that a step takes");
      ++count_;
    }
  }

  virtual void decode_access(const args::Step& given, Step& step) = 0;

  // `number`, which must be that of a decoded step, of the type that `exact` says, if any.
  int32_t earlier_step(int32_t number, std::optional<bool> exact) const {
    const Step& step = steps_[bounded(number, 0, count_ - 1)];
    require(!exact.has_value() || step.exact == *exact, "a step of the matching type");
    return number;
  }

  // The next `count` of the step's operands.
  void take_operands(const args::Step& given, Step& step, int count, std::optional<bool> exact) {
    require(step.operand_count + count <= int(given.operands.size()),
            "the operands that a step takes");
    for (int i = 0; i < count; ++i, ++step.operand_count) {
      const int32_t operand = earlier_step(given.operands[step.operand_count], exact);
      step.operands[step.operand_count] = operand;
      step.by_query |= steps_[operand].by_query;
      step.by_key |= steps_[operand].by_key;
    }
  }

  std::vector<Step>& steps_;
  int32_t count_ = 0;

 private:
  void decode_step(const args::Step& given, Step& step) {
    switch (step.kind) {
      case StepKind::Constant:
      case StepKind::Literal:
        step.value = step.exact ? bit_cast<Word>(int32_of(needed(given.value)))
                                : Word{float(needed(given.value))};
        return;
      case StepKind::Apply:
        step.function = needed(given.fn);
        return take_operands(given, step, inputs_of(step.function, step.exact), step.exact);
      case StepKind::Convert:
        return take_operands(given, step, 1, !step.exact);
      case StepKind::Round:
        step.dtype = needed(given.dtype);
        require(step.dtype != DType::Float8 && is_floating(step.dtype) != step.exact,
                "a dtype that is computed in the step's type");
        return take_operands(given, step, 1, std::nullopt);
      default:
        return decode_access(given, step);
    }
  }
};

}  // namespace ft
