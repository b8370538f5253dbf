// Memory that another process can map. It has no name in any file system, so it is freed with its last user.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "fd.h"

namespace ascend_kv {

enum class Access { ReadOnly, ReadWrite };

// Owns a mapping of a whole shared-memory file.
class Mapping {
 public:
  // Throws if the file's owner could truncate it or otherwise remove its pages.
  Mapping(const Fd& file, Access access);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }

 private:
  std::byte* data_;
  uint64_t size_;
};

// A memfd of a fixed size, and its owner's writable mapping of it.
class SharedMemory {
 public:
  static std::shared_ptr<SharedMemory> create(uint64_t size, Access for_peers);
  // Returns the memory from create() that holds all of these bytes, or null.
  static std::shared_ptr<SharedMemory> containing(const std::byte* data, uint64_t size);

  ~SharedMemory();

  const Fd& file() const { return file_; }
  std::byte* data() const { return mapping_.data(); }
  uint64_t size() const { return mapping_.size(); }

 private:
  SharedMemory(uint64_t size, Access for_peers);

  Fd file_;
  Mapping mapping_;
};

}  // namespace ascend_kv
