// Streams and events. Kernels run at once, so these only leave entries in the trace.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <unordered_map>

#include "memory.h"

namespace simdev {

inline void host_waits(const char* kind, c10::Stream stream, int64_t event = 0) {
  write_trace(kind, stream, event, calling_line());
  deliver_copies();
}

struct Streams : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return DEVICE_TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return NUM_DEVICES; }
  Device getDevice() const override { return {DEVICE_TYPE, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < NUM_DEVICES, "invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_with_id(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_with_id(device, new_id()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream exchangeStream(Stream stream) const override {
    Stream previous = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }

  // An event is the number of its latest recording.
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    int64_t id = new_id();
    if (flag == c10::EventFlag::BACKEND_DEFAULT) times()[id] = std::chrono::steady_clock::now();
    *event = reinterpret_cast<void*>(id);
    write_trace("record", stream, id);
  }

  // Kernels run at once, so an event that is timed has the host's time.
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto time = times().at(reinterpret_cast<int64_t>(end)) - times().at(reinterpret_cast<int64_t>(start));
    return std::chrono::duration<double, std::milli>(time).count();
  }

  static std::unordered_map<int64_t, std::chrono::steady_clock::time_point>& times() {
    static std::unordered_map<int64_t, std::chrono::steady_clock::time_point> recorded;
    return recorded;
  }

  void block(void* event, const Stream& stream) const override {
    write_trace("wait", stream, reinterpret_cast<int64_t>(event));
  }

  // A real query might have said no, so this one must order nothing in the trace.
  bool queryEvent(void*) const override {
    deliver_copies();
    return true;
  }

  bool queryStream(const Stream&) const override { return queryEvent(nullptr); }

  void synchronizeEvent(void* event) const override {
    host_waits("sync_event", current_stream(), reinterpret_cast<int64_t>(event));
  }

  void synchronizeStream(const Stream& stream) const override { host_waits("sync_stream", stream); }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    host_waits("sync_device", current_stream({DEVICE_TYPE, index}));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    device_allocator.recordStream(data, stream);
  }
};

}  // namespace simdev
