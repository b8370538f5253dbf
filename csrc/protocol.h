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
  // A store announces whether it takes the following kinds.
  Claim,    // a Claimant comes before the words, whose block ids are positions in the lease. The selected
            // bytes follow the reply, or the lease's block ids if the selection has no slice
  Confirm,  // the lease's receipt follows the reply
  Release,  // likewise, and ends the connection's claim
  Pack,     // the words are chunks: selections, each after its length. After the reply each chunk comes as a
            // reply and its bytes, and the reader acknowledges it with a byte. One more reply ends it
};

// Who claims a lease, and how many blocks they expect it to have. Zeros pad the texts.
struct Claimant {
  std::array<char, 32> holder;
  std::array<char, 96> name;
  uint64_t blocks;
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
void send_claim(Socket& socket, const Key& key, const Claimant& claimant, uint64_t size,
                const Selection& selection, StallGuard& guard);
void send_order(Socket& socket, const Key& key, const std::vector<Plan>& chunks, StallGuard& guard);
void receive_reply(Socket& socket, StallGuard& guard);

// A request is received in two steps, so that the server allocates a selection only for a known key.
Request receive_request(Socket& socket, StallGuard& guard);
Selection receive_selection(Socket& socket, const Request& request, StallGuard& guard);
Claimant receive_claimant(Socket& socket, StallGuard& guard);
std::vector<Selection> receive_chunks(Socket& socket, const Request& request, StallGuard& guard);

// Returns a peer's text up to its first zero, with a question mark for each byte that is not printable.
std::string text_of(const char* data, size_t size);
template <size_t Size>
std::string text_of(const std::array<char, Size>& padded) {
  return text_of(padded.data(), Size);
}

// Returns the header of a successful reply. The caller sends it together with the data that follows.
Batch ok_reply();
void send_error_reply(Socket& socket, const Error& error, StallGuard& guard);

}  // namespace ascend_kv
