// What the operating system says about this machine.
#pragma once

#include <cstddef>
#include <string>

namespace ft::cpu {

std::string processor_name();
size_t physical_memory();

// FLASHTRACE_THREADS, or else the number of CPUs that this process may keep busy.
int choose_thread_count();

}  // namespace ft::cpu
