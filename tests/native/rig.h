// What the native tests share: checks, caches with known bytes, a real server and a scripted one.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

#include "copy.h"
#include "link.h"
#include "server.h"

#define CHECK(condition)                                                         \
  if (!(condition)) {                                                            \
    std::fprintf(stderr, "%s:%d: failed: " #condition "\n", __FILE__, __LINE__); \
    std::abort();                                                                \
  }

// Defines a test, which main() runs.
#define TEST(name)                                                   \
  void name();                                                       \
  const bool name##_is_listed = tests().emplace(#name, name).second; \
  void name()

namespace ascend_kv {

inline std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

inline constexpr Key kKey{'l', 'e', 'a', 's', 'e'};
inline constexpr Key kReceipt{'r', 'e', 'c', 'e', 'i', 'p', 't'};
inline const LeaseTable::Id kLeaseId = "lease";
inline constexpr double kStallS = 30;
inline const std::atomic<bool> never{false};

inline StallGuard make_guard() { return StallGuard(kStallS, never, Fault::Closed); }

inline std::optional<Fault> fault_of(const std::function<void()>& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error.fault;
  }
}

enum class DataPath { Mapped, Ring, Tcp };
inline constexpr DataPath kDataPaths[] = {DataPath::Mapped, DataPath::Ring, DataPath::Tcp};

// One region, all zero. Private memory is allocated exactly, so that a sanitizer sees any overrun.
struct Cache {
  Cache(uint64_t blocks, uint64_t block_bytes, bool is_shared = false)
      : shared(is_shared ? SharedMemory::create(blocks * block_bytes, Access::ReadOnly) : nullptr),
        own(is_shared ? 0 : blocks * block_bytes),
        regions{{is_shared ? shared->data() : own.data(), blocks, block_bytes, block_bytes}} {}

  uint64_t block_bytes() const { return regions[0].block_bytes; }
  std::byte* block(uint64_t index) const { return regions[0].base + index * block_bytes(); }
  Regions shapes() const { return {{nullptr, regions[0].blocks, block_bytes(), block_bytes()}}; }

  // No byte is zero, and no two blocks or offsets look alike.
  void stamp() {
    uint64_t state = 1;
    for (uint64_t at = 0; at < regions[0].extent(); ++at) {
      state = state * 6364136223846793005 + 1;
      regions[0].base[at] = static_cast<std::byte>(state >> 56 | 1);
    }
  }

  bool is_zero(uint64_t index) const {
    return block(index)[0] == std::byte{0} && !std::memcmp(block(index), block(index) + 1, block_bytes() - 1);
  }

  std::shared_ptr<SharedMemory> shared;
  std::vector<std::byte> own;
  Regions regions;
};

inline Plan whole_blocks(BlockList from, BlockList to, uint64_t block_bytes) {
  const Slice slice{0, 0, 0, block_bytes, 1, 0};
  return {{{std::move(from)}, {slice}}, {{std::move(to)}, {slice}}};
}

// A listening socket: TCP on loopback, or an abstract Unix socket.
struct Listener {
  explicit Listener(DataPath path) : fd(::socket(path == DataPath::Tcp ? AF_INET : AF_UNIX, SOCK_STREAM, 0)) {
    if (path == DataPath::Tcp) {
      sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
      socklen_t size = sizeof address;
      CHECK(bind(fd.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &size);
      port = ntohs(address.sin_port);
    } else {
      static int count = 0;
      host = "ascend_kv-test-" + std::to_string(getpid()) + "-" + std::to_string(++count);
      sockaddr_un address{AF_UNIX, {}};
      const size_t size = offsetof(sockaddr_un, sun_path) + 1 + host.copy(address.sun_path + 1, host.size());
      CHECK(bind(fd.get(), reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(size)) == 0);
    }
    CHECK(listen(fd.get(), SOMAXCONN) == 0);
  }

  std::vector<Fd> release() {
    std::vector<Fd> all;
    all.push_back(std::move(fd));
    return all;
  }

  Socket connect() const {
    StallGuard guard = make_guard();
    return Socket::connect(host, port, guard);
  }

  Socket accept() const { return Socket(Fd(::accept(fd.get(), nullptr, nullptr))); }

  Fd fd;
  std::string host = "127.0.0.1";
  uint16_t port = 0;
};

// A real server over 8 stamped blocks, whose odd ones are leased under kKey.
struct Owner {
  Owner(DataPath path, uint64_t block_bytes, size_t max_connections = Server::kMaxConnections)
      : cache(8, block_bytes, path == DataPath::Mapped),
        listener(path),
        server(cache.regions, {0}, listener.release(), kStallS, max_connections) {
    cache.stamp();
    server.access_table().grant_access(kKey, {{0, {1, 3, 5, 7}}});
  }

  // Opens a lease that the store confirms and takes a claim for, in a table of its own.
  std::shared_ptr<LeaseTable> lease(const Key& key, BlockList blocks) {
    auto leases = std::make_shared<LeaseTable>(60, 600);
    leases->open(kLeaseId, 60, false, false, monotonic_s());
    server.access_table().revoke_access(key);
    server.access_table().grant_access(key, {{0, std::move(blocks)}}, kReceipt, leases, kLeaseId);
    return leases;
  }

  Link link(unsigned threads = 1) const {
    return Link(listener.host, listener.port, cache.shapes(), threads, kStallS);
  }

  // Returns whether a read brings two leased blocks, and leaves the block between them alone.
  bool serves(Link& link, const Key& key = kKey) const {
    const uint64_t size = cache.block_bytes();
    const Cache into(3, size);
    link.read(key, whole_blocks({5, 1}, {0, 2}, size), into.regions);
    return !std::memcmp(into.block(0), cache.block(5), size) && into.is_zero(1) &&
           !std::memcmp(into.block(2), cache.block(1), size);
  }

  Cache cache;
  Listener listener;
  Server server;
};

// Receives one whole request from a reader, as a scripted server does before it misbehaves.
inline Request receive_whole_request(Socket& socket, StallGuard& guard) {
  const Request request = receive_request(socket, guard);
  receive_selection(socket, request, guard);
  return request;
}

}  // namespace ascend_kv
