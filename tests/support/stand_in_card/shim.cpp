// What Python cannot reach: CUDA's hooks and device guard, the allocators of RAM, and a tensor's device.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

const c10::Device CARD(c10::DeviceType::CUDA, 0);
// From this size on RAM is mapped, so that its zeros cost nothing until they are overwritten.
constexpr size_t MAPPED = 1 << 16;

// In the order of `Ram` in native.py.
struct Totals {
  int64_t used, peak, pinned, pinned_peak, pinned_limit;
} totals{0, 0, 0, 0, INT64_MAX};

struct Books {
  std::mutex lock;
  std::map<char*, size_t> pageable, pinned;
  std::multiset<size_t> idle;  // PyTorch keeps freed pinned blocks for the next request of their size.
}& books = *new Books;  // Never destroyed, as tensors are still freed while the process ends.

void add(int64_t used, int64_t pinned) {
  totals.peak = std::max(totals.peak, totals.used += used);
  totals.pinned_peak = std::max(totals.pinned_peak, totals.pinned += pinned);
}

char* obtain(size_t size) {
  if (size < MAPPED)
    return static_cast<char*>(std::memset(std::aligned_alloc(64, (size + 63) / 64 * 64), 0, size));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "not enough memory for ", size, " bytes");
  return static_cast<char*>(data);
}

template <bool Pinned>
struct Ram : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, nullptr, release, c10::DeviceType::CPU};
    std::lock_guard guard(books.lock);
    if (Pinned) size = c10::llvm::PowerOf2Ceil(size);
    if (Pinned && books.idle.count(size)) {
      books.idle.erase(books.idle.find(size));
    } else {
      TORCH_CHECK(!Pinned || totals.pinned + int64_t(size) <= totals.pinned_limit, "CUDA error: out of memory");
      add(size, Pinned ? size : 0);
    }
    char* data = obtain(size);
    (Pinned ? books.pinned : books.pageable)[data] = size;
    return {data, data, release, c10::DeviceType::CPU};
  }
  static void release(void* data) {
    if (!data) return;
    std::lock_guard guard(books.lock);
    size_t size = (Pinned ? books.pinned : books.pageable).extract(static_cast<char*>(data)).mapped();
    if (Pinned) books.idle.insert(size); else add(-int64_t(size), 0);
    if (size < MAPPED) std::free(data); else munmap(data, size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct Generator : at::CPUGeneratorImpl {
  Generator() { device_ = CARD; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new Ram<true>;
    return allocator;
  }
  bool isPinnedPtr(const void* pointer) const override {
    std::lock_guard guard(books.lock);
    char* data = const_cast<char*>(static_cast<const char*>(pointer));
    auto block = books.pinned.upper_bound(data);
    return block != books.pinned.begin() && (--block, data < block->first + block->second);
  }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return CARD; }
  c10::Device exchangeDevice(c10::Device) const override { return CARD; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, CARD); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

}  // namespace

extern "C" {

Totals* install() {
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::device_guard_impl_registry[size_t(c10::DeviceType::CUDA)].store(new Guard);
  return &totals;
}

void count_ram(bool on) {
  static c10::Allocator *usual = c10::GetCPUAllocator(), *counting = new Ram<false>;
  c10::SetCPUAllocator(on ? counting : usual, 100);
}

// Makes it a CUDA tensor whose storage lies at `address` and owns nothing.
void relabel(c10::TensorImpl* tensor, void* address, size_t size) {
  if (tensor->is_cuda()) {
    tensor->storage().set_data_ptr_noswap({address, CARD});
    tensor->storage().set_nbytes(size);
    return;
  }
  tensor->_change_backend_component_keys(CARD);
  tensor->set_storage_keep_dtype({c10::Storage::use_byte_size_t(), size, c10::DataPtr(address, CARD)});
}

void mark_as_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }

// These two return CUDA's error codes.
int register_pinned(char* data, size_t size) {
  std::lock_guard guard(books.lock);
  if (totals.pinned + int64_t(size) > totals.pinned_limit) return 2;
  if (!books.pinned.emplace(data, size).second) return 712;
  add(0, size);
  return 0;
}

int unregister_pinned(char* data) {
  std::lock_guard guard(books.lock);
  auto block = books.pinned.extract(data);
  if (!block) return 713;
  add(0, -int64_t(block.mapped()));
  return 0;
}

void release_idle_pinned() {
  std::lock_guard guard(books.lock);
  for (int64_t size : books.idle) add(-size, -size);
  books.idle.clear();
}
}
