// The N-API surface, the same for every backend. lib/backend/addon-types.ts types and documents it.

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "binding/background.h"
#include "binding/launch.h"
#include "binding/owned.h"
#include "binding/task.h"
#include "common/libraries.h"

namespace ft {
namespace {

using Call = Napi::CallbackInfo;

struct Storage {
  Block block;
  size_t bytes;
};

struct Prepared {
  std::vector<Binding> buffers;  // All but their addresses.
  Replay replay;
};

Clock::duration milliseconds(Napi::Value value) {
  return std::chrono::milliseconds(whole(number(value), 0, INT32_MAX, "a count of milliseconds"));
}

template <class Body>
Napi::Value translating(const Call& call, Body body) {
  try {
    return body();
  } catch (const Napi::Error&) {
    throw;
  } catch (const std::exception& failure) {
    throw to_javascript(call.Env(), failure);
  }
}

// One for each JavaScript thread that loads the addon.
class Addon {
 public:
  Napi::Value setCollector(const Call& call) {
    require(call[0].IsFunction(), "a function");
    collector_ = Napi::Persistent(call[0].As<Napi::Function>());
    return {};
  }

  // A WeakRef would keep its target until the event loop turns.
  Napi::Value holdWeakly(const Call& call) {
    require(call[1].IsFunction(), "a function");
    std::vector<Napi::ObjectReference> references;
    {
      Napi::HandleScope handles(call.Env());  // These are strong, and must be gone first.
      references = list(call[0], [](Napi::Value item) { return Napi::Weak(object(item)); });
    }
    call[1].As<Napi::Function>().Call({});
    Napi::Array survivors = Napi::Array::New(call.Env(), references.size());
    for (uint32_t i = 0; i < references.size(); ++i) {
      const Napi::Object survivor = references[i].Value();
      if (!survivor.IsEmpty()) survivors.Set(i, survivor);
    }
    return survivors;
  }

  Napi::Value deviceCount(const Call& call) {
    return Napi::Number::New(call.Env(), count_devices());
  }

  Napi::Value deviceInfo(const Call& call) {
    const DeviceInfo info = device(call)->info();
    Napi::Object result = Napi::Object::New(call.Env());
    result.Set("name", info.name);
    result.Set("architecture", info.architecture);
    result.Set("processors", info.processors);
    result.Set("memoryBytes", double(info.memory_bytes));
    return result;
  }

  Napi::Value memoryStats(const Call& call) {
    const Heap& heap = device(call)->heap();
    sweep(call.Env());
    Napi::Object result = Napi::Object::New(call.Env());
    result.Set("allocatedBytes", double(heap.allocated_bytes()));
    result.Set("peakBytes", double(heap.peak_bytes()));
    result.Set("reservedBytes", double(heap.reserved_bytes()));
    return result;
  }

  Napi::Value resetPeak(const Call& call) {
    device(call)->heap().reset_peak();
    return {};
  }

  Napi::Value setBatchInvariant(const Call& call) {
    settled(call).set_batch_invariant(call[1].ToBoolean());
    return {};
  }

  Napi::Value allocate(const Call& call) {
    Device& target = *device(call);
    const size_t count = size(call[2]);
    const Storage storage{background_.allocate(target.heap(), count), count};
    return Napi::Number::New(call.Env(), storages_.add(object(call[1]), target, storage));
  }

  Napi::Value release(const Call& call) {
    if (const auto storage = storages_.remove(number(call[0])))
      background_.release(storage->block, storage->bytes);
    return {};
  }

  Napi::Value allocatePinned(const Call& call) {
    using Memory = std::shared_ptr<void>;
    const size_t count = size(call[1]);
    auto* memory = new Memory(device(call)->allocate_pinned(count));
    return Napi::ArrayBuffer::New(
        call.Env(), memory->get(), count, [](Napi::Env, void*, Memory* held) { delete held; },
        memory);
  }

  Napi::Value write(const Call& call) {
    Device& target = *device(call);
    const auto host = bytes(call[3]);
    char* const to = region(call, host.count);
    if (!background_.is_holding()) {
      background_.settle();
      return target.write(to, host.data, host.count), Napi::Value();
    }
    background_.submit([&target, to, held = storages_.get(number(call[1]), target),
                        copy = std::vector<char>(host.begin(), host.end())] {
      target.write(to, copy.data(), copy.size());
    });
    return {};
  }

  Napi::Value read(const Call& call) {
    const auto host = bytes(call[3]);
    settled(call).read(host.data, region(call, host.count), host.count);
    return {};
  }

  Napi::Value readLater(const Call& call) {
    Device& source = settled(call);
    const Storage storage = storages_.get(number(call[1]), source);
    const auto result = std::make_shared<Napi::Reference<Napi::ArrayBuffer>>(
        Napi::Persistent(Napi::ArrayBuffer::New(call.Env(), storage.bytes)));
    // A pair's second goes first, as a storage must before its device.
    return Task::start(
        call.Env(),
        [held = std::pair(device(call), storage), host = result->Value().Data(),
         finish = source.read_later(storage.block.get(), storage.bytes)] { finish(host); },
        [result] { return result->Value(); });
  }

  Napi::Value synchronize(const Call& call) {
    settled(call).synchronize();
    return {};
  }

  Napi::Value holdWork(const Call& call) {
    background_.hold(milliseconds(call[0]));
    return {};
  }

  Napi::Value startHeldWork(const Call& call) {
    const std::shared_future<void> done = background_.start(*device(call));
    if (!done.valid()) return {};
    return Task::start(
        call.Env(), [done] { done.get(); },
        [this, env = call.Env()] { return background_.tidy(), env.Undefined(); });
  }

  Napi::Value leaveHeldWork(const Call& call) {
    const std::shared_ptr<Backlog> backlog = background_.leave();
    if (!backlog) return {};
    return Napi::Function::New(call.Env(), [backlog](const Call& turn) {
      return translating(turn, [&] {
        backlog->issue(Clock::now() + milliseconds(turn[0]));
        if (backlog->failure) std::rethrow_exception(backlog->failure);
        return Napi::Boolean::New(turn.Env(), !backlog->work.empty());
      });
    });
  }

  Napi::Value mark(const Call& call) {
    settled(call).mark();
    return {};
  }

  Napi::Value takeMarks(const Call& call) {
    return to_array(call.Env(), settled(call).take_marks());
  }

  Napi::Value launch(const Call& call) {
    Device& target = *device(call);
    const auto ids = doubles(call[2]);
    std::vector<Block> held(ids.count);
    std::vector<Binding> bindings(ids.count);
    for (size_t i = 0; i < ids.count; ++i) {
      Storage storage = storages_.get(ids.data[i], target);
      bindings[i] = {storage.block.get(), storage.bytes, Access::Update};
      held[i] = std::move(storage.block);
    }
    background_.submit([&target, words = numbers(call[1]), held = std::move(held),
                        bindings = std::move(bindings)] {
      target.execute([&](Executor& executor) { issue(words, executor, bindings); });
    });
    return {};
  }

  Napi::Value createProgram(const Call& call) {
    Device& target = *device(call);
    auto program = std::make_shared<Prepared>();
    const std::vector<double> buffers = numbers(call[3]);
    for (size_t i = 0; i + 1 < buffers.size(); i += 2) {
      program->buffers.push_back(
          {nullptr, size_t(whole(buffers[i], 0, kMaxCount, "a count of bytes")),
           Access(whole(buffers[i + 1], 0, Choices<Access>::kCount - 1, "an access"))});
    }
    program->replay = target.prepare(
        [words = numbers(call[2])](Executor& executor, const std::vector<Binding>& bindings) {
          issue(words, executor, bindings);
        });
    return Napi::Number::New(call.Env(), programs_.add(object(call[1]), target, program));
  }

  Napi::Value releaseProgram(const Call& call) {
    programs_.remove(number(call[0]));
    return {};
  }

  Napi::Value runProgram(const Call& call) {
    Device& target = *device(call);
    const std::shared_ptr<Prepared> program = programs_.get(number(call[1]), target);
    const std::vector<double> places = numbers(call[2]);
    const Napi::Object owners = object(call[3]);
    std::vector<Binding> bindings = program->buffers;
    require(places.size() == 2 * bindings.size(), "a place for each buffer");

    std::vector<Storage> held(bindings.size());
    std::vector<std::pair<size_t, Napi::Object>> fresh;
    for (size_t i = 0; i < bindings.size(); ++i) {
      if (places[2 * i] == 0) {
        fresh.emplace_back(i, object(owners.Get(uint32_t(fresh.size()))));
        continue;
      }
      held[i] = storages_.get(places[2 * i], target);
      bindings[i].data = locate(held[i], places[2 * i + 1], bindings[i].bytes);
    }
    for (const auto& [i, owner] : fresh) {
      held[i] = {background_.allocate(target.heap(), bindings[i].bytes), bindings[i].bytes};
      bindings[i].data = held[i].block.get();
    }
    background_.submit(
        [program, held, bindings = std::move(bindings)] { program->replay(bindings); });

    std::vector<double> ids;
    for (const auto& [i, owner] : fresh) ids.push_back(storages_.add(owner, target, held[i]));
    return to_array(call.Env(), ids);
  }

  Napi::Value openProducts(const Call&) {
    open_products_library();
    return {};
  }

  Napi::Value openCollectives(const Call&) {
    open_collectives_library();
    return {};
  }

  Napi::Value compilerVersion(const Call& call) {
    return Napi::String::New(call.Env(), compiler_version());
  }

  Napi::Value compile(const Call& call) {
    const auto units = list(call[0], source_files);
    const std::string architecture = text(call[1]);
    std::vector<std::string> images(units.size());
    std::atomic<size_t> next = 0;
    std::vector<std::future<void>> threads(std::clamp<size_t>(std::thread::hardware_concurrency(),
                                                              1, greater<size_t>(units.size(), 1)));
    for (auto& thread : threads) {
      thread = std::async(std::launch::async, [&] {
        for (size_t i; (i = next++) < units.size();)
          images[i] = compile_code(units[i], architecture);
      });
    }
    for (auto& thread : threads) thread.get();

    std::vector<Napi::Value> results;
    for (const std::string& image : images)
      results.push_back(Napi::Buffer<char>::Copy(call.Env(), image.data(), image.size()));
    return to_array(call.Env(), results);
  }

  Napi::Value loadKernels(const Call& call) {
    Device& target = *device(call);
    const auto image = bytes(call[1]);
    std::vector<Napi::Object> results;
    for (const LoadedKernel& kernel :
         target.load_kernels({image.begin(), image.end()}, list(call[2], text))) {
      Napi::Object& result = results.emplace_back(Napi::Object::New(call.Env()));
      result.Set("id", kernel.function);
      result.Set("registers", kernel.registers);
    }
    return to_array(call.Env(), results);
  }

  Napi::Value busId(const Call& call) {
    return Napi::String::New(call.Env(), device(call)->groups().bus_id());
  }

  Napi::Value makeWorldId(const Call& call) {
    const std::string id = device(call)->groups().make_id();
    return Napi::Buffer<char>::Copy(call.Env(), id.data(), id.size());
  }

  Napi::Value joinWorld(const Call& call) {
    const auto id = bytes(call[1]);
    device(call)->groups().join({id.begin(), id.end()}, rank(call[2]), rank(call[3]),
                                Seconds(number(call[4])));
    return {};
  }

  Napi::Value splitWorld(const Call& call) {
    return Napi::Number::New(call.Env(),
                             device(call)->groups().split(rank(call[1]), rank(call[2])));
  }

 private:
  // The device that a call's first argument names, opened at first use.
  const std::shared_ptr<Device>& device(const Call& call) {
    const int ordinal = int(whole(number(call[0]), 0, INT32_MAX, "a device's number"));
    if (const auto found = devices_.find(ordinal); found != devices_.end()) return found->second;
    require(ordinal < count_devices(), "a device that exists");
    std::shared_ptr<Device> opened = open_device(ordinal);
    opened->heap().set_collector([this, env = call.Env()](Collection effort) {
      if (effort != Collection::Sweep && collector_)
        collector_.Call({Napi::Boolean::New(env, effort == Collection::Full)});
      sweep(env);
    });
    return devices_[ordinal] = std::move(opened);
  }

  Device& settled(const Call& call) { return background_.settle(), *device(call); }

  void sweep(Napi::Env env) {
    programs_.sweep(env);
    storages_.sweep(env);
  }

  static char* locate(const Storage& storage, double offset, size_t count) {
    const size_t start = whole(offset, 0, storage.bytes, "an offset within its storage");
    require(count <= storage.bytes - start, "a range within its storage");
    return storage.block.get() + start;
  }

  // For the calls that begin (device, storage, offset).
  char* region(const Call& call, size_t count) {
    return locate(storages_.get(number(call[1]), *device(call)), number(call[2]), count);
  }

  // In this order, so that storages go before the devices that they came from.
  std::map<int, std::shared_ptr<Device>> devices_;
  Owned<Storage> storages_;
  Owned<std::shared_ptr<Prepared>> programs_;
  Background background_;
  Napi::FunctionReference collector_;
};

template <auto kMethod>
Napi::Value guarded(const Call& call) {
  return translating(call, [&] { return (call.Env().GetInstanceData<Addon>()->*kMethod)(call); });
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  env.SetInstanceData(new Addon);
#define FT_EXPORT(method) \
  exports.Set(#method, Napi::Function::New(env, guarded<&Addon::method>, #method))
  FT_EXPORT(setCollector);
  FT_EXPORT(holdWeakly);
  FT_EXPORT(deviceCount);
  FT_EXPORT(deviceInfo);
  FT_EXPORT(memoryStats);
  FT_EXPORT(resetPeak);
  FT_EXPORT(setBatchInvariant);
  FT_EXPORT(allocate);
  FT_EXPORT(release);
  FT_EXPORT(allocatePinned);
  FT_EXPORT(write);
  FT_EXPORT(read);
  FT_EXPORT(readLater);
  FT_EXPORT(synchronize);
  FT_EXPORT(holdWork);
  FT_EXPORT(startHeldWork);
  FT_EXPORT(leaveHeldWork);
  FT_EXPORT(mark);
  FT_EXPORT(takeMarks);
  FT_EXPORT(launch);
  FT_EXPORT(createProgram);
  FT_EXPORT(runProgram);
  FT_EXPORT(releaseProgram);
  FT_EXPORT(openProducts);
  FT_EXPORT(openCollectives);
  FT_EXPORT(compilerVersion);
  FT_EXPORT(compile);
  FT_EXPORT(loadKernels);
  FT_EXPORT(busId);
  FT_EXPORT(makeWorldId);
  FT_EXPORT(joinWorld);
  FT_EXPORT(splitWorld);

#define FT_KERNEL_NAME(type) #type,
#define FT_FUNCTION_NAME(name, inputs, exact) #name,
  exports.Set("kernels", to_array<const char*>(env, {FT_ALL_KERNELS(FT_KERNEL_NAME)}));
  exports.Set("scalarFunctions",
              to_array<const char*>(env, {FT_SCALAR_FUNCTIONS(FT_FUNCTION_NAME)}));
  return exports;
}

}  // namespace

NODE_API_MODULE(flashtrace, initialize)

}  // namespace ft
