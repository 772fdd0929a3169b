#include "common/device.h"

#include <mutex>
#include <utility>

#include "gpu/allocator.h"
#include "gpu/blas.h"
#include "gpu/executor.h"
#include "gpu/graph.h"
#include "gpu/uploads.h"

namespace ft::gpu {
namespace {

Shared<Fault*> make_fault_record() {
  const std::shared_ptr<void> memory = make_pinned(sizeof(Fault));
  return {memory, new (memory.get()) Fault{}};
}

Shared<uint32_t*> make_counters(Stream stream) {
  constexpr size_t kBytes = kWorkCounters * sizeof(uint32_t);
  void* counters;
  check(GPU(Malloc)(&counters, kBytes), "allocating memory");
  const Shared<uint32_t*> owned(static_cast<uint32_t*>(counters), GPU(Free));
  check(GPU(MemsetAsync)(counters, 0, kBytes, stream), "clearing memory");
  return owned;
}

class HeapScratch final : public Scratch {
 public:
  explicit HeapScratch(Heap& heap) : heap_(heap) {}

  void begin_launch() override { blocks_.clear(); }

 private:
  char* take_bytes(size_t bytes) override {
    return blocks_.emplace_back(heap_.allocate(bytes)).get();
  }

  Heap& heap_;
  std::vector<Block> blocks_;
};

class GpuDevice final : public Device {
 public:
  GpuDevice(int ordinal, const Properties& properties)
      : ordinal_(ordinal),
        gpu_{stream_.get(),
             properties.major * 10 + properties.minor,
             properties.multiProcessorCount,
             most_shared_bytes(properties),
             fault_.get(),
             counters_.get(),
             &blas_,
             &modules_},
        info_{properties.name, architecture_of(properties), gpu_.multiprocessors,
              properties.totalGlobalMem},
        allocator_(stream_.get(), properties.totalGlobalMem) {}

  ~GpuDevice() override { (void)GPU(StreamSynchronize)(gpu_.stream); }

  DeviceInfo info() override { return info_; }
  Heap& heap() override { return select(), heap_; }
  Groups& groups() override { return select(), collectives_; }

  void set_batch_invariant(bool enabled) override { gpu_.batch_invariant = enabled; }

  void execute(const std::function<void(Executor&)>& work) override {
    HeapScratch scratch(heap());
    StreamExecutor::issue({gpu_, scratch}, collectives_, work);
  }

  Replay prepare(Program program) override {
    std::shared_ptr<Workspace> workspace = workspace_.lock();
    if (!workspace) workspace_ = workspace = std::make_shared<Workspace>(heap_);
    return [this, graph = std::make_shared<Graph>(gpu_, collectives_, workspace,
                                                  std::move(program))](const auto& bindings) {
      select();
      graph->run(bindings);
    };
  }

  std::vector<LoadedKernel> load_kernels(const std::string& image,
                                         const std::vector<std::string>& entries) override {
    select();
    return modules_.load(image, entries);
  }

  std::shared_ptr<void> allocate_pinned(size_t bytes) override {
    return select(), make_pinned(bytes);
  }

  void write(void* destination, const void* host, size_t bytes) override {
    select();
    uploads_.write(gpu_.stream, destination, host, bytes);
  }

  void read(void* host, const void* source, size_t bytes) override {
    read_on(gpu_.stream, host, source, bytes);
  }

  // On a stream of its own, so that it waits for the work so far and holds up none that follows.
  std::function<void(void*)> read_later(const void* source, size_t bytes) override {
    select();
    return [this, source, bytes,
            ready = record_event(gpu_.stream, GPU(EventDisableTiming) | GPU(EventBlockingSync))](
               void* host) {
      check(GPU(EventSynchronize)(ready.get()), "running kernels");
      read_on(reading_stream_.get(), host, source, bytes);
    };
  }

  void synchronize() override { wait_for(gpu_.stream); }

  void mark() override {
    select();
    marks_.push_back(record_event(gpu_.stream, GPU(EventDefault)));
  }

  std::vector<double> take_marks() override {
    const auto marks = std::exchange(marks_, {});
    synchronize();
    std::vector<double> times;
    for (const auto& mark : marks) {
      float elapsed;
      check(GPU(EventElapsedTime)(&elapsed, marks.front().get(), mark.get()), "reading a timer");
      times.push_back(elapsed);
    }
    return times;
  }

 private:
  void select() const { check(GPU(SetDevice)(ordinal_), "selecting the device"); }

  void read_on(Stream stream, void* host, const void* source, size_t bytes) {
    select();
    check(GPU(MemcpyAsync)(host, source, bytes, GPU(MemcpyDeviceToHost), stream),
          "reading a tensor");
    wait_for(stream);
  }

  void wait_for(Stream stream) {
    check(GPU(StreamSynchronize)(stream), "running kernels");
    collectives_.raise_failure();
    const std::lock_guard lock(fault_mutex_);
    if (fault_->kind != Fault::None) std::exchange(*fault_, {}).raise();
  }

  const int ordinal_;
  const Shared<Stream> stream_ = make_stream(), reading_stream_ = make_stream();
  const Shared<Fault*> fault_ = make_fault_record();
  const Shared<uint32_t*> counters_ = make_counters(stream_.get());
  std::mutex fault_mutex_;
  Blas blas_;
  Modules modules_;
  Collectives collectives_{ordinal_, stream_.get()};
  Uploads uploads_;
  Gpu gpu_;
  const DeviceInfo info_;
  CachingAllocator allocator_;
  Heap heap_{allocator_};
  std::weak_ptr<Workspace> workspace_;  // It goes with the last graph.
  std::vector<Shared<Event>> marks_;
};

}  // namespace
}  // namespace ft::gpu

std::unique_ptr<ft::Device> ft::open_device(int ordinal) {
  gpu::Properties properties;
  gpu::check(GPU(SetDevice)(ordinal), "starting the device");
  gpu::check(GPU(GetDeviceProperties)(&properties, ordinal), "describing the device");
  return std::make_unique<gpu::GpuDevice>(ordinal, properties);
}
