// The device's memory and pinned memory, which are both the host's under another label.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Storage.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "trace.h"

namespace simdev {

// A storage of more bytes is never touched: its kernels are traced, but not run. So large models fit.
inline size_t max_real_bytes = SIZE_MAX;
inline pid_t first_process = 0;  // that has allocated

struct Block {
  int64_t id;
  const char* start;
  size_t size;
  bool is_pinned, is_real;
  c10::Stream stream;  // on which it was allocated
};

inline auto& blocks = *new std::map<const void*, Block, std::greater<>>;

// It goes by the address, since a slice of a storage does not know its block.
inline const Block* block_at(const void* address) {
  std::lock_guard locked(mutex);
  auto below = blocks.lower_bound(address);
  if (below == blocks.end() || address >= below->second.start + below->second.size) return nullptr;
  return &below->second;
}

class Allocator : public c10::DeviceAllocator {
 public:
  explicit Allocator(bool is_pinned) : is_pinned_(is_pinned) {}

  c10::DataPtr allocate(size_t size) override {
    if (!first_process) first_process = getpid();
    TORCH_CHECK(first_process == getpid(), "Cannot re-initialize the device in a forked subprocess");
    auto device = is_pinned_ ? c10::Device(c10::kCPU) : c10::Device(DEVICE_TYPE, current_device);
    if (size == 0) return {nullptr, device};
    bool is_real = size <= max_real_bytes;
    void* data = is_real ? real_memory(size) : address_space(size);
    Block block{new_id(), static_cast<char*>(data), size, is_pinned_, is_real, current_stream()};
    std::lock_guard locked(mutex);
    blocks.emplace(data, block);
    if (!is_pinned_) write_trace("alloc", block.stream, block.id, size);
    return {data, data, &release, device};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (auto* block = block_at(data.get())) write_trace("record_stream", stream, block->id);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

 private:
  // New memory is NaN in every floating type. Where kernels are skipped, nothing would overwrite that.
  static void* real_memory(size_t size) {
    void* data = aligned_alloc(64, (size + 63) / 64 * 64);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "the test device is out of memory");
    return memset(data, max_real_bytes == SIZE_MAX ? 0xFF : 0, size);
  }

  static void* address_space(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "the test device is out of addresses");
    return data;
  }

  static void release(void* data) {
    std::lock_guard locked(mutex);
    Block block = blocks.extract(data).mapped();
    if (!block.is_pinned) write_trace("free", block.stream, block.id, block.size);
    if (block.is_real) {
      free(data);
    } else {
      munmap(data, block.size);
    }
  }

  const bool is_pinned_;
};

inline auto& device_allocator = *new Allocator(false);
inline auto& pinned_allocator = *new Allocator(true);

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard on_its_device(storage.device());
  auto data = device_allocator.allocate(size);
  size_t kept = std::min(size, storage.nbytes());
  if (kept && kept <= max_real_bytes) memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// Copies to the host that do not block. Their targets hold garbage until the host has waited for something.
inline auto& copies_under_way = *new std::vector<std::pair<c10::Storage, std::string>>;

inline void hold_back(const c10::Storage& target) {
  std::lock_guard locked(mutex);
  copies_under_way.emplace_back(target, std::string(static_cast<const char*>(target.data()), target.nbytes()));
  memset(target.mutable_data(), 0xFF, target.nbytes());
}

// A later copy on the device is ordered behind the one that fills this storage. Returns whether there was one.
inline bool deliver_to(const c10::Storage& storage) {
  std::lock_guard locked(mutex);
  return std::erase_if(copies_under_way, [&](auto& copy) {
    bool is_it = copy.first.is_alias_of(storage);
    if (is_it) memcpy(storage.mutable_data(), copy.second.data(), copy.second.size());
    return is_it;
  });
}

inline void deliver_copies() {
  std::unique_lock locked(mutex);
  auto arrived = std::exchange(copies_under_way, {});
  for (auto& [target, bytes] : arrived) memcpy(target.mutable_data(), bytes.data(), bytes.size());
  locked.unlock();  // dropping a storage may take the GIL
}

}  // namespace simdev
