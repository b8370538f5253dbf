#include "protocol.h"

#include <algorithm>
#include <cstring>

namespace ascend_kv {
namespace {

constexpr std::array<char, 4> kMagic{'A', 'K', 'V', '1'};  // the digit is the version
constexpr uint64_t kMaxWords = 8 << 20;                    // 64 MiB of block ids
constexpr uint64_t kWordsAtOnce = 1 << 16;
constexpr uint32_t kMaxErrorBytes = 1024;
constexpr uint64_t kSliceWords = sizeof(Slice) / sizeof(uint64_t);

// The start of every reply. The error's text follows, unless `fault` is 0.
struct ReplyHeader {
  uint32_t fault, text_bytes;
};

using Words = std::vector<uint64_t>;

// Takes words from the front of a request's body.
struct WordReader {
  const uint64_t* take(uint64_t count) {
    if (count > static_cast<uint64_t>(end - next)) throw Error(Fault::Protocol, "the request is cut short");
    return std::exchange(next, next + count);
  }

  const uint64_t *next, *end;
};

Words encode(const Selection& selection) {
  Words words{selection.lists.size()};
  for (const BlockList& list : selection.lists) {
    words.push_back(list.size());
    words.insert(words.end(), list.begin(), list.end());
  }
  for (const Slice& s : selection.slices) {
    words.insert(words.end(), {s.region, s.list, s.offset, s.length, s.repeat, s.stride});
  }
  return words;
}

Selection decode(WordReader words) {
  Selection selection;
  for (uint64_t lists = *words.take(1); lists; --lists) {
    const uint64_t count = *words.take(1);
    const uint64_t* ids = words.take(count);
    selection.lists.emplace_back(ids, ids + count);
  }
  while (words.next != words.end) {
    const uint64_t* s = words.take(kSliceWords);
    if (s[1] >= selection.lists.size()) {
      throw Error(Fault::Block, "the plan names a cache or a block list that does not exist");
    }
    selection.slices.push_back({s[0], s[1], s[2], s[3], s[4], s[5]});
  }
  return selection;
}

void check_size(uint64_t words) {
  if (words <= kMaxWords) return;
  throw Error(Fault::Capacity, "a plan of " + std::to_string(words) + " block ids is over the limit of " +
                                   std::to_string(kMaxWords));
}

void check_version(const std::array<char, 4>& magic) {
  if (magic == kMagic) return;
  if (!std::equal(kMagic.begin(), kMagic.end() - 1, magic.begin())) {
    throw Error(Fault::Protocol, "this is not the data protocol");
  }
  throw Error(Fault::Protocol, std::string("one side speaks data protocol version ") + magic.back() +
                                   ", the other " + kMagic.back());
}

// Sends a request, with the claimant if there is one, and waits for the reply's header.
void ask(Socket& socket, RequestKind kind, const Key& key, Range range, const Claimant* claimant,
         const Words& words, StallGuard& guard) {
  check_size(words.size());
  const Request request{kMagic, kind, key, range, words.size()};
  Batch batch(&request, sizeof request);
  if (claimant) batch.add(claimant, sizeof *claimant);
  batch.add(words.data(), words.size() * sizeof(uint64_t));
  try {
    socket.send(std::move(batch), guard);
  } catch (const Error& error) {
    // The server may have sent an error and closed before it had the whole request. Prefer that error.
    if (error.fault == Fault::Peer) receive_reply(socket, guard);
    throw;
  }
  receive_reply(socket, guard);
}

Words receive_words(Socket& socket, const Request& request, StallGuard& guard) {
  // The buffer grows as words arrive, so that a header alone cannot make us allocate much memory.
  Words words;
  while (words.size() < request.words) {
    const uint64_t had = words.size(), more = std::min(request.words - had, kWordsAtOnce);
    words.resize(had + more);
    socket.receive(&words[had], more * sizeof(uint64_t), guard);
  }
  return words;
}

}  // namespace

void send_request(Socket& socket, RequestKind kind, const Key& key, Range range, const Selection& selection,
                  StallGuard& guard) {
  ask(socket, kind, key, range, nullptr, encode(selection), guard);
}

void send_claim(Socket& socket, const Key& key, const Claimant& claimant, uint64_t size,
                const Selection& selection, StallGuard& guard) {
  ask(socket, RequestKind::Claim, key, {0, size}, &claimant, encode(selection), guard);
}

void send_order(Socket& socket, const Key& key, const std::vector<Plan>& chunks, StallGuard& guard) {
  Words words;
  for (const Plan& chunk : chunks) {
    const Words one = encode(chunk.source);
    words.push_back(one.size());
    words.insert(words.end(), one.begin(), one.end());
  }
  ask(socket, RequestKind::Pack, key, {0, 0}, nullptr, words, guard);
}

void receive_reply(Socket& socket, StallGuard& guard) {
  ReplyHeader header;
  socket.receive(&header, sizeof header, guard);
  if (header.fault == 0) return;
  if (header.fault > static_cast<uint32_t>(Fault::Layout) || header.text_bytes > kMaxErrorBytes) {
    throw Error(Fault::Protocol, "the peer's reply is not in the data protocol");
  }
  std::string text(header.text_bytes, ' ');
  socket.receive(text.data(), text.size(), guard);
  throw Error(static_cast<Fault>(header.fault), text_of(text.data(), text.size()));
}

Request receive_request(Socket& socket, StallGuard& guard) {
  Request request;
  socket.receive(&request, sizeof request, guard);
  check_version(request.magic);
  check_size(request.words);
  return request;
}

Selection receive_selection(Socket& socket, const Request& request, StallGuard& guard) {
  const Words words = receive_words(socket, request, guard);
  return decode({words.data(), words.data() + words.size()});
}

Claimant receive_claimant(Socket& socket, StallGuard& guard) {
  Claimant claimant;
  socket.receive(&claimant, sizeof claimant, guard);
  return claimant;
}

std::vector<Selection> receive_chunks(Socket& socket, const Request& request, StallGuard& guard) {
  const Words words = receive_words(socket, request, guard);
  std::vector<Selection> chunks;
  for (WordReader rest{words.data(), words.data() + words.size()}; rest.next != rest.end;) {
    const uint64_t count = *rest.take(1);
    const uint64_t* first = rest.take(count);
    chunks.push_back(decode({first, first + count}));
  }
  return chunks;
}

std::string text_of(const char* data, size_t size) {
  std::string text(data, strnlen(data, size));
  std::replace_if(text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

Batch ok_reply() {
  static constexpr ReplyHeader kOk{0, 0};
  return Batch(&kOk, sizeof kOk);
}

void send_error_reply(Socket& socket, const Error& error, StallGuard& guard) {
  const ReplyHeader header{static_cast<uint32_t>(error.fault),
                           static_cast<uint32_t>(strnlen(error.what(), kMaxErrorBytes))};
  Batch batch(&header, sizeof header);
  batch.add(error.what(), header.text_bytes);
  socket.send(std::move(batch), guard);
}

}  // namespace ascend_kv
