// A `cuda` device for the CPU build of PyTorch, plugged in where libtorch_cuda would be.
//
// It computes with the CPU's kernels, and otherwise is as strict as a GPU: its addresses crash a process that reads
// them, an operator refuses tensors of two devices, each GPU has its own generator and limited memory, and an index
// out of range leaves the process's GPUs unusable. SIMULATED_GPU_LOG names a file that is told which GPUs a process
// opens, and how many bytes leave them.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <map>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MOST_GPUS = 8;

// ---- The machine

thread_local DeviceIndex current = 0;
thread_local bool is_computing = false;
std::atomic<bool> is_broken{false};
std::atomic<bool> is_open[MOST_GPUS];
std::atomic<int64_t> used[MOST_GPUS], peak[MOST_GPUS];

int gpu_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return 2;
  return *visible ? 1 + std::count(visible, visible + strlen(visible), ',') : 0;
}

int64_t capacity() {
  const char* bytes = getenv("SIMULATED_GPU_BYTES");
  return bytes ? atoll(bytes) : 8LL << 30;
}

void record(const char* event, int64_t number) {
  if (const char* path = getenv("SIMULATED_GPU_LOG")) {
    const char* rank = getenv("RANK");
    std::ofstream(path, std::ios::app) << c10::str(rank ? rank : "kernel", " ", event, " ", number, "\n");
  }
}

void check_health() { TORCH_CHECK(!is_broken, "CUDA error: device-side assert triggered"); }

void open_gpu(DeviceIndex index) {
  TORCH_CHECK(index >= 0 && index < gpu_count(), "CUDA error: invalid device ordinal");
  if (!is_open[index].exchange(true)) record("opened", index);
}

// ---- Memory

// Turns an address of the device into the host's address that holds its bytes, and back.
void* flip(const void* address) { return address ? (void*)((uintptr_t)address ^ (1ULL << 60)) : nullptr; }

struct Allocation {
  void* bytes;
  int64_t size;
  DeviceIndex index;
};

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    open_gpu(current);
    TORCH_CHECK_WITH(OutOfMemoryError, used[current] + (int64_t)size <= capacity(), "CUDA out of memory.");
    peak[current] = std::max(peak[current].load(), used[current] += size);
    auto* made = new Allocation{size ? aligned_alloc(512, (size + 511) / 512 * 512) : nullptr, (int64_t)size, current};
    return {flip(made->bytes), made, release, Device(CUDA, current)};
  }
  static void release(void* context) {
    auto* made = static_cast<Allocation*>(context);
    used[made->index] -= made->size;
    free(made->bytes);
    delete made;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(flip(to), flip(from), size); }
} device_allocator;
REGISTER_ALLOCATOR(CUDA, &device_allocator)

std::mutex pinned_lock;
auto& pinned = *new std::map<const char*, size_t>;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* bytes = aligned_alloc(64, (size + 64) / 64 * 64);
    std::lock_guard<std::mutex> held(pinned_lock);
    pinned[(char*)bytes] = size;
    return {bytes, bytes, release, Device(c10::kCPU)};
  }
  static void release(void* bytes) {
    std::lock_guard<std::mutex> held(pinned_lock);
    pinned.erase((char*)bytes);
    free(bytes);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_allocator;

// ---- Generators, devices and streams

struct Generator : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(CUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_state(const c10::TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.unsafeGetGeneratorImpl()->get_state(); }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    twin->inner = inner.clone();
    return twin;
  }
};

auto& default_generators = *new std::map<DeviceIndex, at::Generator>;

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  Device exchangeDevice(Device device) const override { return Device(CUDA, std::exchange(current, device.index())); }
  Device getDevice() const override { return Device(CUDA, current); }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override { check_health(); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count(); }
  bool hasCUDA() const override { return gpu_count(); }
  int getNumGPUs() const override { return gpu_count(); }
  DeviceIndex deviceCount() const override { return gpu_count(); }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool hasPrimaryContext(DeviceIndex index) const override { return is_open[index]; }
  std::string showConfig() const override { return ""; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard<std::mutex> held(pinned_lock);
    auto after = pinned.upper_bound((const char*)address);
    return after != pinned.begin() && (const char*)address < std::prev(after)->first + std::prev(after)->second;
  }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<::Generator>(index); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(index < 0 ? current : index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// DistributedDataParallel times its steps.
struct Timer : c10d::Timer {
  explicit Timer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};
namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, CUDA, ::Timer)
}

// ---- Operators

namespace {

// The same bytes as a tensor of the CPU.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  auto* keeper = new c10::Storage(tensor.storage());
  c10::DataPtr bytes(flip(keeper->data()), keeper, [](void* kept) { delete (c10::Storage*)kept; }, Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), keeper->nbytes(), std::move(bytes));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Where = std::optional<Device>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);

Tensor empty(c10::IntArrayRef size, Type type, Layout, Where where, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*where);
  return at::detail::empty_generic(size, &device_allocator, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Type type, Layout, Where where, std::optional<bool>) {
  c10::DeviceGuard guard(*where);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, KEYS, c10::dtype_or_default(type));
}

Tensor& copy_(Tensor& to, const Tensor& from, bool) {
  check_health();
  if (from.is_cuda() && to.is_cpu() && !is_computing) record("left", from.nbytes());
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  on_host(to).copy_(on_host(from));
  return to;
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  auto bytes = device_allocator.allocate(size);
  if (storage->data()) device_allocator.copy_data(bytes.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(bytes));
  storage->set_nbytes(size);
}

void fit_storage(const Tensor& tensor) {
  auto needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), needed);
}

const Tensor& resize_(const Tensor& tensor, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  fit_storage(tensor);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor to one on another device");
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  inner->set_storage_offset(offset);
  stride.empty() ? inner->set_sizes_contiguous(size) : inner->set_sizes_and_strides(size, stride);
  fit_storage(tensor);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_view(tensor, storage, 0, {(int64_t)(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& other) {
  return set_view(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

at::Scalar scalar_of(const Tensor& tensor) { return tensor.cpu().item(); }

// The one device of an operator's tensors. Like a GPU, it takes single numbers and indices from the CPU.
Device device_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<Device> found;
  bool takes_indices = op.schema().name().find("index") != std::string::npos;
  auto meet = [&](const Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && (tensor.dim() == 0 || takes_indices))) return;
    TORCH_CHECK(!found || *found == tensor.device(), "Expected all tensors to be on the same device, but found at least two devices, ",
                *found, " and ", tensor.device(), "!");
    found = tensor.device();
  };
  for (const auto& argument : arguments) {
    if (argument.isTensor()) meet(argument.toTensor());
    if (argument.isTensorList()) for (const Tensor& each : argument.toTensorVector()) meet(each);
  }
  return found.value_or(Device(CUDA, current));
}

// While it lives, the CPU's default generator has the state of another.
struct Lending {
  at::Generator cpu = at::detail::getDefaultCPUGenerator(), lender;
  Tensor own = cpu.get_state();
  explicit Lending(at::Generator generator) : lender(generator) { cpu.set_state(lender.get_state()); }
  ~Lending() {
    lender.set_state(cpu.get_state());
    cpu.set_state(own);
  }
};

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_health();
  size_t count = op.schema().arguments().size();
  Device device = device_of(op, torch::jit::last(stack, count));
  std::optional<Lending> lending;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    for (auto each = stack->end() - count; each != stack->end(); ++each)
      if (each->isGenerator()) generator = std::exchange(*each, c10::IValue()).toGenerator();
    lending.emplace(generator);
  }
  bool was_computing = std::exchange(is_computing, true);
  auto restore = c10::make_scope_exit([&] { is_computing = was_computing; });
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::IndexError&) {
    is_broken = true;
    check_health();
  }
}

// Has gloo do a collective of GPU tensors, in place and at once.
void collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::function<c10::IValue(const c10::IValue&)> convert = [&](const c10::IValue& value) -> c10::IValue {
    if (value.isTensor()) return on_host(value.toTensor());
    if (!value.isList()) return value;
    auto converted = value.toList().copy();
    for (size_t at = 0; at < converted.size(); at++) converted.set(at, convert(converted.get(at)));
    return converted;
  };
  for (auto each = stack->end() - op.schema().arguments().size(); each != stack->end(); ++each) *each = convert(*each);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy_);
  m.impl("_copy_from", [](const Tensor& from, const Tensor& to, bool) { return copy_and_resize(from, to); });
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("resize_", resize_);
  m.impl("set_.source_Storage_storage_offset", set_view);
  m.impl("set_.source_Storage", set_storage);
  m.impl("set_.source_Tensor", set_tensor);
  m.impl("_local_scalar_dense", scalar_of);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("record_stream", [](Tensor&, Stream) {});
  for (const char* name : {"_fused_sdp_choice", "native_layer_norm", "native_group_norm", "_weight_norm_interface"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&compute>());
}

}  // namespace

extern "C" {
int count() { return gpu_count(); }
int get_device() { return current; }
int exchange_device(int index) { return std::exchange(current, index); }
int is_healthy() { return !is_broken; }
int has_context(int index) { return is_open[index]; }
int64_t used_bytes(int index) { return used[index]; }
int64_t peak_bytes(int index) { return peak[index]; }
int64_t total_bytes() { return capacity(); }
void make_default(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
void resize(c10::StorageImpl* storage, size_t size) { resize_storage(storage, size); }
// As CUDA graph trees leave a tensor that a later run has overwritten, or else only its storage.
void forbid_tensor(c10::TensorImpl* tensor, const char* text) {
  tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(text);
}
void forbid_storage(c10::StorageImpl* storage, const char* text) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(text);
}

// The little of NVIDIA's driver that is asked, under whose name this library is built.
int cuDeviceGetCount(int* count) { return *count = gpu_count(), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* is_active) { return *is_active = is_open[device], 0; }

// Replaces torch's own kernels, which it has to have registered first.
void take_over_collectives() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  static torch::Library m(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const char* name : {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_",
                           "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_", "scatter_", "barrier"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&collective>());
}
}
