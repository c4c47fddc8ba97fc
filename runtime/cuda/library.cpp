// Opens shared libraries with dlopen.
#include "runtime/cuda/library.h"

#include <dlfcn.h>
#include <link.h>

#include "support/error.h"

namespace tinyfuse {

Library::Library(const std::string& name) : handle_(::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) failure_ = ::dlerror();
}

Path Library::path() const {
  link_map* map = nullptr;
  if (::dlinfo(handle_, RTLD_DI_LINKMAP, &map) != 0) return {};
  std::error_code error;
  const Path resolved = std::filesystem::canonical(map->l_name, error);
  return error ? Path(map->l_name) : resolved;
}

void* Library::find(const char* symbol) const {
  void* address = ::dlsym(handle_, symbol);
  if (address == nullptr) {
    fail("{}: it has no function {}. tinyfuse needs this library from CUDA 12 or later.",
         path().string(), symbol);
  }
  return address;
}

}  // namespace tinyfuse
