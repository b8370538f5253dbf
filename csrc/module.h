// The Python binding, whose stub is memory/_native.pyi. Only the files named module* handle Python objects.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "protocol.h"

namespace ascend_kv {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;
using IdArray = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

// A store's regions. It is opaque to Python, so that they are converted once and not on each read.
struct RegionTable {
  Regions regions;
};

BlockList to_list(const IdArray& ids);
Plan to_plan(const std::vector<py::tuple>& copies);
Key to_key(const std::string& bytes);
Error to_error(const py::handle& error);

void bind_owner(py::module_& module);
void bind_reader(py::module_& module);

}  // namespace ascend_kv
