// Reads that the store itself claims, confirms and releases, and reads that it packs.
#include <future>

#include "parallel.h"
#include "rig.h"

namespace ascend_kv {
namespace {

constexpr uint64_t kSizes[] = {7, 40'000, (3 << 20) + 5};

// Pulls the lease {5, 1} into blocks 0 and 2. Returns the fault, or checks the bytes.
std::optional<Fault> pull(const Owner& owner, Link& link, const Key& key, bool claims,
                          Key receipt = kReceipt) {
  const uint64_t size = owner.cache.block_bytes();
  const Cache into(3, size);
  const Plan plan = whole_blocks(claims ? BlockList{0, 1} : BlockList{5, 1}, {0, 2}, size);
  Transfer transfer{key, receipt, {plan}, false, {}};
  if (claims) transfer.claimant = Claimant{{'h'}, {'n'}, 2};
  const auto fault = fault_of([&] { link.pull(transfer, into.regions); });
  CHECK(fault ||
        (transfer.has_read && into.is_zero(1) && !std::memcmp(into.block(0), owner.cache.block(5), size) &&
         !std::memcmp(into.block(2), owner.cache.block(1), size)));
  return fault;
}

std::shared_ptr<Order> await_order(Owner& owner) {
  while (true) {
    if (const auto orders = owner.server.responder().take_orders(); !orders.empty()) return orders.front();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

TEST(a_pull_claims_reads_and_releases_once) {
  for (const DataPath path : kDataPaths) {
    for (const uint64_t block_bytes : kSizes) {
      Owner owner(path, block_bytes);
      Link link = owner.link(4);
      const auto leases = owner.lease(kKey, {5, 1});
      CHECK(!pull(owner, link, kKey, false) && leases->is_live(kLeaseId, monotonic_s()));
      CHECK(!pull(owner, link, kKey, true));
      CHECK(leases->take_endings().size() == 1 && leases->readers().at("n").claims == 1);
      CHECK(pull(owner, link, kKey, true) == Fault::Lease);
    }
  }
}

TEST(a_mapped_read_fails_once_access_is_revoked) {
  Owner owner(DataPath::Mapped, 40'000);
  Link link = owner.link();
  owner.lease(kKey, {5, 1});
  CHECK(!pull(owner, link, kKey, false));
  owner.server.access_table().revoke_access(kKey);
  CHECK(pull(owner, link, kKey, false) == Fault::Lease);
}

TEST(only_the_right_receipt_confirms_a_read) {
  Owner owner(DataPath::Tcp, 64);
  Link link = owner.link();
  CHECK(pull(owner, link, kKey, false) == Fault::Protocol);  // this grant has none
  owner.lease(kKey, {5, 1});
  CHECK(pull(owner, link, kKey, false, Key{'x'}) == Fault::Protocol);
}

TEST(a_pull_succeeds_only_if_its_release_ended_the_lease) {
  for (const DataPath path : kDataPaths) {
    Owner owner(path, 300'000);
    Link link = owner.link();
    in_parallel(3, [&](unsigned thread) {
      for (char turn = 0; turn < 30; ++turn) {
        const Key key{static_cast<char>(thread), turn};
        const auto leases = owner.lease(key, {5, 1});
        auto pulled = std::async(std::launch::async, [&] { return pull(owner, link, key, true); });
        std::this_thread::sleep_for(std::chrono::microseconds(50 * turn));
        leases->revoke(kLeaseId, monotonic_s());
        const auto fault = pulled.get();
        const auto endings = leases->take_endings();
        CHECK(endings.size() == 1 && endings[0].second == (fault ? Ending::Revoked : Ending::Released));
      }
    });
  }
}

TEST(an_order_brings_the_chunks_that_the_packer_supplies) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    for (const uint64_t size : kSizes) {
      Owner owner(path, size);
      owner.lease(kKey, {5, 1});
      auto packer = std::async(std::launch::async, [&] {
        const auto order = await_order(owner);
        for (const Selection& chunk : order->chunks)
          order->supply({owner.cache.block(chunk.lists[0][0]), size});
        CHECK(order->await_delivery(2));
      });
      const Cache into(3, size);
      const std::vector<Plan> chunks{whole_blocks({0}, {0}, size), whole_blocks({1}, {2}, size)};
      Transfer transfer{kKey, kReceipt, chunks, true, Claimant{{'h'}, {}, 2}};
      owner.link().pull(transfer, into.regions);
      CHECK(!std::memcmp(into.block(0), owner.cache.block(5), size) && into.is_zero(1));
      CHECK(!std::memcmp(into.block(2), owner.cache.block(1), size));
    }
  }
}

TEST(an_order_that_is_stopped_fails_its_reader_and_frees_its_packer) {
  for (const DataPath path : {DataPath::Ring, DataPath::Tcp}) {
    for (const bool is_under_way : {false, true}) {
      Owner owner(path, 100'000);
      Link link = owner.link();
      const Cache into(1, 100'000);
      const Plan chunk = whole_blocks({1}, {0}, 100'000);
      Link::PackedRead read(link, kKey, {chunk});
      const auto order = await_order(owner);
      if (is_under_way) {
        order->supply({owner.cache.block(1), 100'000});
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
      order->stop(Error(Fault::Layout, "moved"));
      CHECK(!order->await_delivery(1));
      // The chunk may all be in the socket by now, but its buffer was given up before the reader took it.
      const auto fault = fault_of([&] { read.receive(chunk.destination, into.regions); });
      CHECK(fault == Fault::Layout || (is_under_way && fault == Fault::Peer));
    }
  }
}

}  // namespace ascend_kv
