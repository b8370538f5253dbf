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

// Followed by `words` 64-bit words: the number of lists, each list after its length, then the strips.
struct Request {
  std::array<char, 4> magic;
  Verb verb;
  Key key;
  Range range;
  uint64_t words;
};

// Where a region lies among the files that follow.
struct Placement {
  static constexpr uint64_t kPrivate = ~uint64_t{0};

  uint64_t file, offset;
};

// Sends a request and waits for consent. Throws the server's error if it refused.
void ask(Socket& socket, Verb verb, const Key& key, Range range, const Selection& selection,
         Patience& patience);

// In two steps, so that only a reader whose key is known can make the server hold a selection.
Request receive_request(Socket& socket, Patience& patience);
Selection receive_selection(Socket& socket, const Request& request, Patience& patience);

// The reply that lets a request go on, for the caller to send with whatever follows it.
Batch consent();
void send_refusal(Socket& socket, const Error& error, Patience& patience);

}  // namespace ascend_kv
