// Runs an Interpreted kernel a block of points at a time. Each step has a row of values, one for
// each point, so each step is one dense loop.
#pragma once

#include "common/interpreted.h"
#include "cpu/kernels/pointwise.h"

namespace ft::cpu::FT_ISA {

class PointBlock {
 public:
  static constexpr int kPoints = 256;

  // `rows` has room for kPoints values of each step.
  PointBlock(const Interpreted& kernel, int64_t first, char* rows, FaultRecord& faults)
      : kernel_(kernel),
        first_(first),
        count_(int(lesser<int64_t>(kPoints, kernel.count - first))),
        rows_(rows),
        faults_(faults) {}

  void run(int begin, int end) {
    for (int number = begin; number < end; ++number) {
      const Step& step = kernel_.steps[number];
      if (step.kind == StepKind::Loop) {
        for (int32_t turn = 0; turn < step.count; ++turn) {
          fill(row<int32_t>(number), count_, turn);
          run(number + 1, step.end);
        }
        number = step.end;
      } else if (step.exact) {
        compute(step, row<int32_t>(number));
      } else {
        compute(step, row<float>(number));
      }
    }
  }

 private:
  using Step = Interpreted::Step;
  static constexpr int64_t kOutside = -1;

  template <class T>
  T* row(int step) const {
    return reinterpret_cast<T*>(rows_) + step * kPoints;
  }

  template <class T>
  void compute(const Step& step, T* out) {
    const int32_t* const operands = step.operands;
    const T *const a = row<T>(operands[0]), *const b = row<T>(operands[1]);
    switch (step.kind) {
      case StepKind::Coordinate:
        return count_along(step.dim, out);
      case StepKind::Constant:
        return fill(out, count_, T(step.constant));
      case StepKind::Apply:
        return faults_.report(loop_of<T>(step.function)(out, a, b, row<T>(operands[2]), count_));
      case StepKind::Convert:
        return copy(out, row<Conditional<kIsFloating<T>, int32_t, float>>(operands[0]));
      case StepKind::Check:
        for (int i = 0; i < count_; ++i) {
          if (a[i] < 0 || a[i] >= b[i])
            faults_.report({Fault::Index, int32_t(a[i]), int64_t(b[i])});
        }
        return copy(out, a);
      case StepKind::Load:
        return gather(locate(step, operands), out);
      case StepKind::Store:
        return scatter(locate(step, operands + 1), a);
      case StepKind::Update:
        return update(locate(step, operands + 1), step.function, a);
      case StepKind::Variable:
        return copy(out, a);
      case StepKind::Assign:
        return copy(row<T>(operands[0]), b);
      case StepKind::Loop:
      case StepKind::End:
        return;
    }
  }

  template <class To, class From>
  void copy(To* to, const From* from) const {
    for (int i = 0, count = count_; i < count; ++i) to[i] = convert<To>(from[i]);
  }

  template <class T>
  void count_along(int dim, T* out) const {
    int64_t period = 1;  // How many points in a row share a coordinate.
    for (int inner = dim + 1; inner < kernel_.rank; ++inner) period *= kernel_.sizes[inner];
    const int64_t size = kernel_.sizes[dim];
    int64_t place = first_ / period % size, left = period - first_ % period;
    for (int64_t i = 0, length; i < count_; i += length) {
      if (period == 1) {
        length = lesser(size - place, count_ - i);
        for (int32_t j = 0; j < length; ++j) out[i + j] = T(int32_t(place) + j);
        place = 0;
      } else {
        length = lesser(left, count_ - i);
        for (int64_t j = 0; j < length; ++j) out[i + j] = T(place);
        place = place + 1 < size ? place + 1 : 0;
        left = period;
      }
    }
  }

  // Fills `offsets_`. Each product is of an index that is in range, and so cannot overflow.
  Array locate(const Step& step, const int32_t* indices) {
    const Interpreted::Tensor& tensor = kernel_.tensors[step.tensor];
    const int count = count_;
    fill(offsets_, count, int64_t(0));
    for (int dim = 0; dim < tensor.rank; ++dim) {
      const int32_t* const index = row<int32_t>(indices[dim]);
      const int64_t size = tensor.sizes[dim], stride = tensor.strides[dim];
      for (int i = 0; i < count; ++i) {
        const bool inside = (index[i] >= 0) & (index[i] < size) & (offsets_[i] != kOutside);
        offsets_[i] = inside ? offsets_[i] + index[i] * stride : kOutside;
      }
    }
    return tensor;
  }

  template <class T>
  void gather(Array from, T* out) const {
    with_elements(from, [&](const auto* elements) {
      for (int i = 0, count = count_; i < count; ++i)
        out[i] = offsets_[i] == kOutside ? T() : convert<T>(elements[offsets_[i]]);
    });
  }

  template <class T>
  void scatter(Array to, const T* values) const {
    with_elements(to, [&](auto* elements) {
      using To = std::remove_pointer_t<decltype(elements)>;
      for (int i = 0, count = count_; i < count; ++i) {
        if (offsets_[i] != kOutside) elements[offsets_[i]] = convert<To>(values[i]);
      }
    });
  }

  // One point after another, since several may have one target.
  template <class T>
  void update(Array to, ScalarFunction function, const T* values) const {
    const PointwiseLoop<T> combine = loop_of<T>(function);
    for (int i = 0; i < count_; ++i) {
      if (offsets_[i] == kOutside) continue;
      T* const target = static_cast<T*>(to.data) + offsets_[i];
      faults_.report(combine(target, target, values + i, nullptr, 1));
    }
  }

  const Interpreted& kernel_;
  const int64_t first_;
  const int count_;
  char* const rows_;
  FaultRecord& faults_;
  alignas(64) int64_t offsets_[kPoints];
};

inline void run(Context& context, const Interpreted& kernel) {
  constexpr int kPoints = PointBlock::kPoints;
  int64_t steps_run = 0, turns = 1;
  for (int number = 0; number < kernel.step_count; ++number) {
    const Interpreted::Step& step = kernel.steps[number];
    if (step.kind == StepKind::Loop) turns = step.count;
    if (step.kind == StepKind::End) turns = 1;
    steps_run += turns;
  }

  const int64_t blocks = ceil_div(kernel.count, kPoints), share = kernel.ordered ? blocks : 1;
  const Team team(context, blocks / share, steps_run * kPoints / 2);
  const Scratch<int32_t> rows(context, kernel.step_count * kPoints, team.size());
  FaultRecord faults;
  team.for_each([&](int64_t item, int member) {
    for (int64_t block = item * share; block < (item + 1) * share; ++block) {
      PointBlock(kernel, block * kPoints, reinterpret_cast<char*>(rows.get(member)), faults)
          .run(0, kernel.step_count);
    }
  });
  faults.raise();
}

}  // namespace ft::cpu::FT_ISA
