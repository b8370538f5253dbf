#include "shared_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <map>
#include <mutex>

#include "error.h"

namespace ascend_kv {
namespace {

constexpr int kSealFutureWrite = 0x10;  // F_SEAL_FUTURE_WRITE, which older headers lack
constexpr uint64_t kHugePage = 2 << 20;

// Every live SharedMemory of this process, by start address.
struct Registry {
  std::mutex mutex;
  std::map<const std::byte*, std::weak_ptr<SharedMemory>> by_address;
};

// Never destroyed: tensors can outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

// A forked child frees its tensors too. Holding the lock across fork() keeps it from inheriting a lock that
// another thread held.
void lock_registry() { registry().mutex.lock(); }
void unlock_registry() { registry().mutex.unlock(); }
[[maybe_unused]] const int fork_handlers = pthread_atfork(lock_registry, unlock_registry, unlock_registry);

// Returns whether the file is safe to map. Touching a truncated page raises SIGBUS, and so does touching a
// hole in a file of huge pages.
bool is_safe_to_map(const Fd& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs system;
  return seals >= 0 && seals & F_SEAL_SHRINK && fstatfs(file.get(), &system) == 0 &&
         system.f_type != HUGETLBFS_MAGIC;
}

Fd create_file(uint64_t size) {
  Fd file(memfd_create("ascend_kv", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), static_cast<off_t>(size)) < 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) < 0) {
    throw_errno(Fault::Capacity, "cannot create shared memory");
  }
  return file;
}

// Before Linux 5.1 no write seal exempts the owner's mapping, so peers get a read-only descriptor instead.
void forbid_new_writers(Fd& file) {
  if (fcntl(file.get(), F_ADD_SEALS, kSealFutureWrite | F_SEAL_SEAL) == 0) return;
  Fd read_only(open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDONLY | O_CLOEXEC));
  if (!read_only || fchmod(file.get(), S_IRUSR) < 0)
    throw_errno(Fault::Capacity, "cannot seal shared memory");
  file = std::move(read_only);
}

// Maps at a huge page boundary, which huge pages and registration with a device both need.
std::byte* map_aligned(const Fd& file, uint64_t size, int protection) {
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const uint64_t length = (size + page - 1) / page * page;
  void* room =
      mmap(nullptr, length + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) throw_errno(Fault::Capacity, "cannot reserve addresses for shared memory");
  const uint64_t lead = -reinterpret_cast<uintptr_t>(room) % kHugePage;
  std::byte* data = static_cast<std::byte*>(room) + lead;
  if (lead) munmap(room, lead);
  munmap(data + length, kHugePage - lead);
  if (mmap(data, length, protection, MAP_SHARED | MAP_FIXED, file.get(), 0) == MAP_FAILED) {
    munmap(data, length);
    throw_errno(Fault::Capacity, "cannot map shared memory");
  }
  madvise(data, length, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Mapping::Mapping(const Fd& file, Access access) {
  struct stat status;
  if (!is_safe_to_map(file) || fstat(file.get(), &status) < 0 || status.st_size <= 0) {
    throw Error(Fault::Protocol, "the peer's shared memory is empty, or could lose pages");
  }
  size_ = static_cast<uint64_t>(status.st_size);
  data_ = map_aligned(file, size_, access == Access::ReadOnly ? PROT_READ : PROT_READ | PROT_WRITE);
}

Mapping::~Mapping() { munmap(data_, size_); }

SharedMemory::SharedMemory(uint64_t size, Access for_peers)
    : file_(create_file(size)), mapping_(file_, Access::ReadWrite) {
  if (for_peers == Access::ReadOnly) forbid_new_writers(file_);
}

SharedMemory::~SharedMemory() {
  const std::lock_guard lock(registry().mutex);
  registry().by_address.erase(data());
}

std::shared_ptr<SharedMemory> SharedMemory::create(uint64_t size, Access for_peers) {
  const std::shared_ptr<SharedMemory> memory(new SharedMemory(size, for_peers));
  const std::lock_guard lock(registry().mutex);
  registry().by_address[memory->data()] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::containing(const std::byte* data, uint64_t size) {
  std::shared_ptr<SharedMemory> memory;  // may be the last owner, so it must outlive the lock
  const std::lock_guard lock(registry().mutex);
  const auto after = registry().by_address.upper_bound(data);
  if (after != registry().by_address.begin()) memory = std::prev(after)->second.lock();
  return memory && data + size <= memory->data() + memory->size() ? memory : nullptr;
}

}  // namespace ascend_kv
