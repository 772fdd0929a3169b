#include "cpu/context.h"

#include "cpu/thread_pool.h"

namespace ft::cpu {

int Context::threads() const { return pool.threads(); }

void Context::run(const Job& job) {
  if (job.members > 1) return pool.run(job);
  job.run(job.closure, 0, job.items, 0);
}

Workspace::Workspace(Context& context, size_t bytes)
    : block_(bytes ? context.heap->allocate(bytes) : nullptr), data_(block_.get()) {}

Workspace::~Workspace() = default;

void Progress::publish(int64_t reached) { __atomic_store_n(&count, reached, __ATOMIC_RELEASE); }

void Progress::await(int64_t wanted) const {
  spin_until([&] { return __atomic_load_n(&count, __ATOMIC_ACQUIRE) >= wanted; });
}

void SpinLock::acquire() {
  spin_until([&] {
    return !__atomic_load_n(&held, __ATOMIC_RELAXED) &&
           !__atomic_exchange_n(&held, true, __ATOMIC_ACQUIRE);
  });
}

void SpinLock::release() { __atomic_store_n(&held, false, __ATOMIC_RELEASE); }

void raise_fault(Fault::Kind kind, int32_t value, int64_t limit) {
  Fault{kind, value, limit}.raise();
}

}  // namespace ft::cpu
