// What a kernel's threads share: its work, its scratch memory and its first fault.
#pragma once

#include "cpu/context.h"

namespace ft::cpu::FT_ISA {

// The threads that a loop over `items` is worth. Which member runs an item varies from run to run,
// so an item's result must depend on its index alone.
class Team {
 public:
  // `item_cycles` is a rough cost: a factor of two hardly matters.
  Team(Context& context, int64_t items, int64_t item_cycles) : context_(context), items_(items) {
    const double cycles = double(items) * double(item_cycles);
    const int64_t useful = int64_t(lesser(cycles / kCyclesPerMember, double(items)));
    size_ = int(greater<int64_t>(1, lesser<int64_t>(useful, context.threads())));
    grain_ = greater<int64_t>(
        1, lesser(items / (4 * size_), kCyclesPerClaim / greater<int64_t>(item_cycles, 1)));
  }

  int size() const { return size_; }

  // Calls `body(item, member)` for each item. Items are claimed in rising order, so one may wait
  // for an earlier one.
  template <class Body>
  void for_each(const Body& body) const {
    const auto run = [](const void* closure, int64_t begin, int64_t end, int member) {
      for (int64_t item = begin; item < end; ++item) {
        (*static_cast<const Body*>(closure))(item, member);
      }
    };
    context_.run({run, &body, items_, grain_, size_});
  }

 private:
  // With less than this to do, a helper costs more in handover and cache misses than it saves.
  static constexpr int64_t kCyclesPerMember = 16384;
  static constexpr int64_t kCyclesPerClaim = 65536;

  Context& context_;
  int64_t items_, grain_;
  int size_;
};

// Calls `body(begin, count)` for pieces of [0, total) that are `length` long, but for the last.
template <class Body>
void for_each_piece(Context& context, int64_t total, int64_t length, int64_t element_cycles,
                    const Body& body) {
  Team(context, ceil_div(total, length), length * element_cycles).for_each([&](int64_t piece, int) {
    body(piece * length, lesser(length, total - piece * length));
  });
}

// Keeps a fault that threads meet until they have finished, since they may not throw.
class FaultRecord {
 public:
  void report(Fault fault) {
    lock_.acquire();
    if (fault_.kind == Fault::None) fault_ = fault;
    lock_.release();
  }

  void report(Fault::Kind kind) {
    if (kind != Fault::None) report({kind, 0, 0});
  }

  void raise() const {
    if (fault_.kind != Fault::None) raise_fault(fault_.kind, fault_.value, fault_.limit);
  }

 private:
  SpinLock lock_{};
  Fault fault_{};
};

// `copies` uninitialised arrays of `count` elements, which share no cache line.
template <class T>
class Scratch {
 public:
  Scratch(Context& context, int64_t count, int64_t copies = 1)
      : stride_(round_up(size_t(count) * sizeof(T), 64)), memory_(context, stride_ * copies) {}

  T* get(int64_t copy = 0) const { return reinterpret_cast<T*>(memory_.data() + copy * stride_); }

 private:
  size_t stride_;
  Workspace memory_;
};

}  // namespace ft::cpu::FT_ISA
