// The decoding of common/interpreted.h.
#include <algorithm>

#include "binding/operands.h"

namespace ft {
namespace {

class StepDecoder {
  using Step = Interpreted::Step;

 public:
  StepDecoder(const args::Interpreted& given, Interpreted& kernel)
      : kernel_(kernel),
        tensors_(given.reader.make<Tensors>(given.tensors.size())),
        steps_(given.reader.make<Steps>(bounded(given.steps.size(), 0, Interpreted::kMaxSteps))) {
    kernel.tensors = tensors_.data();
    kernel.steps = steps_.data();
    kernel.ordered = given.ordered;
    for (size_t i = 0; i < tensors_.size(); ++i) decode_tensor(given.tensors[i], tensors_[i]);
    decode_space(given.shape);
    for (const args::Step& step : given.steps) {
      decode_step(step, steps_[kernel.step_count]);
      require(steps_[kernel.step_count].operand_count == int(step.operands.size()),
              "the operands that a step takes");
      ++kernel.step_count;
    }
    require(!loop_, "an end for each loop");
  }

 private:
  void decode_tensor(const TensorView& view, Interpreted::Tensor& tensor) {
    static_cast<Array&>(tensor) = view;
    tensor.rank = view.rank;
    tensor.is_dense = view.is_dense();
    int64_t volume = 1;
    for (int dim = 0; dim < view.rank; ++dim) {
      tensor.sizes[dim] = view.sizes[dim], tensor.strides[dim] = view.strides[dim];
      volume *= std::max<int64_t>(view.sizes[dim], 1);
    }
    largest_ = std::max(largest_, volume);
  }

  void decode_space(const std::vector<int32_t>& shape) {
    kernel_.rank = bounded(shape.size(), 1, kMaxRank);
    kernel_.count = 1;
    for (int dim = 0; dim < kernel_.rank; ++dim) {
      kernel_.sizes[dim] = bounded(shape[dim], 1, INT32_MAX);
      require(kernel_.sizes[dim] <= largest_ / kernel_.count, "no more points than elements");
      kernel_.count *= kernel_.sizes[dim];
    }
  }

  void decode_step(const args::Step& given, Step& step) {
    step.kind = given.kind;
    step.exact = given.exact;
    switch (step.kind) {
      case StepKind::Coordinate:
        require(step.exact, "an int32 coordinate");
        step.dim = bounded(needed(given.dim), 0, kernel_.rank - 1);
        return;
      case StepKind::Constant:
        step.constant = step.exact ? int32_of(needed(given.value)) : needed(given.value);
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
      case StepKind::Read:
        require(is_floating(own_tensor(given, step).dtype) != step.exact,
                "a read in its tensor's type");
        return;
      case StepKind::Write:
        own_tensor(given, step);
        return take_operands(given, step, 1, step.exact);
      case StepKind::Check:
        require(step.exact, "an int32 index");
        return take_operands(given, step, 2, true);
      case StepKind::Load:
        return decode_access(given, step);
      case StepKind::Update:
        step.function = needed(given.fn);
        require(inputs_of(step.function, step.exact) == 2, "a function of two operands");
        [[fallthrough]];
      case StepKind::Store:
        take_operands(given, step, 1, step.exact);
        return decode_access(given, step);
      case StepKind::Variable:
        return take_operands(given, step, 1, step.exact);
      case StepKind::Assign:
        take_operands(given, step, 2, step.exact);
        return require(steps_[step.operands[0]].kind == StepKind::Variable, "a variable to set");
      case StepKind::Loop:
        require(step.exact && !loop_, "a loop that counts in int32, within no other");
        step.count = bounded(needed(given.count), 0, int32_t(lesser<int64_t>(largest_, INT32_MAX)));
        loop_ = &step;
        return;
      case StepKind::End:
        require(loop_ != nullptr, "a loop to end");
        loop_->end = kernel_.step_count;
        loop_ = nullptr;
    }
  }

  // The next `count` of the step's operands, which must be of the type that `exact` says, if any.
  void take_operands(const args::Step& given, Step& step, int count, std::optional<bool> exact) {
    require(step.operand_count + count <= int(given.operands.size()),
            "the operands that a step takes");
    for (int i = 0; i < count; ++i, ++step.operand_count) {
      const int32_t operand =
          bounded(given.operands[step.operand_count], 0, kernel_.step_count - 1);
      require(!exact.has_value() || steps_[operand].exact == *exact,
              "an operand of the matching type");
      step.operands[step.operand_count] = operand;
    }
  }

  const Interpreted::Tensor& tensor_of(const args::Step& given, Step& step) {
    step.tensor = bounded(needed(given.tensor), 0, int32_t(tensors_.size()) - 1);
    return tensors_[step.tensor];
  }

  // One in which each point has an element of its own.
  const Interpreted::Tensor& own_tensor(const args::Step& given, Step& step) {
    const Interpreted::Tensor& tensor = tensor_of(given, step);
    require(std::equal(tensor.sizes, tensor.sizes + tensor.rank, kernel_.sizes,
                       kernel_.sizes + kernel_.rank),
            "a tensor of the points' shape");
    return tensor;
  }

  void decode_access(const args::Step& given, Step& step) {
    const Interpreted::Tensor& tensor = tensor_of(given, step);
    require(step.kind != StepKind::Update || tensor.dtype == (step.exact ? kInt : kFloat),
            "an update of float32 or int32, in that type");
    take_operands(given, step, tensor.rank, true);
  }

  using Tensors = std::vector<Interpreted::Tensor>;
  using Steps = std::vector<Step>;

  Interpreted& kernel_;
  Tensors& tensors_;
  Steps& steps_;
  int64_t largest_ = 1;  // Bounds the points and the loops, so that a bad size cannot hang.
  Step* loop_ = nullptr;
};

}  // namespace

void decode(const args::Interpreted& given, Interpreted& kernel) { StepDecoder{given, kernel}; }

}  // namespace ft
