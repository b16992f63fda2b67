// Signals: the counters through which the host and the card wait for each other.
#include <algorithm>
#include <chrono>

#include "common.h"

bool meets(int64_t value, uint32_t condition, int64_t operand) {
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ:
      return value == operand;
    case HSA_SIGNAL_CONDITION_NE:
      return value != operand;
    case HSA_SIGNAL_CONDITION_LT:
      return value < operand;
    default:
      return value >= operand;
  }
}

uint64_t nanoseconds() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::nanoseconds(time).count();
}

// Notes that some work has ended. The caller holds the lock.
void complete(hsa_signal_t signal, uint64_t start_time) {
  if (signal.handle != 0) {
    amd_signal_t& fields = fields_of(signal);
    fields.start_ts = start_time;
    fields.end_ts = nanoseconds();
    fields.value = fields.value - 1;
  }
  state.changed.notify_all();
}

// The thread that calls each handler whose signal meets its condition.
void call_handlers() {
  const auto is_due = [](const Handler& handler) {
    return meets(fields_of(handler.signal).value, handler.condition, handler.operand);
  };
  Lock lock(state.mutex);
  while (true) {
    const auto handler = std::ranges::find_if(state.handlers, is_due);
    if (handler == state.handlers.end()) {
      state.changed.wait(lock);
      continue;
    }
    lock.unlock();
    const bool stays = handler->call(fields_of(handler->signal).value, handler->argument);
    lock.lock();
    if (!stays) {
      state.handlers.erase(handler);
    }
  }
}

hsa_status_t hsa_signal_create(int64_t value, uint32_t, const hsa_agent_t*, hsa_signal_t* out) {
  out->handle = reinterpret_cast<uint64_t>(new amd_signal_t{});
  fields_of(*out).value = value;
  return SUCCESS;
}

// A signal is never freed, since a handler may still look at it.
hsa_status_t hsa_signal_destroy(hsa_signal_t) { return SUCCESS; }

int64_t hsa_signal_load_relaxed(hsa_signal_t signal) { return fields_of(signal).value; }

void hsa_signal_store_relaxed(hsa_signal_t signal, int64_t value) {
  change([&] { fields_of(signal).value = value; });
}

void hsa_signal_store_screlease(hsa_signal_t signal, int64_t value) {
  hsa_signal_store_relaxed(signal, value);
}

void hsa_signal_silent_store_relaxed(hsa_signal_t signal, int64_t value) {
  hsa_signal_store_relaxed(signal, value);
}

void hsa_signal_add_relaxed(hsa_signal_t signal, int64_t addend) {
  change([&] { fields_of(signal).value = fields_of(signal).value + addend; });
}

void hsa_signal_subtract_relaxed(hsa_signal_t signal, int64_t subtrahend) {
  hsa_signal_add_relaxed(signal, -subtrahend);
}

int64_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                  int64_t operand, uint64_t timeout, hsa_wait_state_t) {
  // HIP's timeout for "for ever" would overflow the clock. This is 13 days.
  const std::chrono::nanoseconds limit(std::min(timeout, uint64_t{1} << 50));
  Lock lock(state.mutex);
  state.changed.wait_for(lock, limit,
                         [&] { return meets(fields_of(signal).value, condition, operand); });
  return fields_of(signal).value;
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition,
                                          int64_t operand, hsa_amd_signal_handler call,
                                          void* argument) {
  return change([&] { state.handlers.push_back({signal, condition, operand, call, argument}); });
}

// All work is always timed.
hsa_status_t hsa_amd_profiling_async_copy_enable(bool) { return SUCCESS; }

hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t*, int) { return SUCCESS; }

hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal,
                                                   hsa_amd_profiling_async_copy_time_t* out) {
  *out = {fields_of(signal).start_ts, fields_of(signal).end_ts};
  return SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t, hsa_signal_t signal,
                                                 hsa_amd_profiling_dispatch_time_t* out) {
  *out = {fields_of(signal).start_ts, fields_of(signal).end_ts};
  return SUCCESS;
}
