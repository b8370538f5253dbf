// The rules by which a lease ends. It is a state machine with no thread or clock: callers give the time.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

namespace ascend_kv {

enum class Ending { Released, Expired, Revoked };

// The live leases of one lease server. Python and the data connections' threads both drive it.
//
// A lease ends exactly once and never comes back, so one that is live now has been live all along. Methods
// that need a live lease throw the cause of its end.
class LeaseTable {
 public:
  using Id = std::string;

  static constexpr size_t kMaxHolders = 1024;

  // One claim. `name` is what operators know its reader by.
  struct Holder {
    std::string name;
    double since, until;
  };

  // What operators see of a process that has claimed leases.
  struct Reader {
    uint64_t claims;
    double last;
  };

  // A claim lasts `term_s` from each renewal, and up to `cap_s` from the lease's opening.
  LeaseTable(double term_s, double cap_s) : term_s_(term_s), cap_s_(cap_s) {}

  // If it `outlives_claims`, it lasts its first term even if a claim lapses. If `exclusive`, it has one
  // holder at a time.
  void open(const Id& id, double first_term_s, bool outlives_claims, bool exclusive, double now);
  bool is_live(const Id& id, double now);
  void confirm(const Id& id, double now);
  void claim(const Id& id, const Id& holder, const std::string& name, double now);
  // Gives `holder` another term. Returns whether it still held the lease.
  bool renew(const Id& id, const Id& holder, double now);
  // Lets go for good; the lease ends with its last holder. It throws unless the lease was live when `holder`
  // first asked, so a repeated request gets the same answer.
  void release(const Id& id, const Id& holder, double now);
  // Lets go as if `holder` had never claimed, but leaves at least a term to try the ticket again. A lease
  // that outlives claims keeps the end of its first term instead.
  void abandon(const Id& id, const Id& holder, double now);
  // Ends a lease that nobody holds.
  void discard(const Id& id, double now);
  void revoke(const Id& id, double now);
  void expire(double now);

  // Notes that the owner waits for this lease's end. Returns whether it is still live.
  bool watch(const Id& id, double now);
  // Whether a watched lease has ended since take_endings(), so that the owner should be woken.
  bool has_awaited_endings();
  // Returns the endings since the last call. The owner reuses a lease's blocks only after it has heard.
  std::vector<std::pair<Id, Ending>> take_endings();

  double deadline(const Id& id, double now);
  std::map<Id, Holder> holders(const Id& id, double now);
  std::unordered_map<std::string, Reader> readers();

 private:
  using Schedule = std::set<std::pair<double, Id>>;

  // One live lease.
  struct Lease {
    double unclaimed_until, at_the_latest;
    bool outlives_claims, exclusive;
    std::map<Id, Holder> holders;
    std::vector<Id> releasers;
    Schedule::iterator due;  // never after its deadline
    bool is_watched = false;

    double deadline() const;
  };

  // How a lease ended, for those who ask later.
  struct Ended {
    Ending ending;
    std::vector<Id> releasers;
  };

  Lease* find(const Id& id, double now);
  Lease& require(const Id& id, double now);
  void let_go(const Id& id, Lease& lease, const Id& holder);
  void reschedule(Lease& lease);
  void end(const Id& id, Ending ending);
  void count_claim(const std::string& name, double now);

  const double term_s_, cap_s_;
  std::mutex mutex_;
  std::unordered_map<Id, Lease> live_;
  Schedule due_;
  std::unordered_map<Id, Ended> ended_;
  std::deque<Id> ended_in_order_;
  std::vector<std::pair<Id, Ending>> unannounced_;
  bool has_awaited_endings_ = false;
  std::unordered_map<std::string, Reader> readers_;
};

}  // namespace ascend_kv
