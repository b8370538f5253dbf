// Reads between a real link and a real server.
#include <future>

#include "parallel.h"
#include "rig.h"
#include "streaming.h"

namespace ascend_kv {

constexpr uint64_t kLarge = (3 << 20) + 5;  // more than a ring or a socket holds

TEST(streaming_copies_are_exact_at_any_alignment) {
  Cache from(1, 2048);
  from.stamp();
  for (size_t lead = 0; lead < 70; ++lead) {
    for (const size_t size : {1, 255, 256, 257, 1000}) {
      std::vector<std::byte> to(lead + size), expected(lead + size);
      streaming_copy(&to[lead], from.block(0) + 3 * lead, size, from.block(0));
      streaming_fence();
      std::memcpy(&expected[lead], from.block(0) + 3 * lead, size);
      CHECK(to == expected);
    }
  }
}

TEST(every_data_path_brings_its_blocks_and_touches_nothing_else) {
  for (const DataPath path : kDataPaths) {
    for (const uint64_t block_bytes : {uint64_t{7}, uint64_t{40'000}, kLarge}) {
      const Owner owner(path, block_bytes);
      Link link = owner.link(6);
      in_parallel(3, [&](unsigned) { CHECK(owner.serves(link) && owner.serves(link)); });
    }
  }
}

TEST(slices_of_blocks_land_where_the_plan_says) {
  for (const DataPath path : kDataPaths) {
    const Owner owner(path, 100'000);
    const Cache into(1, 35'000);
    const Plan plan{{{{3}}, {{0, 0, 4, 7, 5000, 20}}}, {{{0}}, {{0, 0, 0, 7, 5000, 7}}}};
    owner.link().read(kKey, plan, into.regions);
    for (size_t piece = 0; piece < 5000; ++piece) {
      CHECK(!std::memcmp(into.block(0) + 7 * piece, owner.cache.block(3) + 4 + 20 * piece, 7));
    }
  }
}

TEST(leases_may_come_and_go_during_reads) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    Owner owner(path, 300'000);
    Link link = owner.link();
    in_parallel(3, [&](unsigned thread) {
      for (char turn = 0; turn < 30; ++turn) {
        const Key key{static_cast<char>(thread), turn};
        owner.server.access_table().grant_access(key, {{0, {5, 1}}});
        auto read = std::async(std::launch::async, fault_of, [&] { CHECK(owner.serves(link, key)); });
        std::this_thread::sleep_for(std::chrono::microseconds(50 * turn));
        owner.server.access_table().revoke_access(key);
        const auto fault = read.get();
        CHECK(!fault || fault == Fault::Lease || fault == Fault::Peer);
      }
    });
    CHECK(owner.serves(link));
  }
}

TEST(either_end_may_close_during_reads) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    for (const Fault expected : {Fault::Closed, Fault::Peer}) {
      Owner owner(path, kLarge);
      Link link = owner.link(4);
      CHECK(owner.serves(link));
      auto reads = std::async(std::launch::async, fault_of, [&] {
        while (owner.serves(link)) link.alive();
      });
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      expected == Fault::Closed ? link.close() : owner.server.close();
      CHECK(reads.get() == expected);
    }
  }
}

TEST(a_refusal_reaches_a_reader_that_is_still_sending) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    const Owner owner(path, 1);
    const Cache into(1, 1);
    const Plan plan = whole_blocks(BlockList(1 << 21, 1), BlockList(1 << 21, 0), 1);
    CHECK(fault_of([&] { owner.link().read({}, plan, into.regions); }) == Fault::Lease);
  }
}

TEST(silent_connections_give_way_to_readers) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    const Owner owner(path, 64);
    Link known = owner.link(), newcomer = owner.link();
    CHECK(owner.serves(known));
    std::list<Socket> silent;
    while (silent.size() < Server::kMaxUnauthenticated + 50) silent.push_back(owner.listener.connect());
    CHECK(owner.serves(newcomer));
    CHECK(known.alive());
    CHECK(silent.front().readable(1000) && !silent.back().readable(0));
  }
}

TEST(at_the_limit_idle_connections_go_and_busy_ones_stay) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    const Owner owner(path, 64, 2);
    Link first = owner.link(), second = owner.link(), third = owner.link();
    CHECK(owner.serves(first) && owner.serves(second));
    // A connection turns idle a moment after its last byte has left.
    const auto eventually = [](const std::function<void()>& action) {
      for (int attempt = 0; fault_of(action); ++attempt) CHECK(attempt < 10'000);
    };
    eventually([&] { CHECK(owner.serves(third)); });

    std::list<Socket> busy;
    const Plan endless = whole_blocks(BlockList(1 << 19, 1), {}, 64);
    for (int count = 0; count < 2; ++count) {
      eventually([&] {
        StallGuard guard = make_guard();
        Socket socket = owner.listener.connect();
        send_request(socket, RequestKind::ReadBySocket, kKey, {0, 64 << 19}, endless.source, guard);
        busy.push_back(std::move(socket));
      });
    }
    CHECK(fault_of([&] { owner.serves(first); }) == Fault::Capacity);
    busy.clear();
    eventually([&] { CHECK(owner.serves(first)); });
  }
}

}  // namespace ascend_kv
