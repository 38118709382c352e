// Arrays in the memory of the mock of CUDA, which faults when the host touches it.
#include "scenario.h"

#include <dlfcn.h>

using Array = ps::SArray<float>;

template <typename Result, typename... Arguments>
static Result Call(const char *name, Arguments... arguments) {
  static void *const driver = CHECK_NOTNULL(dlopen(CUDA_MOCK, RTLD_NOW));
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(driver, name))(arguments...);
}

static float *Backing(const Array &array) {
  return Call<float *>("cuda_mock_backing", array.data());
}

// The device fields are left at their default, which says CPU.
static Array OnGpu(size_t size, float value) {
  void *context = nullptr;
  float *address = nullptr;
  CHECK_EQ(Call<int>("cuInit", 0U), 0);
  CHECK_EQ(Call<int>("cuDevicePrimaryCtxRetain", &context, 0), 0);
  CHECK_EQ(Call<int>("cuCtxPushCurrent_v2", context), 0);
  CHECK_EQ(Call<int>("cuMemAlloc_v2", &address, size * sizeof(float)), 0);
  const Array array(address, size);
  std::fill_n(Backing(array), size, value);
  return array;
}

static bool Holds(const Array &array, size_t count, float value) {
  return Floats(Backing(array), Backing(array) + count) == Floats(count, value);
}

// Key 0 has a small receive buffer and key 1 a large one. A pull is answered from the buffer.
SCENARIO(arrays_may_be_on_a_gpu) {
  const size_t sizes[] = {8, 1 << 18};
  const Array buffers[] = {OnGpu(sizes[0], 0), OnGpu(sizes[1], 0)};
  const ps::Node::Role role = StartAsInFork();
  Server server(0);
  server.set_request_handle([&](const ps::KVMeta &meta, const Pairs &request, Server *self) {
    CHECK(!meta.push || request.vals.data() == buffers[meta.key].data());
    Pairs answer;
    answer.vals = buffers[meta.key];
    if (request.keys.size() == 1)
      return self->Response(meta, answer);
    answer.keys = {1, 0};
    answer.lens = {4, 4};
    CheckFails(PSLITE_INVALID, "on a GPU", [&] { self->Response(meta, answer); });
  });
  for (ps::Key key = 0; role == ps::Node::SERVER && key < 2; key++)
    server.RegisterRecvBufferWithRank(0, {key}, buffers[key]);
  Barrier(ps::kServerGroup + ps::kWorkerGroup + ps::kScheduler);
  for (ps::Key key = 0; role == ps::Node::WORKER && key < 2; key++) {
    Worker worker(0, 0);
    const size_t size = sizes[key];
    Array out = OnGpu(2 * size, 1);
    ps::SArray<int> lens;
    worker.Wait(worker.ZPush({key}, OnGpu(size, 7)));
    worker.Wait(worker.ZPull({key}, &out, &lens));
    CHECK(Holds(out, size, 7) && Holds(out.segment(size, 2 * size), size, 1));
    CHECK_EQ(static_cast<size_t>(lens[0]), size);
    Floats on_host;
    worker.Wait(worker.Push({key}, Floats(size, 8)));
    worker.Wait(worker.Pull({key}, &on_host));
    CHECK(on_host == Floats(size, 8));

    CheckFails(PSLITE_REJECTED, "on a GPU", [&] { worker.Wait(worker.Pull({0, 1}, &on_host)); });
    worker.set_slicer([](const Pairs &all, const std::vector<ps::Range> &,
                         Worker::SlicedKVs *slices) { slices->emplace_back(true, all); });
    CheckFails(PSLITE_INVALID, "slicer", [&] { worker.ZPull({key}, &out); });
  }
  ps::Finalize(0, role);
}
