// What a reader and a server say on a data connection. Integers are little-endian on every supported CPU.
#pragma once

#include <array>

#include "socket.h"

namespace ascend_kv {

// Stands for one lease. A server answers only for keys that it has admitted.
using Key = std::array<char, 16>;

enum class Verb : uint32_t {
  ReadBySocket = 1,  // the bytes follow the reply
  ReadByRing,        // the bytes go through the ring, whose file follows the first such reply
  Map,               // a file count, a placement for each region and the files follow the reply
};

struct Request {
  Verb verb;
  Key key;
  Range range;
  Selection selection;
};

// Where a region lies among the files that follow.
struct Placement {
  static constexpr uint64_t kPrivate = ~uint64_t{0};

  uint64_t file, offset;
};

void send_request(Socket& socket, Verb verb, const Key& key, Range range, const Selection& selection,
                  Patience& patience);
Request receive_request(Socket& socket, Patience& patience);

// The reply that lets a request go on, for the caller to send with whatever follows it.
Batch consent();
void send_refusal(Socket& socket, const Error& error, Patience& patience);
// Throws the server's error if it refused.
void receive_consent(Socket& socket, Patience& patience);

}  // namespace ascend_kv
