// Runs an Interpreted kernel a block of points at a time. Each step has a row of values, one for
// each point, so each step is one dense loop.
#pragma once

#include "cpu/kernels/interpreter_plan.h"

namespace ft::cpu::FT_ISA {

class PointBlock {
 public:
  // A thread's scratch memory: the plan's rows, and where each step's values are.
  struct Memory {
    int32_t* rows;
    void** values;
  };

  // Readies `memory` for all of a thread's blocks.
  static void prepare(const Interpreted& kernel, const InterpreterPlan& plan, Memory memory) {
    for (int number = 0; number < kernel.step_count; ++number) {
      const Step& step = kernel.steps[number];
      void* const row = memory.values[number] = memory.rows + plan[number].row * plan.row_stride();
      if (step.kind != StepKind::Constant) continue;
      fill(static_cast<int32_t*>(row), plan.points(), step.value.whole);
    }
  }

  PointBlock(const Interpreted& kernel, const InterpreterPlan& plan, int64_t first, Memory memory,
             FaultRecord& faults)
      : kernel_(kernel),
        plan_(plan),
        first_(first),
        count_(int(lesser<int64_t>(plan.points(), kernel.count - first))),
        memory_(memory),
        faults_(faults) {
    for (int dim = kernel.rank - 1; dim > 0; first /= kernel.sizes[dim--])
      start_[dim] = first % kernel.sizes[dim];
    start_[0] = first;
  }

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
        compute(step, place<int32_t>(number));
      } else {
        compute(step, place<float>(number));
      }
    }
  }

 private:
  static constexpr int64_t kOutside = -1;

  template <class T>
  T* row(int step) const {
    return static_cast<T*>(memory_.values[step]);
  }

  // Chooses where a step's values go: in a dense tensor where that saves a copy, and else its row.
  template <class T>
  T* place(int number) {
    const Step& step = kernel_.steps[number];
    const int write = step.kind == StepKind::Apply ? plan_[number].write : -1;
    T* values = step.kind == StepKind::Read && plan_.reads_in_place(number) ? dense<T>(step)
                : write >= 0 ? dense<T>(kernel_.steps[write])
                             : nullptr;
    if (!values)
      values = reinterpret_cast<T*>(memory_.rows) + plan_[number].row * plan_.row_stride();
    memory_.values[number] = values;
    return values;
  }

  // The block's elements of the step's tensor, if they are an array of T.
  template <class T>
  T* dense(const Step& step) const {
    const Interpreted::Tensor& tensor = kernel_.tensors[step.tensor];
    if (tensor.dtype != kDTypeOf<T>) return nullptr;
    if (tensor.is_dense) return static_cast<T*>(tensor.data) + first_;
    const int last = kernel_.rank - 1;
    const bool in_one_row = start_[last] + count_ <= kernel_.sizes[last];
    return in_one_row && tensor.strides[last] == 1
               ? static_cast<T*>(tensor.data) + offset_of(tensor, start_)
               : nullptr;
  }

  static int64_t offset_of(const Interpreted::Tensor& tensor, const int64_t* point) {
    int64_t offset = 0;
    for (int dim = 0; dim < tensor.rank; ++dim) offset += point[dim] * tensor.strides[dim];
    return offset;
  }

  template <class T>
  void compute(const Step& step, T* out) {
    const int32_t* const operands = step.operands;
    const T *const a = row<T>(operands[0]), *const b = row<T>(operands[1]);
    switch (step.kind) {
      case StepKind::Coordinate:
        return count_along(step.dim, out);
      case StepKind::Constant:
        return;
      case StepKind::Read:
        if (out == dense<T>(step)) return;
        return each_run(step, [&](const Matrix& run, int at, int64_t length) {
          read_block<T>({out + at, 0}, run, 1, length);
        });
      case StepKind::Write:
        if (a == dense<T>(step)) return;
        return each_run(step, [&](const Matrix& run, int at, int64_t length) {
          write_block<T>(run, {row<T>(operands[0]) + at, 0}, 1, length);
        });
      case StepKind::Check:
        for (int i = 0; i < count_; ++i) {
          if (a[i] < 0 || a[i] >= b[i])
            faults_.report({Fault::Index, int32_t(a[i]), int64_t(b[i])});
        }
        return convert_line(out, a, count_);
      case StepKind::Load:
        return gather(locate(step, operands), out);
      case StepKind::Store:
        return scatter(locate(step, operands + 1), a);
      case StepKind::Update:
        return update(locate(step, operands + 1), step.function, a);
      case StepKind::Variable:
        return convert_line(out, a, count_);
      case StepKind::Assign:
        return convert_line(row<T>(operands[0]), b, count_);
      case StepKind::Loop:
      case StepKind::End:
        return;
      default:
        return faults_.report(
            compute_line(kernel_.steps, step, out, {{a, b, row<T>(operands[2])}}, count_));
    }
  }

  template <class T>
  void count_along(int dim, T* out) const {
    int64_t period = 1;  // How many points in a row share a coordinate.
    for (int inner = dim + 1; inner < kernel_.rank; ++inner) period *= kernel_.sizes[inner];
    const int64_t size = kernel_.sizes[dim];
    int64_t place = start_[dim], left = period - first_ % period;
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

  // Calls `visit(elements, at, length)` for each run of the block's points that lies in one row of
  // the step's tensor.
  template <class Visitor>
  void each_run(const Step& step, Visitor visit) const {
    const Interpreted::Tensor& tensor = kernel_.tensors[step.tensor];
    if (tensor.is_dense) return visit(Matrix{advance(tensor, first_), 0, 1}, 0, count_);
    const int last = kernel_.rank - 1;
    int64_t place[kMaxRank];
    for (int dim = 0; dim <= last; ++dim) place[dim] = start_[dim];
    for (int at = 0; at < count_;) {
      const int length = int(lesser<int64_t>(kernel_.sizes[last] - place[last], count_ - at));
      visit(Matrix{advance(tensor, offset_of(tensor, place)), 0, tensor.strides[last]}, at, length);
      at += length;
      place[last] = 0;
      for (int dim = last - 1; dim >= 0 && ++place[dim] == kernel_.sizes[dim]; --dim)
        place[dim] = 0;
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
  const InterpreterPlan& plan_;
  const int64_t first_;
  const int count_;
  const Memory memory_;
  FaultRecord& faults_;
  int64_t start_[kMaxRank];  // The first point's coordinates.
  alignas(64) int64_t offsets_[InterpreterPlan::kPointsWithIndices];
};

inline void run(Context& context, const Interpreted& kernel) {
  const InterpreterPlan plan(context, kernel);
  const int points = plan.points();
  const int64_t blocks = ceil_div(kernel.count, points), share = kernel.ordered ? blocks : 1;
  const Team team(context, blocks / share, plan.steps_run() * points / 2);
  const Scratch<int32_t> rows(context, plan.rows() * plan.row_stride(), team.size());
  const Scratch<void*> values(context, kernel.step_count, team.size());
  for (int member = 0; member < team.size(); ++member)
    PointBlock::prepare(kernel, plan, {rows.get(member), values.get(member)});
  FaultRecord faults;
  team.for_each([&](int64_t item, int member) {
    for (int64_t block = item * share; block < (item + 1) * share; ++block) {
      PointBlock(kernel, plan, block * points, {rows.get(member), values.get(member)}, faults)
          .run(0, kernel.step_count);
    }
  });
  faults.raise();
}

}  // namespace ft::cpu::FT_ISA
