// A simulated "cuda" device for a CPU build of torch.
//
// Its tensors really have the type cuda:N, but live in host memory. Each operator on them checks
// the rules of a GPU, and then runs torch's CPU kernel on aliases of the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <set>

using namespace c10;
using at::Tensor;

static thread_local DeviceIndex current_index = 0;  // It is per thread on a GPU too.
static std::atomic<long> synchronizations{0}, operators{0};

static DeviceIndex device_count() { return atoi(getenv("SIMULATED_GPUS")); }

// simulated_torch.py reaches these through ctypes.
extern "C" {
uint64_t random_state[2];  // A seed and an offset, like the state of a GPU's generator.
int get_device() { return current_index; }
void set_device(int index) { current_index = index; }
long synchronization_count() { return synchronizations; }
long operator_count() { return operators; }
void count_synchronization() { synchronizations++; }
}

// What torch asks of a type of device. There is one stream, and its work is always done.

struct SimulatedGuard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(kCUDA, current_index); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override { synchronizations++; }
  void synchronizeDevice(const DeviceIndex) const override { synchronizations++; }
};
C10_REGISTER_GUARD_IMPL(CUDA, SimulatedGuard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {  // torch looks the hooks up by this name.
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Aliases: the same memory, labelled with another device.

// The pointer keeps the storage that owns the memory alive.
static DataPtr borrow(const Storage& owner, Device device) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  return DataPtr(owner.mutable_data(), new Storage(owner), release, device);
}

static Storage relabel(const Storage& owner, Device device) {
  return Storage(Storage::use_byte_size_t(), owner.nbytes(), borrow(owner, device),
                 GetCPUAllocator(), /*resizable=*/true);
}

// Gives a storage new memory. The content is not kept.
extern "C" void reallocate(StorageImpl* storage, size_t bytes) {
  Storage memory(Storage::use_byte_size_t(), bytes, GetCPUAllocator());
  storage->set_data_ptr_noswap(borrow(memory, storage->device()));
  storage->set_nbytes(bytes);
}

static void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

static Tensor view_like(const Tensor& model, Storage storage) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, model.dtype());
  copy_layout(model, view);
  return view;
}

static Tensor host_alias(const Tensor& tensor) {
  return view_like(tensor, relabel(tensor.storage(), kCPU));
}

// Running an operator.

template <class Function>
static IValue map_tensors(const IValue& value, Function& function) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// The host needs these operators' values, or the size of their result, before it can go on.
static const std::set<std::string> SYNCHRONIZING = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
    "aten::_unique2", "aten::unique_consecutive", "aten::unique_dim", "aten::bincount"};

// These accept tensors on the host, but wait to copy them over. They also wait to count a mask.
static const std::set<std::string> INDEXING = {
    "aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"};

// Random numbers come from the device's own state, and leave the host's generator as it was.
static void run_with_device_generator(const OperatorHandle& op, Stack* stack) {
  auto generator = at::detail::getDefaultCPUGenerator();
  auto host_state = generator.get_state();
  auto& [seed, offset] = random_state;
  generator.set_current_seed((seed * 0x9E3779B97F4A7C15 + offset) * 0x9E3779B97F4A7C15 >> 32);
  offset += 4;
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  generator.set_state(host_state);
}

static void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const bool is_copy = name == "aten::copy_", is_indexing = INDEXING.count(name);
  const size_t first = stack->size() - op.schema().arguments().size();
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;  // Each device tensor, with its host alias.
  bool has_host_tensor = false, has_mask = false;

  auto to_host = [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      TORCH_CHECK(is_copy || is_indexing || tensor.dim() == 0,
                  "Expected all tensors to be on the same device, but ", name, " got cuda and cpu");
      has_host_tensor = true;
      return tensor;
    }
    if (!device) device = tensor.device();
    TORCH_CHECK(is_copy || *device == tensor.device(),
                "Expected all tensors to be on the same device, but ", name, " got ", *device,
                " and ", tensor.device());
    has_mask |= !aliases.empty() && tensor.scalar_type() == kBool;
    return aliases.emplace_back(tensor, host_alias(tensor)).second;
  };
  for (size_t i = first; i < stack->size(); i++) {
    auto& argument = (*stack)[i];
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device = argument.toDevice();
      if (!device->has_index()) device->set_index(current_index);
      TORCH_CHECK(device->index() < device_count(), "CUDA error: invalid device ordinal");
      argument = Device(kCPU);
    } else {
      argument = map_tensors(argument, to_host);
    }
  }

  const bool is_blocking_copy = is_copy && has_host_tensor && !stack->back().toBool();
  // torch turns `tensor[mask] = number` into `masked_fill_`, which does not wait.
  const bool is_masked_fill = has_mask && has_host_tensor && aliases.size() == 2;
  const bool waits_for_indices = is_indexing && (has_host_tensor || has_mask) && !is_masked_fill;
  if (SYNCHRONIZING.count(name) || is_blocking_copy || waits_for_indices) synchronizations++;

  operators++;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    run_with_device_generator(op, stack);
  } else {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  for (auto& [tensor, alias] : aliases) {  // The kernel may have resized an argument.
    if (alias.storage().data() != tensor.storage().data()) {
      tensor.storage().set_data_ptr_noswap(borrow(alias.storage(), tensor.device()));
      tensor.storage().set_nbytes(alias.storage().nbytes());
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
      copy_layout(alias, tensor);
    }
  }

  // A result is an argument, a view of an argument, or new.
  auto to_device = [&](const Tensor& result) {
    for (auto& [tensor, alias] : aliases) {
      if (result.is_same(alias)) return tensor;
    }
    for (auto& [tensor, alias] : aliases) {
      if (result.storage().is_alias_of(alias.storage())) return view_like(result, tensor.storage());
    }
    return is_copy ? result : view_like(result, relabel(result.storage(), *device));
  };
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = map_tensors((*stack)[i], to_device);
}

static torch::CppFunction on_host() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(on_host()); }

// The operators below have kernels of their own, so the fallback would not see them.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", on_host());
  library.impl("record_stream", [](Tensor&, Stream) {});
}

struct IgnoreWarnings : WarningHandler {
  void process(const Warning&) override {}
};

TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  IgnoreWarnings handler;  // torch would warn in every process that a kernel is being replaced.
  WarningUtils::WarningHandlerGuard guard(&handler);
  for (auto* name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_",
                     "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_",
                     "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "reduce_",
                     "gather_", "scatter_", "alltoall_base_", "barrier", "send", "recv_"}) {
    library.impl(name, on_host());
  }
}

TORCH_LIBRARY(simulated_gpu, library) { library.def("host_alias", &host_alias); }
