#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace ascend_kv {

// The kind of an Error. Each becomes one class of ascend_kv.errors. The numbers are sent in replies, so they
// must not change.
enum class Fault : uint32_t { Block = 1, Lease, Protocol, Peer, Deadline, Closed, Capacity, Layout };

// The exception that the native code throws. The binding translates it for Python.
struct Error : std::runtime_error {
  Error(Fault kind, const std::string& message) : std::runtime_error(message), fault(kind) {}
  Fault fault;
};

[[noreturn]] inline void throw_errno(Fault fault, const char* action) {
  const std::string cause = std::system_category().message(errno);
  throw Error(fault, action + (": " + cause));
}

}  // namespace ascend_kv
