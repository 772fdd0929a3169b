#pragma once

#include <string>
#include <vector>

namespace ft::gpu {

// A vendor's library, opened at first use so that the addon loads without it. It is never closed.
class Library {
 public:
  struct Search {
    const char* name;                // For messages.
    const char* variable;            // If set, names the file, and nothing else is tried.
    std::vector<std::string> files;  // Best first.
    std::vector<std::string>
        folders;  // Glob patterns. "$NAME/..." is skipped where NAME is not set.
    std::string remedy;
    // Where given, the copy for which this function gives the highest (major, minor) is taken.
    const char* version_function = nullptr;
  };

  // Throws MISSING_LIBRARY.
  explicit Library(const Search& search);

  template <class Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

  // Loads a file from this library's folder, if it is there, for the library to find by name.
  void open_neighbour(const std::string& file) const;

 private:
  void* address_of(const char* symbol) const;

  std::string name_;
  void* handle_ = nullptr;
};

}  // namespace ft::gpu
