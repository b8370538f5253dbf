// The messages on a data connection. Integers are little-endian on every supported CPU.
#pragma once

#include <array>

#include "socket.h"

namespace ascend_kv {

// Identifies one lease. A server serves only the keys in its AccessTable.
using Key = std::array<char, 16>;

enum class RequestKind : uint32_t {
  ReadBySocket = 1,  // the bytes follow the reply
  ReadByRing,        // the bytes go through the ring, whose file follows the first such reply
  Map,               // a file count, a placement for each region and the files follow the reply
};

// A request's header. `words` 64-bit words follow: the number of block lists, each list after its length,
// then the slices.
struct Request {
  std::array<char, 4> magic;
  RequestKind kind;
  Key key;
  Range range;
  uint64_t words;
};

// A region's location among the shared-memory files of a Map reply. kPrivate means that it is in none.
struct Placement {
  static constexpr uint64_t kPrivate = ~uint64_t{0};

  uint64_t file, offset;
};

// Sends a request and waits for the reply's header. Throws the server's error if there is one.
void send_request(Socket& socket, RequestKind kind, const Key& key, Range range, const Selection& selection,
                  StallGuard& guard);

// A request is received in two steps, so that the server allocates a selection only for a known key.
Request receive_request(Socket& socket, StallGuard& guard);
Selection receive_selection(Socket& socket, const Request& request, StallGuard& guard);

// Returns the header of a successful reply. The caller sends it together with the data that follows.
Batch ok_reply();
void send_error_reply(Socket& socket, const Error& error, StallGuard& guard);

}  // namespace ascend_kv
