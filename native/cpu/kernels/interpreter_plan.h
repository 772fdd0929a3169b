// How an Interpreted kernel's points are cut into blocks, and where a block keeps each step's
// values.
#pragma once

#include "common/interpreted.h"
#include "cpu/kernels/steps.h"

namespace ft::cpu::FT_ISA {

class InterpreterPlan {
 public:
  static constexpr int kPointsWithIndices = 256;

  struct Entry {
    int32_t row;        // Of a block's scratch memory.
    int32_t last_use;   // The last step that takes this one as an operand.
    int32_t next_free;  // While planning: another step whose row is free too, or -1.
    int32_t write;      // The Write in whose tensor it may compute its values, or -1.
    bool is_written;    // Whether it is the operand of any Write.
  };

  InterpreterPlan(Context& context, const Interpreted& kernel)
      : kernel_(kernel), entries_(context, kernel.step_count) {
    int64_t turns = 1;
    for (int number = 0; number < kernel.step_count; ++number) {
      const Step& step = kernel.steps[number];
      if (step.kind == StepKind::Loop) turns = step.count;
      if (step.kind == StepKind::End) turns = 1;
      steps_run_ += turns;
      is_elementwise_ &= step.kind == StepKind::Constant || step.kind == StepKind::Apply ||
                         step.kind == StepKind::Convert || step.kind == StepKind::Round ||
                         step.kind == StepKind::Read || step.kind == StepKind::Write;
      entry(number) = {number, number, -1, -1, false};
      for (int i = 0; i < step.operand_count; ++i) entry(step.operands[i]).last_use = number;
      if (step.kind == StepKind::Write) entry(step.operands[0]).is_written = true;
    }
    rows_ = kernel.step_count;
    points_ =
        int(lesser<int64_t>(kernel.count, is_elementwise_ ? kLongestLine : kPointsWithIndices));
    // A block that is one row of the points reads a broadcast tensor in place.
    const int64_t columns = kernel.sizes[kernel.rank - 1];
    if (is_elementwise_ && columns >= kPointsWithIndices)
      points_ = int(lesser<int64_t>(points_, columns));
    if (is_elementwise_) share_rows(), place_last_result();
  }

  const Entry& operator[](int step) const { return entries_.get()[step]; }
  int rows() const { return rows_; }
  int64_t steps_run() const { return steps_run_; }
  // Whether a Read may leave dense values where they lie.
  bool reads_in_place(int step) const {
    return is_elementwise_ && writes_last_ && !(*this)[step].is_written;
  }

  int points() const { return points_; }
  // Rows are not a multiple of 4 KB apart, where a load would wait for a store to another row.
  int row_stride() const { return int(round_up(points_, 16)) + 80; }

 private:
  Entry& entry(int step) { return entries_.get()[step]; }

  // A row is used again after its last use, so that all stay in the first cache. A constant's row
  // is filled once for all blocks, and so is its own.
  void share_rows() {
    int32_t free = -1;
    rows_ = 0;
    for (int number = 0; number < kernel_.step_count; ++number) {
      const Step& step = kernel_.steps[number];
      if (step.kind == StepKind::Constant || free < 0) {
        entry(number).row = rows_++;
      } else {
        entry(number).row = entry(free).row;
        free = entry(free).next_free;
      }
      const auto release = [&](int32_t spent) {
        if (entry(spent).last_use != number || kernel_.steps[spent].kind == StepKind::Constant)
          return;
        entry(spent).last_use = -1;
        entry(spent).next_free = free;
        free = spent;
      };
      for (int i = 0; i < step.operand_count; ++i) release(step.operands[i]);
      release(number);
    }
  }

  // Once only Writes are left nothing reads memory again, so the step before may fill its tensor.
  void place_last_result() {
    int last = kernel_.step_count - 1;
    while (last >= 0 && kernel_.steps[last].kind == StepKind::Write) --last;
    for (int number = 0; number < kernel_.step_count; ++number) {
      const Step& step = kernel_.steps[number];
      if (step.kind != StepKind::Write) continue;
      writes_last_ &= number > last;
      if (number > last && step.operands[0] == last) entry(last).write = number;
    }
  }

  const Interpreted& kernel_;
  Scratch<Entry> entries_;
  bool is_elementwise_ = true, writes_last_ = true;
  int rows_, points_;
  int64_t steps_run_ = 0;
};

}  // namespace ft::cpu::FT_ISA
