// Opens shared libraries at run time. They stay open for the life of the process.
#pragma once

#include <string>

#include "support/io/files.h"

namespace tinyfuse {

class Library {
 public:
  // `name` is a path, or a file name for the loader to search for.
  explicit Library(const std::string& name);

  bool is_open() const { return handle_ != nullptr; }
  const std::string& failure() const { return failure_; }  // the loader's words, if it is not open
  Path path() const;                                       // with links resolved

  // Throws an Error if the library lacks the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  void* find(const char* symbol) const;

  void* handle_;
  std::string failure_;
};

}  // namespace tinyfuse
