// Code objects, which the interpreter loads. Each executable has one, and stays until the process ends.
#include "common.h"

namespace {

struct CodeObject {
  const void* elf;
  size_t len;
};

struct Executable {
  void* module;
};

void*& module_of(hsa_executable_t executable) {
  return reinterpret_cast<Executable*>(executable.handle)->module;
}

}  // namespace

hsa_status_t hsa_code_object_reader_create_from_memory(const void* elf, size_t len,
                                                       hsa_code_object_reader_t* out) {
  return answer(out, new CodeObject{elf, len});
}

hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t reader) {
  delete reinterpret_cast<CodeObject*>(reader.handle);
  return SUCCESS;
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t, hsa_default_float_rounding_mode_t,
                                       const char*, hsa_executable_t* out) {
  return answer(out, new Executable{});
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t executable, hsa_agent_t,
                                                   hsa_code_object_reader_t reader, const char*,
                                                   hsa_loaded_code_object_t*) {
  const auto& code = *reinterpret_cast<CodeObject*>(reader.handle);
  module_of(executable) = interpreter_load(code.elf, code.len, architecture().c_str());
  return SUCCESS;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t, const char*) { return SUCCESS; }

hsa_status_t hsa_executable_destroy(hsa_executable_t) { return SUCCESS; }

// HIP looks for global variables in this way, and no kernel has any.
hsa_status_t hsa_executable_iterate_symbols(
    hsa_executable_t, hsa_status_t (*)(hsa_executable_t, hsa_executable_symbol_t, void*), void*) {
  return SUCCESS;
}

// A symbol's handle is the address of its kernel's descriptor.
hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t executable, const char* name,
                                               const hsa_agent_t*, hsa_executable_symbol_t* out) {
  out->handle = interpreter_find(module_of(executable), name);
  if (out->handle == 0) {
    return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  }
  return change([&] { state.modules[out->handle] = module_of(executable); });
}

// HIP's only other query is whether the kernel has a stack of unknown size.
hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol,
                                            hsa_executable_symbol_info_t query, void* out) {
  const bool wants_descriptor = query == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT;
  return wants_descriptor ? answer(out, symbol.handle) : answer(out, false);
}
