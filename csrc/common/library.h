// Shared libraries opened at run time. Host code only.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fusedops {

// A function of a library that stays open, converted to whatever pointer type it is assigned to.
struct Symbol {
  void* address;

  Symbol(void* library, const char* name) : address(library ? dlsym(library, name) : nullptr) {
    if (address == nullptr) throw std::runtime_error(std::string("fusedops: the CUDA libraries in use lack ") + name);
  }

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }
};

// Null unless the process has loaded the library already.
inline void* loaded_library(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

}  // namespace fusedops
