// The decoding of common/interpreted.h.
#include <algorithm>

#include "binding/decode_steps.h"

namespace ft {
namespace {

class KernelDecoder : StepDecoder {
 public:
  KernelDecoder(const args::Interpreted& given, Interpreted& kernel)
      : StepDecoder(given.reader, given.steps, Interpreted::kMaxSteps),
        kernel_(kernel),
        tensors_(given.reader.make<Tensors>(given.tensors.size())) {
    kernel.tensors = tensors_.data();
    kernel.ordered = given.ordered;
    for (size_t i = 0; i < tensors_.size(); ++i) decode_tensor(given.tensors[i], tensors_[i]);
    decode_space(given.shape);
    decode_steps(given.steps);
    kernel.steps = steps_.data(), kernel.step_count = count_;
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

  void decode_access(const args::Step& given, Step& step) override {
    switch (step.kind) {
      case StepKind::Coordinate:
        require(step.exact, "an int32 coordinate");
        step.dim = bounded(needed(given.dim), 0, kernel_.rank - 1);
        return;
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
        return decode_indices(given, step);
      case StepKind::Update:
        step.function = needed(given.fn);
        require(inputs_of(step.function, step.exact) == 2, "a function of two operands");
        [[fallthrough]];
      case StepKind::Store:
        take_operands(given, step, 1, step.exact);
        return decode_indices(given, step);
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
        loop_->end = count_;
        loop_ = nullptr;
        return;
      default:
        require(false, "a step that is not a mod's");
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

  void decode_indices(const args::Step& given, Step& step) {
    const Interpreted::Tensor& tensor = tensor_of(given, step);
    require(step.kind != StepKind::Update || tensor.dtype == (step.exact ? kInt : kFloat),
            "an update of float32 or int32, in that type");
    take_operands(given, step, tensor.rank, true);
  }

  using Tensors = std::vector<Interpreted::Tensor>;

  Interpreted& kernel_;
  Tensors& tensors_;
  int64_t largest_ = 1;  // Bounds the points and the loops, so that a bad size cannot hang.
  Step* loop_ = nullptr;
};

}  // namespace

void decode(const args::Interpreted& given, Interpreted& kernel) { KernelDecoder{given, kernel}; }

}  // namespace ft
