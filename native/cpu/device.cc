// The CPU as a device. Every kernel has finished when its `run` returns, so nothing is ever queued.
#include "common/device.h"

#include <chrono>
#include <cstring>

#include "common/compiler.h"
#include "common/libraries.h"
#include "cpu/allocator.h"
#include "cpu/host.h"
#include "cpu/instruction_set.h"
#include "cpu/thread_pool.h"

namespace ft::cpu {
namespace {

// An empty host buffer may be null, which memcpy does not allow.
void copy_bytes(void* destination, const void* source, size_t bytes) {
  if (bytes) std::memcpy(destination, source, bytes);
}

[[noreturn]] void refuse_gpu_code() {
  throw Error("NOT_SUPPORTED", "the CPU runs only its built-in kernels");
}

class CpuDevice final : public Device, private Executor {
 public:
  DeviceInfo info() override {
    return {processor_name(), instruction_set_.name, pool_.threads(), allocator_.capacity_bytes()};
  }

  Heap& heap() override { return heap_; }
  Groups& groups() override { refuse_gpu_code(); }

  void set_batch_invariant(bool enabled) override { context_.batch_invariant = enabled; }

  void execute(const std::function<void(Executor&)>& work) override { work(*this); }

  void on_other_thread(const std::function<void()>& work) override {
    const std::shared_ptr<void> restore(nullptr, [&](void*) { context_.heap = &heap_; });
    context_.heap = &other_heap_;
    work();
  }

  Replay prepare(Program program) override {
    return [this, program = std::move(program)](const std::vector<Binding>& buffers) {
      program(*this, buffers);
    };
  }

  std::vector<LoadedKernel> load_kernels(const std::string&,
                                         const std::vector<std::string>&) override {
    refuse_gpu_code();
  }

  void write(void* destination, const void* host, size_t bytes) override {
    copy_bytes(destination, host, bytes);
  }

  void read(void* host, const void* source, size_t bytes) override {
    copy_bytes(host, source, bytes);
  }

  std::function<void(void*)> read_later(const void* source, size_t bytes) override {
    return [source, bytes](void* host) { copy_bytes(host, source, bytes); };
  }

  void synchronize() override {}

  void mark() override { marks_.push_back(Clock::now()); }

  std::vector<double> take_marks() override {
    std::vector<double> times;
    for (const Clock::time_point time : marks_) {
      times.push_back(std::chrono::duration<double, std::milli>(time - marks_.front()).count());
    }
    marks_.clear();
    return times;
  }

 private:
  using Clock = std::chrono::steady_clock;

#define FT_DEFINE_RUN(type) \
  void run(const type& kernel) override { instruction_set_.kernels->run##type(context_, kernel); }
  FT_KERNELS(FT_DEFINE_RUN)
  FT_CPU_KERNELS(FT_DEFINE_RUN)
#undef FT_DEFINE_RUN

  void run(const DropoutMask& mask) override {
    const auto draw = [](const void* closure, int64_t begin, int64_t end, int) {
      for (int64_t span = begin; span < end; ++span)
        static_cast<const DropoutMask*>(closure)->draw_span(span);
    };
    const int64_t spans = ceil_div(mask.count, DropoutMask::kSpan), grain = 4096;
    context_.run({draw, &mask, spans, grain, spans > grain ? context_.threads() : 1});
  }

#define FT_REFUSE(type) \
  void run(const type&) override { refuse_gpu_code(); }
  FT_GPU_KERNELS(FT_REFUSE)
#undef FT_REFUSE

  const InstructionSet instruction_set_ = choose_instruction_set();
  HostAllocator allocator_;
  Heap heap_{allocator_};
  HostAllocator other_allocator_;
  Heap other_heap_{other_allocator_};  // For kernels' scratch memory, on another thread.
  ThreadPool pool_{choose_thread_count()};
  Context context_{&heap_, pool_};
  std::vector<Clock::time_point> marks_;
};

}  // namespace
}  // namespace ft::cpu

std::string ft::compiler_version() { cpu::refuse_gpu_code(); }
std::string ft::compile_code(const std::vector<SourceFile>&, const std::string&) {
  cpu::refuse_gpu_code();
}

void ft::open_products_library() { cpu::refuse_gpu_code(); }
void ft::open_collectives_library() { cpu::refuse_gpu_code(); }

int ft::count_devices() { return 1; }

std::unique_ptr<ft::Device> ft::open_device(int ordinal) {
  require(ordinal == 0, "the CPU's ordinal to be 0");
  return std::make_unique<cpu::CpuDevice>();
}
