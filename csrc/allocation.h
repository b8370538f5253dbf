// Keeps the memory of a torch storage allocated, whatever happens to the storage.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <memory>

namespace ascend_kv {

// Shares the ownership of a storage's bytes. A reference to the storage is not enough: resize_() and
// share_memory_() give it other bytes and free the old ones, perhaps while a thread of ours copies them.
//
// Only torch's C++ can do this. The function is looked up by name, so that one build serves every torch.
class Allocation {
 public:
  // `storage` is the address of a c10::StorageImpl. Returns null if this torch lacks the function.
  static std::unique_ptr<Allocation> of(uint64_t storage, uint64_t address, uint64_t size) {
    static const auto share = find_share();
    if (!share) return nullptr;
    const auto* borrowed = reinterpret_cast<const StorageImpl*>(storage);
    return std::unique_ptr<Allocation>(new Allocation(share(borrowed), address, size));
  }

  uint8_t* const data;
  const uint64_t size;

 private:
  // All that we assume of torch's types: a c10::Storage is one owning pointer to an object whose first
  // virtual function is its destructor.
  struct StorageImpl {
    virtual ~StorageImpl() = default;
  };
  using Storage = std::unique_ptr<StorageImpl>;
  using Share = Storage (*)(const StorageImpl* const&);

  static Share find_share() {
    void* c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
    constexpr const char* kName = "_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE";
    return c10 ? reinterpret_cast<Share>(dlsym(c10, kName)) : nullptr;
  }

  Allocation(Storage twin, uint64_t address, uint64_t bytes)
      : data(reinterpret_cast<uint8_t*>(address)), size(bytes), twin_(std::move(twin)) {}

  const Storage twin_;  // nothing else refers to it, so nothing can resize it
};

}  // namespace ascend_kv
