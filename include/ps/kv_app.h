// Pushing and pulling key-value pairs, and serving them.
#ifndef PS_KV_APP_H_
#define PS_KV_APP_H_

#include "ps/internal/answer.h"
#include "ps/simple_app.h"
#include "pslite/aggregate.h"

#include <fstream> // programs for BytePS's fork rely on it
#include <typeinfo>

// KVServer hides two of SimpleApp's virtual functions, as in ps-lite.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"

namespace ps {

// Pushes and pulls values. Each call returns a timestamp for Wait, and any thread may make it. Keys
// may be in any order. `cmd` is passed to the server's handler, and a request with a higher
// `priority` is sent first.
template <typename Val> class KVWorker : public SimpleApp {
public:
  using SimpleApp::obj_;
  // Runs on this worker's own thread when a request has succeeded, before its Wait returns.
  using Callback = std::function<void()>;
  // For each server: whether to send to it, and what.
  using SlicedKVs = std::vector<std::pair<bool, KVPairs<Val>>>;
  using Slicer = std::function<void(const KVPairs<Val> &send, const std::vector<Range> &ranges,
                                    SlicedKVs *sliced)>;

  // The worker's requests reach the KVServers that have the same `app_id` and `instance`.
  explicit KVWorker(int app_id, int customer_id, int instance = 0)
      : SimpleApp(adapter::TranslateResourceErrors(
            [=] { return std::make_shared<Customer>(app_id, customer_id, instance); })) {}
  ~KVWorker() override {
    Close();
  }

  // These three copy what they send, and wait while 256 MiB of copies are in flight. `out` and a
  // pull's `lens` must last until the request is complete, and are sized for the answer if they are
  // empty.
  int Push(const std::vector<Key> &keys, const std::vector<Val> &vals,
           const std::vector<int> &lens = {}, int cmd = 0, const Callback &callback = nullptr,
           int priority = 0) {
    return SendCopy(PSLITE_PUSH, keys, vals, lens, adapter::Destination(), cmd, callback, priority);
  }

  int Pull(const std::vector<Key> &keys, std::vector<Val> *out, std::vector<int> *lens = nullptr,
           int cmd = 0, const Callback &callback = nullptr, int priority = 0) {
    return SendCopy(PSLITE_PULL, keys, {}, {}, adapter::Destination::Of(out, lens), cmd, callback,
                    priority);
  }

  // `lens` gives the pushed lengths, and takes the pulled ones.
  int PushPull(const std::vector<Key> &keys, const std::vector<Val> &vals, std::vector<Val> *out,
               std::vector<int> *lens = nullptr, int cmd = 0, const Callback &callback = nullptr,
               int priority = 0) {
    if (out && out->empty())
      out->resize(vals.size());
    return SendCopy(PSLITE_PUSH | PSLITE_PULL, keys, vals, lens ? *lens : std::vector<int>(),
                    adapter::Destination::Of(out, lens), cmd, callback, priority);
  }

  // These three copy nothing: leave the arrays unchanged until the request is complete.
  int ZPush(const SArray<Key> &keys, const SArray<Val> &vals, const SArray<int> &lens = {},
            int cmd = 0, const Callback &callback = nullptr, int priority = 0) {
    return Send(PSLITE_PUSH, keys, vals, lens, adapter::Destination(), cmd, callback, priority);
  }

  int ZPull(const SArray<Key> &keys, SArray<Val> *out, SArray<int> *lens = nullptr, int cmd = 0,
            const Callback &callback = nullptr, int priority = 0) {
    SArray<Val> no_values;
    if (out)
      no_values.CopyDevices(*out);
    return Send(PSLITE_PULL, keys, no_values, {}, InPlace(out, lens), cmd, callback, priority);
  }

  int ZPushPull(const SArray<Key> &keys, const SArray<Val> &vals, SArray<Val> *out,
                SArray<int> *lens = nullptr, int cmd = 0, const Callback &callback = nullptr,
                int priority = 0) {
    return Send(PSLITE_PUSH | PSLITE_PULL, keys, vals, lens ? *lens : SArray<int>(),
                InPlace(out, lens), cmd, callback, priority);
  }

  // Lets the keys that a replaced server doesn't hold read as zeros again, for all workers.
  // `server` is a rank, or -1 for all. It blocks until they have answered.
  void AcceptLoss(int server = -1) {
    const std::shared_ptr<adapter::Session> session =
        Postoffice::Get()->SessionOf(obj_->customer_id());
    const adapter::Session::NodeGuard guard(*session);
    adapter::Check(pslite_accept_loss(guard.node(), obj_->request_app(), server));
  }

  // Sets a function that divides each request among the servers, in place of placement by range.
  void set_slicer(const Slicer &slicer) {
    adapter::Require(slicer != nullptr, "set_slicer: the slicer is empty");
    slicer_.Set(slicer);
  }

private:
  static KVPairs<Val> Pairs(const SArray<Key> &keys, const SArray<Val> &vals,
                            const SArray<int> &lens, int priority) {
    KVPairs<Val> pairs;
    pairs.keys = keys;
    pairs.vals = vals;
    pairs.lens = lens;
    pairs.priority = priority;
    return pairs;
  }

  static adapter::Destination InPlace(SArray<Val> *out, SArray<int> *lens) {
    adapter::Destination to = adapter::Destination::Of(out, lens);
    to.in_place = out->ptr();
    if (lens)
      to.kept_lens = lens->ptr();
    return to;
  }

  int SendCopy(unsigned operation, const std::vector<Key> &keys, const std::vector<Val> &vals,
               const std::vector<int> &lens, adapter::Destination to, int cmd,
               const Callback &callback, int priority) {
    obj_->sent_requests->AwaitRoomForCopies();
    return Send(operation, SArray<Key>(keys), SArray<Val>(vals), SArray<int>(lens), std::move(to),
                cmd, callback, priority, keys.size() * sizeof(Key) + vals.size() * sizeof(Val));
  }

  int Send(unsigned operation, const SArray<Key> &keys, const SArray<Val> &vals,
           const SArray<int> &lens, adapter::Destination to, int cmd, const Callback &callback,
           int priority, size_t copied = 0) {
    const size_t size = keys.size() * sizeof(Key) + vals.size() * sizeof(Val) + to.size;
    const auto transfer = std::make_shared<adapter::Transfer>(
        operation, cmd, priority, sizeof(Val), &adapter::TypeName<Val>(), keys, std::move(to));
    transfer->session = Postoffice::Get()->SessionOf(obj_->customer_id());
    transfer->customer_number = transfer->session->follows_fork()
                                    ? adapter::DeviceFields::Pack(obj_->customer_id(), vals)
                                    : obj_->customer_id();
    transfer->callback = callback;
    transfer->copied = copied;
    transfer->is_small = size < adapter::BlockCache::kLarge;
    if (const std::shared_ptr<const Slicer> slicer = slicer_.Get()) {
      const std::vector<Range> &ranges = Postoffice::Get()->GetServerKeyRanges();
      SlicedKVs slices;
      (*slicer)(Pairs(keys, vals, lens, priority), ranges, &slices);
      adapter::Require(slices.size() <= ranges.size(),
                       "the slicer made more slices than there are servers");
      for (size_t server = 0; server < slices.size(); server++) {
        const KVPairs<Val> &slice = slices[server].second;
        if (slices[server].first)
          transfer->AddPart(static_cast<int>(server), slice.keys, slice.vals, slice.lens);
      }
    } else {
      transfer->AddPart(adapter::Session::kByRange, keys, vals, lens);
    }
    return adapter::Transfer::Send(transfer, *obj_);
  }

  adapter::Replaceable<Slicer> slicer_;
};

template <typename Val> struct KVServerDefaultHandle;

template <typename Val> class KVServer : public SimpleApp {
public:
  // Runs on this server's own thread, and may block. It may keep and change the request's arrays.
  // A request may come in parts: see "Answers" in docs/migrating.md.
  // If it throws, the worker's request fails with that message.
  using ReqHandle =
      std::function<void(const KVMeta &meta, const KVPairs<Val> &request, KVServer *server)>;

  // Each `instance` has its own thread and handler. A KVServer on the scheduler gets only commands,
  // whatever `is_scheduler` says.
  explicit KVServer(int app_id, bool /*is_scheduler*/ = false, int instance = 0)
      : SimpleApp(
            adapter::TranslateResourceErrors([&] { return MakeCustomer(app_id, instance, this); })),
        instance_idx_(instance) {}
  ~KVServer() override {
    Close();
  }

  // Sets the handler. Requests that arrive earlier wait for it.
  void set_request_handle(const ReqHandle &handle) {
    adapter::Require(handle != nullptr, "set_request_handle: the handle is empty");
    obj_->task_queue->Start();
    obj_->always_gives_lens = IsDefault(handle);
    handle_.Set(handle);
    adapter::CustomerRegistry::Get().Open(obj_, adapter::CustomerRegistry::kRequests);
  }

  // Answers a request, once: in the handler, or later from any thread. The answer is copied, so the
  // program may change its arrays as soon as this returns. The exceptions are values on a GPU, and
  // in memory from Van::PinMemory.
  void Response(const KVMeta &meta, const KVPairs<Val> &answer = KVPairs<Val>()) {
    Respond(meta, answer, false);
  }

  // Like Response, but it empties `answer`. If no other SArray shares the values, they are sent
  // without a copy, so do not keep a raw pointer to them.
  void ZResponse(const KVMeta &meta, KVPairs<Val> *answer) {
    adapter::Require(answer != nullptr, "ZResponse: the answer is null");
    const KVPairs<Val> taken = *answer;
    *answer = KVPairs<Val>();
    const std::shared_ptr<Val> &values = taken.vals.ptr();
    Respond(meta, taken,
            values.use_count() == 1 && std::get_deleter<adapter::DeleteArray<Val>>(values));
  }

  // From BytePS's fork. That worker's pushes whose first key is keys[0] now arrive in `vals`, which
  // may be on a GPU. Its elements must stay valid until Finalize has returned.
  void RegisterRecvBufferWithRank(int worker_rank, const SArray<Key> &keys, const SArray<Val> &vals,
                                  const SArray<int> & /*lens*/ = {}, int /*cmd*/ = 0) {
    const std::shared_ptr<adapter::Session> session =
        Postoffice::Get()->SessionOf(obj_->customer_id());
    adapter::Require((session->roles() & kServerGroup) != 0,
                     "RegisterRecvBuffer: this node is no server");
    adapter::Require(worker_rank >= 0 && worker_rank < session->count(PSLITE_WORKER),
                     "RegisterRecvBuffer: the job has no such worker");
    adapter::Require(!keys.empty(), "RegisterRecvBuffer: `keys` is empty");
    obj_->recv_buffers.Set(session, worker_rank, keys[0], SArray<char>(vals));
  }

  // The same, for the id of a worker's instance.
  void RegisterRecvBuffer(int worker_id, const SArray<Key> &keys, const SArray<Val> &vals,
                          const SArray<int> &lens = {}, int cmd = 0) {
    const bool is_worker = worker_id > adapter::kFirstID && worker_id % 2;
    RegisterRecvBufferWithRank(is_worker ? Postoffice::Get()->InstanceIDtoGroupRank(worker_id) : -1,
                               keys, vals, lens, cmd);
  }

  // Whether this server replaces one whose values are lost, and nobody has accepted that.
  bool has_lost_values() const {
    return !accepts_loss_ && Postoffice::Get()->is_recovery();
  }
  void AcceptLoss() {
    accepts_loss_ = true;
  }

  const int instance_idx_;

private:
  // Returns whether `handle` is a KVServerDefaultHandle. That handler is never called for one key
  // at a time, so that it can refuse a request as a whole.
  static bool IsDefault(const ReqHandle &handle) {
#ifdef __GXX_RTTI
    using Default = KVServerDefaultHandle<Val>;
    return handle.target_type() == typeid(Default) ||
           handle.target_type() == typeid(std::reference_wrapper<Default>);
#else
    (void)handle;
    return false;
#endif
  }

  void Respond(const KVMeta &meta, const KVPairs<Val> &answer, bool is_private) {
    adapter::ReceivedRequest received;
    if (obj_->unanswered.Take(meta, false, answer.keys, &received))
      adapter::Answer(obj_, received, adapter::Cast<char>(answer), is_private);
  }

  static std::shared_ptr<Customer> MakeCustomer(int app_id, int instance, KVServer *server) {
    auto customer = std::make_shared<Customer>(app_id, app_id, instance);
    customer->element_size = sizeof(Val);
    customer->type_name = adapter::TypeName<Val>();
    customer->on_request = [server](const KVMeta &meta, const KVPairs<char> &request) {
      (*server->handle_.Get())(meta, adapter::Cast<Val>(request), server);
    };
    return customer;
  }

  adapter::Replaceable<ReqHandle> handle_;
  std::atomic<bool> accepts_loss_{false};
};

// A handler that stores one number for each key. The number starts at zero, and pushes add to it.
// On a server that replaces a lost one, a request for a key that is not stored fails, until a push
// with PSLITE_COMMAND_RESTORE sets the key or the loss is accepted. A request that fails changes
// nothing.
template <typename Val> struct KVServerDefaultHandle {
  void operator()(const KVMeta &meta, const KVPairs<Val> &request, KVServer<Val> *server) {
    if (meta.cmd == PSLITE_COMMAND_ACCEPT_LOSS && meta.push && !meta.pull && request.vals.empty()) {
      server->AcceptLoss();
      return server->Response(meta);
    }
    const size_t count = request.keys.size();
    const auto is_one = [](int length) { return length == 1; };
    adapter::Require(!meta.push || (request.vals.size() == count &&
                                    std::all_of(request.lens.begin(), request.lens.end(), is_one)),
                     "KVServerDefaultHandle takes one value for each key");
    const bool restores = meta.push && meta.cmd == PSLITE_COMMAND_RESTORE;
    if (!restores && server->has_lost_values())
      RequireHeld(request.keys);
    KVPairs<Val> answer;
    answer.vals.resize(meta.pull ? count : 0);
    answer.lens.resize(meta.pull ? count : 0, 1);
    if (meta.push)
      Apply(request, restores, &answer.vals);
    else
      Read(request.keys, &answer.vals);
    server->ZResponse(meta, &answer);
  }

  std::unordered_map<Key, Val> store;

private:
  void RequireHeld(const SArray<Key> &keys) const {
    for (const Key key : keys)
      if (!store.count(key))
        throw Failure(PSLITE_VALUES_LOST,
                      "this server replaces one that was lost, and doesn't hold key " +
                          std::to_string(key) +
                          ". Push its value with the command PSLITE_COMMAND_RESTORE, or call "
                          "KVWorker::AcceptLoss to let it start from zero");
  }

  void Read(const SArray<Key> &keys, SArray<Val> *values) const {
    for (size_t i = 0; i < values->size(); i++) {
      const auto found = store.find(keys[i]);
      if (found != store.end())
        (*values)[i] = found->second;
    }
  }

  // Creates every key's entry before it changes any value, because creating an entry may run out of
  // memory.
  void Apply(const KVPairs<Val> &request, bool restores, SArray<Val> *results) {
    std::vector<std::pair<Val *, bool>> entries; // each value, and whether it is new
    entries.reserve(request.keys.size());
    try {
      for (const Key key : request.keys) {
        const size_t before = store.size();
        Val *value = &store[key];
        entries.emplace_back(value, store.size() != before);
      }
    } catch (...) {
      for (size_t i = 0; i < entries.size(); i++)
        if (entries[i].second)
          store.erase(request.keys[i]);
      throw;
    }
    for (size_t i = 0; i < entries.size(); i++) {
      Val &value = *entries[i].first;
      if (restores)
        value = request.vals[i];
      else
        value += request.vals[i];
      if (!results->empty())
        (*results)[i] = value;
    }
  }
};

} // namespace ps

#pragma GCC diagnostic pop

#endif
