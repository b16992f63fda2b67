// Allocations and copies. All memory is the host's.
#include <sys/mman.h>

#include <algorithm>

#include "common.h"

namespace {

// New memory of the card begins with NaN, so that a read of what was never written spoils a result.
// Filling more would make every large allocation take real memory.
constexpr uint32_t POISON = 0x7fed7fed;
constexpr size_t POISONED_BYTES = 4 << 20;

hsa_status_t let_the_card_use(void* start, size_t size) {
  const auto address = reinterpret_cast<uint64_t>(start);
  return change([&] { state.ranges.emplace(address, address + size); });
}

hsa_status_t queue_copy(std::function<void()> run, uint32_t count, const hsa_signal_t* dependencies,
                        hsa_signal_t completion) {
  return change([&] {
    state.copies.push_back({{dependencies, dependencies + count}, std::move(run), completion});
  });
}

char* start_of_row(const hsa_pitched_ptr_t& array, const hsa_dim3_t& origin, size_t y, size_t z) {
  const size_t offset = (origin.z + z) * array.slice + (origin.y + y) * array.pitch + origin.x;
  return static_cast<char*>(array.base) + offset;
}

}  // namespace

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t,
                                          void** out) {
  *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
  if (*out == MAP_FAILED) {
    return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  }
  if (pool.handle == CARD_GLOBAL) {
    std::fill_n(static_cast<uint32_t*>(*out), std::min(size, POISONED_BYTES) / 4, POISON);
  }
  return let_the_card_use(*out, size);
}

hsa_status_t hsa_amd_memory_pool_free(void* start) {
  return change([&] {
    if (const auto range = state.ranges.extract(reinterpret_cast<uint64_t>(start))) {
      munmap(start, range.mapped() - range.key());
    }
  });
}

hsa_status_t hsa_amd_memory_lock_to_pool(void* start, size_t size, hsa_agent_t*, int,
                                         hsa_amd_memory_pool_t, uint32_t, void** on_card) {
  *on_card = start;
  return let_the_card_use(start, size);
}

hsa_status_t hsa_amd_memory_unlock(void* start) {
  return change([&] { state.ranges.extract(reinterpret_cast<uint64_t>(start)); });
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t, const hsa_agent_t*, const uint32_t*,
                                         const void*) {
  return SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void*, hsa_amd_pointer_info_t* out, void* (*)(size_t),
                                  uint32_t*, hsa_agent_t**) {
  out->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  return SUCCESS;
}

hsa_status_t hsa_memory_copy(void* to, const void* from, size_t size) {
  std::memcpy(to, from, size);
  return SUCCESS;
}

// Both engines are always free.
hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t, hsa_agent_t, uint32_t* free_engines) {
  return answer(free_engines, 0b11u);
}

hsa_status_t hsa_amd_memory_async_copy(void* to, hsa_agent_t, const void* from, hsa_agent_t,
                                       size_t size, uint32_t count,
                                       const hsa_signal_t* dependencies, hsa_signal_t completion) {
  return queue_copy([=] { std::memmove(to, from, size); }, count, dependencies, completion);
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void* to, hsa_agent_t, const void* from,
                                                 hsa_agent_t, size_t size, uint32_t count,
                                                 const hsa_signal_t* dependencies,
                                                 hsa_signal_t completion, hsa_amd_sdma_engine_id_t,
                                                 bool) {
  return queue_copy([=] { std::memmove(to, from, size); }, count, dependencies, completion);
}

hsa_status_t hsa_amd_memory_async_copy_rect(const hsa_pitched_ptr_t* to, const hsa_dim3_t* to_origin,
                                            const hsa_pitched_ptr_t* from,
                                            const hsa_dim3_t* from_origin, const hsa_dim3_t* size,
                                            hsa_agent_t, hsa_amd_copy_direction_t, uint32_t count,
                                            const hsa_signal_t* dependencies,
                                            hsa_signal_t completion) {
  const auto copy_rows = [to = *to, to_origin = *to_origin, from = *from,
                          from_origin = *from_origin, size = *size] {
    for (size_t z = 0; z < size.z; z++) {
      for (size_t y = 0; y < size.y; y++) {
        std::memmove(start_of_row(to, to_origin, y, z), start_of_row(from, from_origin, y, z),
                     size.x);
      }
    }
  };
  return queue_copy(copy_rows, count, dependencies, completion);
}
