// Starts the stand-in, and says what the machine has: one host and one card, with their pools.
#include <hsa/hsa_ven_amd_loader.h>

#include <array>
#include <cstdlib>
#include <thread>

#include "common.h"

namespace {

constexpr uint64_t CARD_BYTES = 16ull << 30;
constexpr uint64_t SHARED_BYTES = 64 << 10;
constexpr uint64_t TICKS_IN_A_SECOND = 1'000'000'000;

bool is_cdna() { return architecture().starts_with("gfx9"); }

hsa_status_t answer_text(void* out, const std::string& text) {
  std::strcpy(static_cast<char*>(out), text.c_str());
  return SUCCESS;
}

}  // namespace

const std::string& architecture() {
  static const char* const chosen = std::getenv("CUBESTEP_CARD");
  static const std::string& name = *new std::string(chosen ? chosen : "gfx942");
  return name;
}

hsa_status_t hsa_init() {
  std::thread(play_the_card).detach();
  std::thread(call_handlers).detach();
  return SUCCESS;
}

hsa_status_t hsa_shut_down() { return SUCCESS; }

hsa_status_t hsa_status_string(hsa_status_t, const char** out) {
  *out = "refused by the stand-in for HSA";
  return SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t query, void* out) {
  switch (query) {
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY:
      return answer(out, TICKS_IN_A_SECOND);
    case HSA_SYSTEM_INFO_TIMESTAMP:
      return answer(out, nanoseconds());
    default:
      // HIP's other queries ask for optional features.
      return answer(out, false);
  }
}

// HIP asks only for the loader's table. The card's addresses are the host's.
hsa_status_t hsa_system_get_major_extension_table(uint16_t, uint16_t, size_t, void* out) {
  static_cast<hsa_ven_amd_loader_1_00_pfn_t*>(out)->hsa_ven_amd_loader_query_host_address =
      [](const void* address, const void** on_host) { return answer(on_host, address); };
  return SUCCESS;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* argument) {
  visit({HOST}, argument);
  return visit({CARD}, argument);
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t, hsa_status_t (*visit)(hsa_isa_t, void*),
                                    void* argument) {
  return visit({1}, argument);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t, hsa_isa_info_t query, void* out) {
  const auto name = "amdgcn-amd-amdhsa--" + architecture() + (is_cdna() ? ":sramecc+:xnack-" : "");
  return query == HSA_ISA_INFO_NAME ? answer_text(out, name) : answer(out, uint32_t(name.size()));
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t query, void* out) {
  // AMD's own queries are of another enum.
  switch (int(query)) {
    case HSA_AGENT_INFO_DEVICE:
      return answer(out, agent.handle == HOST ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NAME:
      return answer_text(out, architecture());
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME:
      return answer_text(out, architecture() + " on the CPU");
    case HSA_AMD_AGENT_INFO_UUID:
      return answer_text(out, "GPU-0000000000000001");
    case HSA_AGENT_INFO_PROFILE:
      return answer(out, HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE:
      return answer(out, is_cdna() ? 64 : 32);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE:
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE:
      return answer(out, 1024);
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
      return answer(out, std::array<uint16_t, 3>{1024, 1024, 1024});
    case HSA_AGENT_INFO_CACHE_SIZE:
      return answer(out, std::array{32 << 10, 4 << 20, 0, 0});
    case HSA_AGENT_INFO_EXTENSIONS:
      return answer(out, std::array<char, 128>{});
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR:
      return answer(out, uint16_t{1});
    case HSA_AMD_AGENT_INFO_HDP_FLUSH:
      return answer(out, hsa_amd_hdp_flush_t{});
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES:
      return answer(out, uint64_t{0});
    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL:
      return answer(out, CARD_BYTES);
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY:
      return answer(out, TICKS_IN_A_SECOND);
    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS:
      return answer(out, false);
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG:
      return answer(out, 2);
    default:
      // The other queries are for counts, clocks and identifiers, on which no result depends.
      return answer(out, 32);
  }
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                                hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*),
                                                void* argument) {
  const bool is_host = agent.handle == HOST;
  visit({is_host ? HOST_COHERENT : CARD_GLOBAL}, argument);
  return visit({is_host ? HOST_PLAIN : CARD_SHARED}, argument);
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
                                          hsa_amd_memory_pool_info_t query, void* out) {
  constexpr uint32_t COHERENT =
      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT | HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
  constexpr uint32_t PLAIN = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
  const bool is_shared = pool.handle == CARD_SHARED;
  switch (query) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return answer(out, is_shared ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
      return answer(out, pool.handle == HOST_COHERENT ? COHERENT : PLAIN);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE:
      return answer(out, is_shared ? SHARED_BYTES : CARD_BYTES);
    default:
      // The other queries are for the granule and the alignment of an allocation.
      return answer(out, size_t{4096});
  }
}

// No links join the agents, and the host cannot reach the card's memory.
hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t, hsa_amd_memory_pool_t,
                                                hsa_amd_agent_memory_pool_info_t, void* out) {
  return answer(out, 0);
}
