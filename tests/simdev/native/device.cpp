// Registers the test device with torch, with the few kernels that cannot fall back to the CPU's.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "fallback.h"

namespace simdev {
namespace {

using at::Tensor;
using c10::DispatchKey;
using std::optional;

bool is_pinned(const void* address) {
  auto* block = block_at(address);
  return block && block->is_pinned;
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex i) const override { return default_generator(i); }
  at::Generator getNewGenerator(c10::DeviceIndex i) const override { return new_generator(i); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

const c10::DispatchKeySet KEYS(DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef shape, optional<at::ScalarType> type, optional<at::Layout>,
             optional<c10::Device> device, optional<bool> pinned, optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(DEVICE_TYPE));
  return at::detail::empty_generic(shape, &device_allocator, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, optional<at::ScalarType> type,
                     optional<at::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::DeviceGuard guard(device.value_or(DEVICE_TYPE));
  return at::detail::empty_strided_generic(shape, strides, &device_allocator, KEYS, c10::dtype_or_default(type));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  bool was_under_way = source.is_cpu() && deliver_to(source.storage());
  if (target.is_cpu()) deliver_to(target.storage());
  if (!is_skipped(target)) {
    c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    (target.is_cpu() ? target : relabel(target)).copy_(source.is_cpu() ? source : relabel(source));
  }
  if (was_under_way) hold_back(source.storage());
  c10::Device device = target.is_cpu() ? source.device() : target.device();
  TracedKernel traced;
  traced.uses(source, false);
  traced.uses(target, true);
  traced.launch(source.is_cpu() ? "to device" : target.is_cpu() ? "to host" : "aten::copy_", device);
  if (target.is_cpu() && non_blocking && is_pinned(target.const_data_ptr())) {
    if (target.nbytes() == target.storage().nbytes()) hold_back(target.storage());
  } else if (target.is_cpu() || (source.is_cpu() && !non_blocking)) {
    host_waits("sync_stream", current_stream(device));
  }
  return target;
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// With this, `Module.to` keeps a parameter's identity, as it does on CUDA.
bool may_swap_data(const Tensor& first, const Tensor& second) {
  auto is_subclass = [](const Tensor& tensor) { return tensor.key_set().has(DispatchKey::Python); };
  return first.layout() == second.layout() && !first.is_meta() && !second.is_meta() &&
         is_subclass(first) == is_subclass(second);
}

torch::Library& kernels_for(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

auto& dense = kernels_for(DispatchKey::PrivateUse1);
auto& sparse = kernels_for(DispatchKey::SparsePrivateUse1);

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_dense>());
}

TORCH_LIBRARY(simdev, library) {
  library.def("on_host", [](const Tensor& tensor) { return relabel(tensor); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("trace_kernel", [](std::string name, at::TensorList reads, at::TensorList writes) {
    TracedKernel traced;
    for (auto& tensor : reads) traced.uses(tensor, false);
    for (auto& tensor : writes) traced.uses(tensor, true);
    traced.launch(name, DEVICE_TYPE);
  });
  library.def("take_trace", []() -> std::string {
    std::lock_guard locked(mutex);
    return std::exchange(trace, "");
  });
}

extern "C" {

void start() {
  c10::SetAllocator(DEVICE_TYPE, &device_allocator);
  c10::impl::registerDeviceGuard(DEVICE_TYPE, new Streams);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { new (&mutex) std::recursive_mutex; });
  dense.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("_copy_from", copy_from);
  dense.impl("record_stream", record_stream).impl("_has_compatible_shallow_copy_type", may_swap_data);
}

// Makes one kernel of an operator that torch would otherwise break into many.
void keep_whole(const char* name) { dense.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_dense>()); }

void support_sparse(const char* name) {
  sparse.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_sparse>());
}

void set_line_finder(int (*finder)()) { find_line = finder; }
void set_max_real_bytes(size_t size) { max_real_bytes = size; }
size_t get_max_real_bytes() { return max_real_bytes; }
int get_first_process() { return first_process; }
}

}  // namespace simdev
