// The Python binding, and the only file that handles Python objects. Its stub is memory/_native.pyi.
#include <fcntl.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <unordered_map>

#include "allocation.h"
#include "copy.h"
#include "link.h"
#include "server.h"

namespace py = pybind11;

namespace ascend_kv {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;
using IdArray = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

// A store's regions. It is opaque to Python, so that they are converted once and not on each read.
struct RegionTable {
  Regions regions;
};

RegionTable to_table(const std::vector<std::array<uint64_t, 4>>& rows) {
  RegionTable table;
  for (const auto& [address, blocks, block_bytes, block_stride] : rows) {
    uint64_t extent;
    if (block_bytes > block_stride || __builtin_mul_overflow(blocks, block_stride, &extent)) {
      throw Error(Fault::Block, "a cache's blocks overlap or overflow the address space");
    }
    table.regions.push_back({reinterpret_cast<std::byte*>(address), blocks, block_bytes, block_stride});
  }
  return table;
}

// A negative id becomes a huge one, which measure() refuses.
BlockList to_list(const IdArray& ids) { return BlockList(ids.data(), ids.data() + ids.size()); }

// Collects one side of a plan, converting each distinct array once.
class SelectionBuilder {
 public:
  void add(py::handle blocks, Slice slice) {
    const auto [entry, is_new] = list_of_.emplace(blocks.ptr(), selection.lists.size());
    if (is_new) selection.lists.push_back(to_list(blocks.cast<IdArray>()));
    slice.list = entry->second;
    selection.slices.push_back(slice);
  }

  Selection selection;

 private:
  std::unordered_map<PyObject*, uint64_t> list_of_;
};

// The fields of ascend_kv.memory.plan.Copy, in order.
enum Field {
  SrcRegion,
  DstRegion,
  SrcBlocks,
  DstBlocks,
  Length,
  SrcOffset,
  DstOffset,
  Repeat,
  SrcStride,
  DstStride
};

Plan to_plan(const std::vector<py::tuple>& copies) {
  SelectionBuilder source, destination;
  for (const py::tuple& copy : copies) {
    const auto number = [&](Field field) { return copy[field].cast<uint64_t>(); };
    const uint64_t length = number(Length), repeat = number(Repeat);
    source.add(copy[SrcBlocks], {number(SrcRegion), 0, number(SrcOffset), length, repeat, number(SrcStride)});
    destination.add(copy[DstBlocks],
                    {number(DstRegion), 0, number(DstOffset), length, repeat, number(DstStride)});
  }
  return {std::move(source.selection), std::move(destination.selection)};
}

Key to_key(const std::string& bytes) {
  Key key{};
  if (bytes.size() != key.size()) throw py::value_error("a key has 16 bytes");
  bytes.copy(key.data(), key.size());
  return key;
}

const char* class_name(Fault fault) {
  switch (fault) {
    case Fault::Block:
      return "BlockError";
    case Fault::Lease:
      return "LeaseError";
    case Fault::Protocol:
      return "ProtocolError";
    case Fault::Peer:
      return "PeerError";
    case Fault::Deadline:
      return "DeadlineError";
    case Fault::Closed:
      return "ClosedError";
    case Fault::Capacity:
      return "CapacityError";
  }
  return "KVError";
}

void translate(std::exception_ptr thrown) {
  const auto raise = [](Fault fault, const char* text) {
    PyErr_SetString(py::module_::import("ascend_kv.errors").attr(class_name(fault)).ptr(), text);
  };
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error.fault, error.what());
  } catch (const std::system_error& error) {  // no thread could be started
    raise(Fault::Capacity, error.what());
  } catch (const std::bad_alloc&) {
    raise(Fault::Capacity, "this process is out of memory");
  }
}

void bind_memory(py::module_& module) {
  py::class_<RegionTable>(module, "Regions").def(py::init(&to_table));

  py::class_<SharedMemory, std::shared_ptr<SharedMemory>>(module, "SharedMemory", py::buffer_protocol())
      .def(py::init([](uint64_t size) { return SharedMemory::create(size, Access::ReadOnly); }))
      .def_buffer([](const SharedMemory& memory) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(memory.data()),
                               static_cast<py::ssize_t>(memory.size()));
      });

  py::class_<Allocation>(module, "Allocation", py::buffer_protocol())
      .def_static("of", &Allocation::of)
      .def_buffer([](const Allocation& allocation) {
        return py::buffer_info(allocation.data, static_cast<py::ssize_t>(allocation.size));
      });

  module.def(
      "read_mapped",
      [](uint64_t from, uint64_t to, uint64_t size) {
        return read_mapped({reinterpret_cast<std::byte*>(from), size}, reinterpret_cast<std::byte*>(to));
      },
      WithoutGil());
  module.def("measure",
             [](const std::vector<py::tuple>& copies, const RegionTable& from, const RegionTable& to) {
               return measure(to_plan(copies), from.regions, to.regions);
             });
  module.def("copy", [](const std::vector<py::tuple>& copies, const RegionTable& from, const RegionTable& to,
                        unsigned threads) {
    const Plan plan = to_plan(copies);
    const std::atomic<bool> never{false};
    const py::gil_scoped_release unlocked;
    copy(plan, from.regions, to.regions, threads, never);
  });
}

// Deletes a Server, except in a forked child, where its threads do not exist and cannot be joined.
struct DeleteUnlessInherited {
  void operator()(Server* server) const {
    if (!server->is_inherited()) delete server;
  }
};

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
      .def("grant_access",
           [](Server& server, const std::string& key, const std::map<uint64_t, IdArray>& groups) {
             std::map<uint64_t, BlockList> blocks;
             for (const auto& [group, ids] : groups) blocks[group] = to_list(ids);
             server.access_table().grant_access(to_key(key), std::move(blocks));
           })
      .def("revoke_access",
           [](Server& server, const std::string& key) { server.access_table().revoke_access(to_key(key)); })
      .def("drop_idle", &Server::drop_idle)
      .def("close", &Server::close, WithoutGil());
}

void bind_link(py::module_& module) {
  py::class_<Link>(module, "Link")
      .def(py::init([](std::string host, uint16_t port, const RegionTable& remote, unsigned threads,
                       double stall_s, bool on_this_host) {
        return std::make_unique<Link>(std::move(host), port, remote.regions, threads, stall_s, on_this_host);
      }))
      .def("read",
           [](Link& link, const std::string& key, const std::vector<py::tuple>& copies,
              const RegionTable& into) {
             const Plan plan = to_plan(copies);
             const Key lease = to_key(key);
             const py::gil_scoped_release unlocked;
             link.read(lease, plan, into.regions);
           })
      .def("alive", &Link::alive)
      .def("drop_idle", &Link::drop_idle)
      .def("close", &Link::close, WithoutGil());
}

}  // namespace
}  // namespace ascend_kv

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(ascend_kv::translate);
  ascend_kv::bind_memory(module);
  ascend_kv::bind_server(module);
  ascend_kv::bind_link(module);
}
