// The queues of packets, and the thread that plays the card: it takes packets, and does the copies.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "common.h"

namespace {

// Every kind of packet has this size, its header first, and its completion signal last.
using Packet = hsa_kernel_dispatch_packet_t;

bool are_all_zero(const auto& signals) {
  return std::ranges::all_of(signals, [](hsa_signal_t signal) {
    return signal.handle == 0 || fields_of(signal).value == 0;
  });
}

bool is_passed(const hsa_amd_barrier_value_packet_t& barrier) {
  if (barrier.header.AmdFormat != HSA_AMD_PACKET_TYPE_BARRIER_VALUE) {
    std::fprintf(stderr, "rocm-on-cpu: AMD's packet %d is not known\n", barrier.header.AmdFormat);
    std::abort();
  }
  return barrier.signal.handle == 0 ||
         meets(fields_of(barrier.signal).value & barrier.mask, barrier.cond, barrier.value);
}

// The memory that the card may use, with the ranges that overlap joined.
std::vector<std::array<uint64_t, 2>> allocations() {
  std::vector<std::array<uint64_t, 2>> joined;
  for (const auto& [start, end] : state.ranges) {
    if (!joined.empty() && start < joined.back()[1]) {
      joined.back()[1] = std::max(joined.back()[1], end);
    } else {
      joined.push_back({start, end});
    }
  }
  return joined;
}

// The host goes on meanwhile. A fault ends the process, as it does under ROCm.
void run_kernel(const Packet packet, Lock& lock) {
  const auto usable = allocations();
  void* const module = state.modules.at(packet.kernel_object);
  lock.unlock();
  if (!interpreter_run(module, &packet, usable.data(), usable.size())) {
    std::abort();
  }
  lock.lock();
}

// Does the queue's next packet if that is ready, and returns whether it was.
bool do_next_packet(Queue& queue, Lock& lock) {
  // The doorbell has the index of the last packet that HIP has written.
  if (int64_t(queue.read_index) > fields_of(queue.visible.doorbell_signal).value) {
    return false;
  }
  auto& packet = static_cast<Packet*>(queue.visible.base_address)[queue.read_index % queue.visible.size];
  const uint64_t start_time = nanoseconds();
  const uint8_t type = std::atomic_ref(packet.header).load() & 0xff;
  if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
    run_kernel(packet, lock);
  } else if (type == HSA_PACKET_TYPE_BARRIER_AND) {
    if (!are_all_zero(reinterpret_cast<hsa_barrier_and_packet_t&>(packet).dep_signal)) {
      return false;
    }
  } else if (type != HSA_PACKET_TYPE_VENDOR_SPECIFIC ||
             !is_passed(reinterpret_cast<hsa_amd_barrier_value_packet_t&>(packet))) {
    return false;
  }
  packet.header = HSA_PACKET_TYPE_INVALID;
  complete(packet.completion_signal, start_time);
  std::atomic_ref(queue.read_index)++;
  return true;
}

// Does a copy if it is ready, and returns whether it was.
bool do_copy(const Copy& copy) {
  if (!are_all_zero(copy.dependencies)) {
    return false;
  }
  const uint64_t start_time = nanoseconds();
  copy.run();
  complete(copy.completion, start_time);
  return true;
}

Queue& whole_of(const hsa_queue_t* visible) {
  return *reinterpret_cast<Queue*>(const_cast<hsa_queue_t*>(visible));
}

}  // namespace

void play_the_card() {
  Lock lock(state.mutex);
  while (true) {
    bool has_worked = false;
    for (Queue& queue : state.queues) {
      has_worked |= do_next_packet(queue, lock);
    }
    has_worked |= state.copies.remove_if(do_copy) > 0;
    if (!has_worked) {
      state.changed.wait(lock);
    }
  }
}

hsa_status_t hsa_queue_create(hsa_agent_t, uint32_t size, hsa_queue_type32_t,
                              void (*)(hsa_status_t, hsa_queue_t*, void*), void*, uint32_t,
                              uint32_t, hsa_queue_t** out) {
  auto* const packets = new Packet[size]();
  for (uint32_t index = 0; index < size; index++) {
    packets[index].header = HSA_PACKET_TYPE_INVALID;
  }
  Queue queue{};
  queue.visible.base_address = packets;
  queue.visible.size = size;
  hsa_signal_create(-1, 0, nullptr, &queue.visible.doorbell_signal);
  return change([&] { *out = &state.queues.emplace_back(queue).visible; });
}

// A queue that HIP has given up stays empty.
hsa_status_t hsa_queue_destroy(hsa_queue_t*) { return SUCCESS; }

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, uint64_t count) {
  return std::atomic_ref(whole_of(queue).write_index).fetch_add(count);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) {
  return std::atomic_ref(whole_of(queue).write_index).load();
}

uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) {
  return std::atomic_ref(whole_of(queue).read_index).load();
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) {
  return hsa_queue_load_read_index_relaxed(queue);
}
