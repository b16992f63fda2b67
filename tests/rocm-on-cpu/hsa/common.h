// What the parts of the stand-in share.
#pragma once

#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>

#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// The interpreter. ../src/lib.rs documents these.
extern "C" {
void* interpreter_load(const void* elf, size_t len, const char* card);
uint64_t interpreter_find(void* module, const char* symbol);
bool interpreter_run(void* module, const void* packet, const void* allocations, size_t count);
}

constexpr hsa_status_t SUCCESS = HSA_STATUS_SUCCESS;

// The handles of the two agents, and of their two pools each.
enum Agent : uint64_t { HOST = 1, CARD };
enum Pool : uint64_t { HOST_COHERENT = 1, HOST_PLAIN, CARD_GLOBAL, CARD_SHARED };

struct Queue {
  // This comes first, since HIP's pointer to it stands for the whole.
  hsa_queue_t visible;
  uint64_t read_index;
  uint64_t write_index;
};

// A function that is called once a signal meets a condition.
struct Handler {
  hsa_signal_t signal;
  hsa_signal_condition_t condition;
  int64_t operand;
  hsa_amd_signal_handler call;
  void* argument;
};

struct Copy {
  // The copy waits until each of these is zero.
  std::vector<hsa_signal_t> dependencies;
  std::function<void()> run;
  hsa_signal_t completion;
};

// One lock guards all of this, and the value of every signal.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Queue> queues;
  std::list<Handler> handlers;
  std::list<Copy> copies;
  // The end of each range of memory that the card may use, by its start. Ranges may overlap.
  std::multimap<uint64_t, uint64_t> ranges;
  // The interpreter's module, by the address of a kernel's descriptor.
  std::map<uint64_t, void*> modules;
};

// It is never destroyed, since our threads still run while the process exits.
inline State& state = *new State;

using Lock = std::unique_lock<std::mutex>;

// Changes the state, and wakes whoever waits for a change.
inline hsa_status_t change(const std::function<void()>& edit) {
  const Lock lock(state.mutex);
  edit();
  state.changed.notify_all();
  return SUCCESS;
}

// Answers a query.
template <class Value>
hsa_status_t answer(void* out, Value value) {
  std::memcpy(out, &value, sizeof value);
  return SUCCESS;
}

inline amd_signal_t& fields_of(hsa_signal_t signal) {
  return *reinterpret_cast<amd_signal_t*>(signal.handle);
}

// In signals.cpp.
bool meets(int64_t value, uint32_t condition, int64_t operand);
uint64_t nanoseconds();
void complete(hsa_signal_t signal, uint64_t start_time);
void call_handlers();

// In queues.cpp.
void play_the_card();

// In agents.cpp: the card's architecture, such as gfx942.
const std::string& architecture();
