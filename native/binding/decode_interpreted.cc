// The decoding of common/interpreted.h.
#include <algorithm>
#include <array>

#include "binding/operands.h"

namespace ft {
namespace {

class StepReader {
  using Step = Interpreted::Step;

 public:
  StepReader(Arguments& arguments, Interpreted& kernel) : arguments_(arguments), kernel_(kernel) {
    kernel.tensors = tensors_.data();
    kernel.steps = steps_.data();
    require(arguments.tensors_left() <= tensors_.size(), "fewer tensors");
    while (arguments.tensors_left()) read_tensor(tensors_[tensor_count_++]);
    read_space();
    const int32_t step_count = int32_t(arguments.integer(0, steps_.size()));
    for (; kernel.step_count < step_count; ++kernel.step_count)
      read_step(steps_[kernel.step_count]);
    require(!loop_, "an end for each loop");
  }

 private:
  void read_tensor(Interpreted::Tensor& tensor) {
    const TensorView& view = arguments_.tensor();
    static_cast<Array&>(tensor) = view;
    tensor.rank = view.rank;
    int64_t volume = 1;
    for (int dim = 0; dim < view.rank; ++dim) {
      tensor.sizes[dim] = view.sizes[dim], tensor.strides[dim] = view.strides[dim];
      volume *= std::max<int64_t>(view.sizes[dim], 1);
    }
    largest_ = std::max(largest_, volume);
  }

  void read_space() {
    kernel_.ordered = arguments_.flag();
    kernel_.rank = int32_t(arguments_.integer(1, kMaxRank));
    kernel_.count = 1;
    for (int dim = 0; dim < kernel_.rank; ++dim) {
      kernel_.sizes[dim] = arguments_.integer(1, INT32_MAX);
      require(kernel_.sizes[dim] <= largest_ / kernel_.count, "no more points than elements");
      kernel_.count *= kernel_.sizes[dim];
    }
  }

  void read_step(Step& step) {
    step.kind = Interpreted::Kind(arguments_.integer(0, Interpreted::End));
    step.exact = arguments_.flag();
    operand_count_ = 0;
    switch (step.kind) {
      case Interpreted::Coordinate:
        require(step.exact, "an int32 coordinate");
        step.dim = int32_t(arguments_.integer(0, kernel_.rank - 1));
        return;
      case Interpreted::Constant:
        step.constant =
            step.exact ? double(arguments_.integer(INT32_MIN, INT32_MAX)) : arguments_.number();
        return;
      case Interpreted::Apply:
        return read_operands(step, read_function(step), step.exact);
      case Interpreted::Convert:
        return read_operands(step, 1, !step.exact);
      case Interpreted::Check:
        require(step.exact, "an int32 index");
        return read_operands(step, 2, true);
      case Interpreted::Load:
        return read_access(step);
      case Interpreted::Update:
        require(read_function(step) == 2, "a function of two operands");
        [[fallthrough]];
      case Interpreted::Store:
        read_operands(step, 1, step.exact);
        return read_access(step);
      case Interpreted::Variable:
        return read_operands(step, 1, step.exact);
      case Interpreted::Assign:
        read_operands(step, 2, step.exact);
        return require(steps_[step.operands[0]].kind == Interpreted::Variable, "a variable to set");
      case Interpreted::Loop:
        require(step.exact && !loop_, "a loop that counts in int32, within no other");
        step.count = int32_t(arguments_.integer(0, std::min<int64_t>(largest_, INT32_MAX)));
        loop_ = &step;
        return;
      case Interpreted::End:
        require(loop_ != nullptr, "a loop to end");
        loop_->end = kernel_.step_count;
        loop_ = nullptr;
    }
  }

  // Returns its count of operands.
  int read_function(Step& step) {
    int inputs = 0;
    step.function = ScalarFunction(arguments_.integer(0, kScalarFunctionCount - 1));
    with_functor(step.function, [&](auto functor) {
      inputs = functor.kInputs;
      require(functor.kExact || !step.exact, "a function that has an integer form");
    });
    return inputs;
  }

  void read_operands(Step& step, int count, bool exact) {
    for (int i = 0; i < count; ++i) {
      const int32_t operand = int32_t(arguments_.integer(0, kernel_.step_count - 1));
      require(steps_[operand].exact == exact, "an operand of the matching type");
      step.operands[operand_count_++] = operand;
    }
  }

  void read_access(Step& step) {
    step.tensor = int32_t(arguments_.integer(0, tensor_count_ - 1));
    const Interpreted::Tensor& tensor = tensors_[step.tensor];
    require(step.kind != Interpreted::Update || tensor.dtype == (step.exact ? kInt : kFloat),
            "an update of float32 or int32, in that type");
    read_operands(step, tensor.rank, true);
  }

  using Tensors = std::array<Interpreted::Tensor, Interpreted::kMaxTensors>;
  using Steps = std::array<Step, Interpreted::kMaxSteps>;

  Arguments& arguments_;
  Interpreted& kernel_;
  Tensors& tensors_ = arguments_.make<Tensors>();
  Steps& steps_ = arguments_.make<Steps>();
  int tensor_count_ = 0, operand_count_ = 0;
  int64_t largest_ = 1;  // Bounds the points and the loops, so that a bad size cannot hang.
  Step* loop_ = nullptr;
};

}  // namespace

void decode(Arguments& arguments, Interpreted& kernel) { StepReader{arguments, kernel}; }

}  // namespace ft
