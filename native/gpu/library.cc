#include "gpu/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <cstdlib>
#include <utility>

#include "common/error.h"

namespace ft::gpu {
namespace {

std::vector<std::string> matching_files(std::string pattern) {
  if (pattern[0] == '$') {
    const size_t slash = pattern.find('/');
    const char* value = std::getenv(pattern.substr(1, slash - 1).c_str());
    if (!value) return {};
    pattern.replace(0, slash, value);
  }
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return files;
}

std::vector<std::string> candidates(const Library::Search& search) {
  if (const char* chosen = std::getenv(search.variable)) return {chosen};
  std::vector<std::string> paths;
  for (const std::string& file : search.files) {
    paths.push_back(file);  // A bare name goes by the loader's own path.
    for (const std::string& folder : search.folders) {
      for (const std::string& match : matching_files(folder + "/" + file)) paths.push_back(match);
    }
  }
  return paths;
}

std::pair<int, int> version_of(void* handle, const Library::Search& search) {
  std::pair<int, int> version;
  if (void* function = dlsym(handle, search.version_function))
    reinterpret_cast<int (*)(int*, int*)>(function)(&version.first, &version.second);
  return version;
}

}  // namespace

Library::Library(const Search& search) : name_(search.name) {
  std::string failures;
  for (const std::string& path : candidates(search)) {
    void* found = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!found) {
      failures += std::string("\n  ") + dlerror();
      continue;
    }
    if (!handle_ || version_of(found, search) > version_of(handle_, search))
      std::swap(handle_, found);
    if (found) dlclose(found);
    if (!search.version_function) break;
  }
  if (handle_) return;
  throw Error("MISSING_LIBRARY", name_, " could not be loaded. ", search.remedy, ", or set ",
              search.variable, " to its file.", failures);
}

void Library::open_neighbour(const std::string& file) const {
  const link_map* loaded;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &loaded) != 0) return;
  const std::string path = loaded->l_name;
  dlopen((path.substr(0, path.rfind('/') + 1) + file).c_str(), RTLD_NOW | RTLD_LOCAL);
}

void* Library::address_of(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  throw Error("MISSING_LIBRARY", "the ", name_, " that was loaded has no ", symbol,
              ". Install a newer one");
}

}  // namespace ft::gpu
