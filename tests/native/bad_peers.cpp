// Peers that die, or that shrink or corrupt shared memory.
#include <fcntl.h>
#include <sys/mman.h>

#include <future>
#include <random>

#include "rig.h"

namespace ascend_kv {
namespace {

constexpr uint64_t kBlock = 4 << 20;  // twice the ring

using Script = std::function<void(Socket&, StallGuard&)>;

// Returns the fault, if any, of reading one block from a server that receives the first request and then
// follows `script`. A reader tries a new connection after a failure: that is refused, or with a `stall_s`
// left unanswered.
std::optional<Fault> read_from(const Script& script, std::optional<double> stall_s = std::nullopt) {
  const Listener listener(DataPath::Ring);
  auto server = std::async(std::launch::async, fault_of, [&] {
    Socket socket = listener.accept();
    if (!stall_s) shutdown(listener.fd.get(), SHUT_RDWR);
    StallGuard guard = make_guard();
    receive_whole_request(socket, guard);
    script(socket, guard);
  });
  const Cache into(1, kBlock);
  return fault_of([&] {
    Link link(listener.host, 0, into.shapes(), 1, stall_s.value_or(kStallS));
    link.read(kKey, whole_blocks({0}, {0}, kBlock), into.regions);
  });
}

Fd file_of(uint64_t size, int seals, unsigned flags = 0) {
  Fd file(memfd_create("test", MFD_ALLOW_SEALING | flags));
  CHECK(!file ||
        (ftruncate(file.get(), static_cast<off_t>(size)) == 0 && !fcntl(file.get(), F_ADD_SEALS, seals)));
  return file;
}

void send_view(Socket& socket, uint64_t files, Placement placement, StallGuard& guard) {
  Batch reply = ok_reply();
  reply.add(&files, sizeof files);
  reply.add(&placement, sizeof placement);
  socket.send(std::move(reply), guard);
}

Script sharing(const Fd& file, Placement placement = {0, 0}) {
  return [&file, placement](Socket& socket, StallGuard& guard) {
    send_view(socket, 1, placement, guard);
    socket.send_file(file, guard);
  };
}

Script with_ring(const Fd& file, const Script& afterwards) {
  return [&file, afterwards](Socket& socket, StallGuard& guard) {
    send_view(socket, 0, {Placement::kPrivate, 0}, guard);
    CHECK(receive_whole_request(socket, guard).kind == RequestKind::ReadByRing);
    socket.send(ok_reply(), guard);
    socket.send_file(file, guard);
    afterwards(socket, guard);
  };
}

void wait_for_hang_up(Socket& socket, StallGuard&) { socket.readable(-1); }

void scribble(const Fd& file) {
  std::mt19937 random(1);
  std::vector<uint32_t> junk(1024);
  std::generate(junk.begin(), junk.end(), random);
  CHECK(pwrite(file.get(), junk.data(), 4096, 0) == 4096);
}

}  // namespace

TEST(a_reader_maps_only_memory_that_cannot_be_taken_away) {
  const Fd sealed = file_of(kBlock, F_SEAL_SHRINK), unsealed = file_of(kBlock, 0);
  CHECK(!read_from(sharing(sealed)));
  CHECK(read_from(sharing(unsealed)) == Fault::Protocol);
  CHECK(read_from(sharing(file_of(kBlock - 1, F_SEAL_SHRINK))) == Fault::Protocol);
  CHECK(read_from(sharing(sealed, {0, 1})) == Fault::Protocol);
  CHECK(read_from(sharing(sealed, {0, ~uint64_t{0}})) == Fault::Protocol);
  CHECK(read_from(sharing(sealed, {1, 0})) == Fault::Protocol);
  CHECK(read_from(sharing(Fd(open("/dev/zero", O_RDONLY)))) == Fault::Protocol);
  if (const Fd huge = file_of(kBlock, F_SEAL_SHRINK, MFD_HUGETLB)) {
    CHECK(read_from(sharing(huge)) == Fault::Protocol);
  }
}

TEST(a_reader_survives_a_bad_ring) {
  const Fd ring = file_of(Ring::kBytes, F_SEAL_SHRINK);
  CHECK(read_from(with_ring(file_of(Ring::kBytes, 0), wait_for_hang_up)) == Fault::Protocol);
  CHECK(read_from(with_ring(file_of(4096, F_SEAL_SHRINK), wait_for_hang_up)) == Fault::Protocol);
  CHECK(read_from(with_ring(ring, [](Socket&, StallGuard&) {})) == Fault::Peer);
  CHECK(read_from(with_ring(ring, wait_for_hang_up), 0.5) == Fault::Deadline);
  scribble(ring);
  CHECK(read_from(with_ring(ring, wait_for_hang_up)) == Fault::Protocol);
}

TEST(a_server_survives_what_a_reader_does_to_the_ring) {
  const Owner owner(DataPath::Ring, kBlock);
  for (const bool scribbles : {true, false}) {
    Socket socket = owner.listener.connect();
    StallGuard guard = make_guard();
    send_request(socket, RequestKind::ReadByRing, kKey, {0, kBlock}, whole_blocks({1}, {}, kBlock).source,
                 guard);
    const Fd file = socket.receive_file(guard);
    CHECK(ftruncate(file.get(), 0) < 0);
    fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(Ring::kBytes));
    if (!scribbles) continue;  // it dies instead
    scribble(file);
    CHECK(socket.readable(30'000));
  }
  Link link = owner.link();
  CHECK(owner.serves(link));
}

TEST(a_reader_cannot_change_a_shared_cache) {
  const Owner owner(DataPath::Mapped, 4096);
  Socket socket = owner.listener.connect();
  StallGuard guard = make_guard();
  send_request(socket, RequestKind::Map, kKey, {0, 0}, {}, guard);
  uint64_t count_and_placement[3];
  socket.receive(count_and_placement, sizeof count_and_placement, guard);
  const Fd file = socket.receive_file(guard);
  CHECK(ftruncate(file.get(), 0) < 0);
  CHECK(pwrite(file.get(), "x", 1, 0) < 0);
  CHECK(fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) < 0);
  CHECK(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, file.get(), 0) == MAP_FAILED);
}

TEST(a_pooled_connection_that_has_died_unnoticed_is_replaced) {
  const Listener listener(DataPath::Tcp);
  auto server = std::async(std::launch::async, [&] {
    for (const char* byte : {"a", "b"}) {
      Socket socket = listener.accept();
      StallGuard guard = make_guard();
      receive_whole_request(socket, guard);
      Batch reply = ok_reply();
      reply.add(byte, 1);
      socket.send(std::move(reply), guard);
      socket.readable(-1);  // hangs up only once the next request comes
    }
  });
  const Cache into(1, 1);
  Link link(listener.host, listener.port, into.shapes(), 1, kStallS);
  for (const char expected : {'a', 'b'}) {
    link.read(kKey, whole_blocks({0}, {0}, 1), into.regions);
    CHECK(*into.block(0) == static_cast<std::byte>(expected));
  }
}

}  // namespace ascend_kv
