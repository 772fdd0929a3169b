#include "cpu/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "common/error.h"
#include "common/portable.h"

namespace ft::cpu {
namespace {

constexpr int kMaxThreads = 1024;

int schedulable_cpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return int(std::thread::hardware_concurrency());
}

// A container often sees all of the host's CPUs, but is throttled if it uses more than its quota.
int64_t cpu_quota() {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kMaxThreads;
}

}  // namespace

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.rfind("model name", 0) == 0 && colon != line.npos) return line.substr(colon + 2);
  }
  return "CPU";
}

size_t physical_memory() { return size_t(sysconf(_SC_PHYS_PAGES)) * size_t(sysconf(_SC_PAGESIZE)); }

int choose_thread_count() {
  const char* setting = std::getenv("FLASHTRACE_THREADS");
  if (!setting || !*setting) {
    return int(std::clamp<int64_t>(cpu_quota(), 1, std::clamp(schedulable_cpus(), 1, kMaxThreads)));
  }
  char* end = nullptr;
  const long count = std::strtol(setting, &end, 10);
  if (*end || count < 1 || count > kMaxThreads) {
    throw Error("INVALID_ARGUMENT", "FLASHTRACE_THREADS is \"", setting,
                "\": expected a whole number from 1 to ", kMaxThreads);
  }
  return int(count);
}

}  // namespace ft::cpu
