// Arrays in the memory of the mock of CUDA, which faults when the host touches it. With
// PSLITE_TEST_GPU=real, they are on the host's own GPU.
#include "scenario.h"

#include <dlfcn.h>

using Array = ps::SArray<float>;

constexpr void *kDefaultStream = nullptr;

template <typename... Arguments> static void Call(const char *name, Arguments... arguments) {
  static const bool is_real = ps::GetEnv("PSLITE_TEST_GPU", std::string()) == "real";
  static void *const driver = CHECK_NOTNULL(dlopen(is_real ? "libcuda.so.1" : CUDA_MOCK, RTLD_NOW));
  const auto function = reinterpret_cast<int (*)(Arguments...)>(CHECK_NOTNULL(dlsym(driver, name)));
  CHECK_EQ(function(arguments...), 0) << name;
}

// The device fields are left at their default, which says CPU.
static Array OnGpu(size_t size, float value) {
  void *context = nullptr;
  float *address = nullptr;
  Call("cuInit", 0U);
  Call("cuDevicePrimaryCtxRetain", &context, 0);
  Call("cuCtxPushCurrent_v2", context);
  Call("cuMemAlloc_v2", &address, size * sizeof(float));
  const Floats values(size, value);
  Call("cuMemcpyHtoDAsync_v2", address, values.data(), size * sizeof(float), kDefaultStream);
  Call("cuStreamSynchronize", kDefaultStream);
  return Array(address, size);
}

static bool Holds(const Array &array, size_t count, float value) {
  Floats found(count);
  Call("cuMemcpyDtoHAsync_v2", found.data(), array.data(), count * sizeof(float), kDefaultStream);
  Call("cuStreamSynchronize", kDefaultStream);
  return found == Floats(count, value);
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
