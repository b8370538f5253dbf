// The binding of the owner's side: the lease table, the server and its orders.
#include <fcntl.h>

#include "module.h"
#include "server.h"

namespace ascend_kv {
namespace {

void bind_lease_table(py::module_& module) {
  py::class_<LeaseTable::Holder>(module, "Holder")
      .def_readonly("name", &LeaseTable::Holder::name)
      .def_readonly("since", &LeaseTable::Holder::since);
  py::class_<LeaseTable::Reader>(module, "Reader")
      .def_readonly("claims", &LeaseTable::Reader::claims)
      .def_readonly("last", &LeaseTable::Reader::last);
  py::class_<LeaseTable, std::shared_ptr<LeaseTable>>(module, "LeaseTable")
      .def(py::init<double, double>())
      .def("open", &LeaseTable::open)
      .def("is_live", &LeaseTable::is_live)
      .def("watch", &LeaseTable::watch)
      .def("confirm", &LeaseTable::confirm)
      .def("claim", &LeaseTable::claim)
      .def("renew", &LeaseTable::renew)
      .def("release", &LeaseTable::release)
      .def("abandon", &LeaseTable::abandon)
      .def("discard", &LeaseTable::discard)
      .def("revoke", &LeaseTable::revoke)
      .def("expire", &LeaseTable::expire)
      .def("deadline", &LeaseTable::deadline)
      .def("holders", &LeaseTable::holders)
      .def("readers", &LeaseTable::readers)
      .def("take_endings", [](LeaseTable& table) {
        constexpr const char* kNames[] = {"released", "expired", "revoked"};
        py::list endings;
        for (const auto& [id, ending] : table.take_endings()) {
          endings.append(py::make_tuple(id, kNames[static_cast<size_t>(ending)]));
        }
        return endings;
      });
}

// Returns a row for each slice, with the fields of ascend_kv.core.packed.Gather.
py::list gathers_of(const Selection& chunk) {
  std::vector<py::bytes> lists;
  for (const BlockList& list : chunk.lists) {
    lists.emplace_back(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(uint64_t));
  }
  py::list rows;
  for (const Slice& s : chunk.slices) {
    rows.append(py::make_tuple(s.region, lists[s.list], s.offset, s.length, s.repeat, s.stride));
  }
  return rows;
}

void bind_order(py::module_& module) {
  py::class_<Order, std::shared_ptr<Order>>(module, "Order")
      .def_property_readonly("key",
                             [](const Order& order) { return py::bytes(order.key.data(), sizeof(Key)); })
      .def("__len__", [](const Order& order) { return order.chunks.size(); })
      .def("gathers", [](const Order& order, size_t index) { return gathers_of(order.chunks.at(index)); })
      .def("supply", [](Order& order, uint64_t address,
                        uint64_t size) { order.supply({reinterpret_cast<std::byte*>(address), size}); })
      .def("await_delivery",
           [](Order& order, size_t count) {
             // Beside a busy thread, getting the GIL back would take longer than a chunk does.
             if (order.has_delivered(count)) return true;
             const py::gil_scoped_release unlocked;
             return order.await_delivery(count);
           })
      .def("stop", [](Order& order, const py::handle& error) { order.stop(to_error(error)); });
}

// Deletes a Server, except in a forked child, where its threads do not exist and cannot be joined.
struct DeleteUnlessInherited {
  void operator()(Server* server) const {
    if (!server->is_inherited()) delete server;
  }
};

void grant_access(Server& server, const std::string& key, const std::map<uint64_t, IdArray>& groups,
                  const std::optional<std::string>& receipt, std::shared_ptr<LeaseTable> leases,
                  LeaseTable::Id lease_id) {
  std::map<uint64_t, BlockList> blocks;
  for (const auto& [group, ids] : groups) blocks[group] = to_list(ids);
  const std::optional<Key> confirmation = receipt ? std::optional(to_key(*receipt)) : std::nullopt;
  server.access_table().grant_access(to_key(key), std::move(blocks), confirmation, std::move(leases),
                                     std::move(lease_id));
}

void bind_server(py::module_& module) {
  py::class_<Server, std::unique_ptr<Server, DeleteUnlessInherited>>(module, "Server")
      .def(py::init([](const RegionTable& table, std::vector<uint64_t> groups,
                       const std::vector<int>& listeners, double stall_s) {
        std::vector<Fd> owned;
        for (const int listener : listeners) {
          if (!owned.emplace_back(fcntl(listener, F_DUPFD_CLOEXEC, 0)))
            throw_errno(Fault::Capacity, "cannot listen");
        }
        return new Server(table.regions, std::move(groups), std::move(owned), stall_s);
      }))
      .def("grant_access", &grant_access, py::arg("key"), py::arg("blocks_by_group"),
           py::arg("receipt") = py::none(), py::arg("leases") = py::none(), py::arg("lease_id") = "")
      .def("revoke_access",
           [](Server& server, const std::string& key) { server.access_table().revoke_access(to_key(key)); })
      .def_property_readonly("events", [](Server& server) { return server.responder().events().get(); })
      .def("take_orders", [](Server& server) { return server.responder().take_orders(); })
      .def("drop_idle", &Server::drop_idle)
      .def("close", &Server::close, WithoutGil());
}

}  // namespace

void bind_owner(py::module_& module) {
  bind_lease_table(module);
  bind_order(module);
  bind_server(module);
}

}  // namespace ascend_kv
