// Mutated frames for both of the data protocol's parsers. FUZZ_SEED and FUZZ_ROUNDS vary the run.
#include <future>
#include <random>

#include "rig.h"

namespace ascend_kv {
namespace {

using Words = std::vector<uint64_t>;

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value ? std::stoull(value) : otherwise;
}

const uint64_t kRounds = setting("FUZZ_ROUNDS", 5000);

// Makes random changes to a valid frame.
class Mutator {
 public:
  std::string mutate(Words words) {
    for (uint64_t changes = 1 + below(3); changes; --changes) change(words);
    std::string frame(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t));
    if (below(16) == 0) frame.resize(below(frame.size()));
    return frame;
  }

  uint64_t below(uint64_t bound) { return random_() % bound; }

 private:
  void change(Words& words) {
    uint64_t& word = words[below(words.size())];
    const uint64_t power = uint64_t{1} << below(64);
    const uint64_t choices[] = {below(10), below(70), word + 1,   word - 1,  word ^ power,
                                power,     power - 1, -below(70), random_(), words[below(words.size())]};
    word = choices[below(std::size(choices))];
  }

  std::mt19937_64 random_{setting("FUZZ_SEED", 1)};
};

void send_and_finish(Socket& socket, const std::string& frame) {
  StallGuard guard = make_guard();
  fault_of([&] { socket.send(Batch(frame.data(), frame.size()), guard); });
  shutdown(socket.fd(), SHUT_WR);
}

std::string receive_until_closed(const Socket& socket) {
  std::string received;
  char buffer[4096];
  while (true) {
    CHECK(socket.readable(30'000));
    const ssize_t size = recv(socket.fd(), buffer, sizeof buffer, 0);
    if (size <= 0) return received;
    received.append(buffer, static_cast<size_t>(size));
  }
}

// Whole blocks 1 and 3, then four pieces of block 7.
Words good_request() {
  const Words selection{2, 2, 1, 3, 1, 7, 0, 0, 0, 64, 1, 0, 0, 1, 2, 6, 4, 16};
  const Request request{{'A', 'K', 'V', '1'}, RequestKind::ReadBySocket, kKey, {0, 152}, selection.size()};
  Words words(sizeof request / sizeof(uint64_t));
  std::memcpy(words.data(), &request, sizeof request);
  words.insert(words.end(), selection.begin(), selection.end());
  return words;
}

template <class... Parts>
Words join(const Parts&... parts) {
  Words words;
  const auto append = [&](const auto& part) {
    words.resize(words.size() + sizeof part / sizeof(uint64_t));
    std::memcpy(&*(words.end() - sizeof part / sizeof(uint64_t)), &part, sizeof part);
  };
  (append(parts), ...);
  return words;
}

Request header(RequestKind kind, uint64_t bytes, uint64_t words) {
  return {{'A', 'K', 'V', '1'}, kind, kKey, {0, bytes}, words};
}

// A claim with the lease's first two blocks, a confirmation and a release. Or an order of two chunks.
Words good_conversation(bool orders) {
  using Nine = std::array<uint64_t, 9>;
  const uint64_t nothing = 0, nine = 9;
  if (orders) {
    return join(header(RequestKind::Pack, 0, 20), nine, Nine{1, 1, 1, 0, 0, 0, 64, 1, 0}, nine,
                Nine{1, 1, 3, 0, 0, 0, 64, 1, 0});
  }
  return join(header(RequestKind::Claim, 128, 10), Claimant{{'a'}, {'b'}, 4},
              std::array<uint64_t, 10>{1, 2, 0, 1, 0, 0, 0, 64, 1, 0}, header(RequestKind::Confirm, 0, 1),
              nothing, header(RequestKind::Release, 0, 1), nothing);
}

}  // namespace

TEST(no_claim_or_order_gets_a_byte_that_is_not_leased) {
  constexpr char kOthers = '\xBB';
  Owner owner(DataPath::Tcp, 64);
  for (uint64_t block = 0; block < 8; ++block) {
    std::memset(owner.cache.block(block), block % 2 ? '\xAA' : kOthers, 64);
  }
  Mutator mutator;
  uint64_t released = 0, ordered = 0;
  for (uint64_t round = 0; round < kRounds; ++round) {
    const auto leases = owner.lease(kKey, {1, 3, 5, 7});
    Socket socket = owner.listener.connect();
    send_and_finish(socket, mutator.mutate(good_conversation(round % 4 == 0)));
    std::string reply;
    for (char buffer[4096];;) {
      for (const auto& order : owner.server.responder().take_orders()) {
        for (const Selection& chunk : order->chunks) {
          for (const Slice& slice : chunk.slices) CHECK(slice.list < chunk.lists.size());
        }
        order->stop(Error(Fault::Block, "refused"));
        ++ordered;
      }
      if (!socket.readable(1)) continue;
      const ssize_t size = recv(socket.fd(), buffer, sizeof buffer, 0);
      if (size <= 0) break;
      reply.append(buffer, static_cast<size_t>(size));
    }
    CHECK(reply.find(std::string(2, kOthers)) == std::string::npos);
    released += !leases->is_live(kLeaseId, monotonic_s());
  }
  CHECK(released > kRounds / 50 && released < kRounds / 2 && ordered > kRounds / 100);
}

TEST(no_request_gets_a_byte_that_is_not_leased) {
  constexpr char kLeased = '\xAA', kOthers = '\xBB';
  Owner owner(DataPath::Ring, 64);
  for (uint64_t block = 0; block < 8; ++block) {
    std::memset(owner.cache.block(block), block % 2 ? kLeased : kOthers, 64);
  }
  Mutator mutator;
  uint64_t served = 0;
  for (uint64_t round = 0; round < kRounds; ++round) {
    Socket socket = owner.listener.connect();
    send_and_finish(socket, mutator.mutate(good_request()));
    const std::string reply = receive_until_closed(socket);
    const bool is_ok = reply.size() > 8 && reply[0] == 0;
    CHECK(!is_ok || reply.find(kOthers) == std::string::npos);
    served += is_ok && reply[8] == kLeased;
  }
  CHECK(served > kRounds / 50 && served < kRounds / 2);  // both outcomes were explored
  Link link = owner.link();
  CHECK(owner.serves(link));
}

TEST(no_reply_makes_a_reader_write_outside_its_destination) {
  const uint64_t refusal = static_cast<uint64_t>(Fault::Lease) | uint64_t{8} << 32;
  // A refusal; a view with the cache in a file; and a view without, followed by the block.
  const std::vector<Words> good{
      {refusal, 0x2121212121212121}, {0, 1, 0, 8}, {0, 0, Placement::kPrivate, 0, 0, 1, 2}};
  const auto memory = SharedMemory::create(64, Access::ReadOnly);
  Mutator mutator;
  uint64_t succeeded = 0;
  for (uint64_t round = 0; round < kRounds; ++round) {
    const size_t kind = mutator.below(good.size());
    const std::string frame = mutator.mutate(good[kind]);
    const Listener listener(DataPath::Ring);
    auto server = std::async(std::launch::async, fault_of, [&] {
      Socket socket = listener.accept();
      shutdown(listener.fd.get(), SHUT_RDWR);
      StallGuard guard = make_guard();
      const size_t view_bytes = std::min<size_t>(frame.size(), 32);
      receive_whole_request(socket, guard);
      socket.send(Batch(frame.data(), view_bytes), guard);
      if (kind == 1) socket.send_file(memory->file(), guard);
      if (kind == 2 && socket.readable(5)) receive_whole_request(socket, guard);
      send_and_finish(socket, frame.substr(view_bytes));
    });
    const Cache into(3, 16);
    const auto fault = fault_of([&] {
      Link(listener.host, 0, into.shapes(), 1, kStallS).read(kKey, whole_blocks({2}, {1}, 16), into.regions);
    });
    CHECK(into.is_zero(0) && into.is_zero(2));
    CHECK(!fault || (*fault >= Fault::Block && *fault <= Fault::Layout));
    succeeded += !fault;
  }
  CHECK(succeeded > kRounds / 50 && succeeded < kRounds / 2);
}

}  // namespace ascend_kv
