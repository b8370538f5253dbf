// The module, its errors, and the binding of memory and plans.
#include "module.h"

#include <unordered_map>

#include "allocation.h"
#include "copy.h"
#include "shared_memory.h"

namespace ascend_kv {
namespace {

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

// The class of ascend_kv.errors for each Fault, in the order of their numbers.
constexpr const char* kErrorClasses[] = {"BlockError",    "LeaseError",  "ProtocolError", "PeerError",
                                         "DeadlineError", "ClosedError", "CapacityError", "LayoutError"};

void translate(std::exception_ptr thrown) {
  const auto raise = [](Fault fault, const char* text) {
    const char* name = kErrorClasses[static_cast<uint32_t>(fault) - 1];
    PyErr_SetString(py::module_::import("ascend_kv.errors").attr(name).ptr(), text);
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

}  // namespace

// A negative id becomes a huge one, which measure() refuses.
BlockList to_list(const IdArray& ids) { return BlockList(ids.data(), ids.data() + ids.size()); }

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

Error to_error(const py::handle& error) {
  const auto errors = py::module_::import("ascend_kv.errors");
  const auto is_of = [&](const char* name) { return py::isinstance(error, errors.attr(name)); };
  const auto found = std::find_if(std::begin(kErrorClasses), std::end(kErrorClasses), is_of);
  const auto number = found - std::begin(kErrorClasses) + 1;
  return Error(found == std::end(kErrorClasses) ? Fault::Peer : static_cast<Fault>(number), py::str(error));
}

}  // namespace ascend_kv

PYBIND11_MODULE(_native, module) {
  pybind11::register_local_exception_translator(ascend_kv::translate);
  ascend_kv::bind_memory(module);
  ascend_kv::bind_owner(module);
  ascend_kv::bind_reader(module);
}
