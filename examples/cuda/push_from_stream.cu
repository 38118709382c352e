/* Each worker has a kernel write a gradient, and pushes it without waiting for the kernel. The
 * server sums on the host. The workers then pull the sum to their GPUs, where a kernel checks it.
 *
 *   pslite run -s 1 -w 2 -- push-from-stream
 */
#include <pslite/pslite.h>

#include <cstdio>
#include <cstdlib>

constexpr int count = 1 << 22;
constexpr size_t size = count * sizeof(float);
constexpr int threads = 256;

static void check(pslite_status status) {
  if (status != PSLITE_OK) {
    fprintf(stderr, "push-from-stream: %s\n", pslite_last_error());
    exit(EXIT_FAILURE);
  }
}

static void check(cudaError_t error) {
  if (error != cudaSuccess) {
    fprintf(stderr, "push-from-stream: %s\n", cudaGetErrorString(error));
    exit(EXIT_FAILURE);
  }
}

__global__ void make_gradient(float *gradient) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  gradient[i] = i % 100;
}

__global__ void count_errors(const float *sum, int workers, int *errors) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (sum[i] != i % 100 * workers)
    atomicAdd(errors, 1);
}

static void handle(void *context, pslite_request *request) {
  float *sum = static_cast<float *>(context);
  if (request->operation == PSLITE_PUSH && request->values_size == size) {
    for (int i = 0; i < count; i++)
      sum[i] += static_cast<const float *>(request->values)[i];
    check(pslite_reply(request, nullptr));
  } else if (request->operation == PSLITE_PULL) {
    pslite_answer answer = {};
    answer.struct_size = sizeof answer;
    answer.values = sum;
    answer.values_size = size;
    check(pslite_reply(request, &answer));
  } else {
    check(pslite_reject(request, "this server takes only whole gradients"));
  }
}

static void serve(pslite_node *node) {
  static float sum[count];
  pslite_server_options options = {};
  options.struct_size = sizeof options;
  options.handle = handle;
  options.context = sum;
  check(pslite_serve(node, &options));
}

/* Returns how many of the sums are wrong. */
static int work(pslite_node *node) {
  pslite_worker *worker;
  cudaStream_t stream;
  float *values;
  int *errors;
  check(pslite_worker_open(node, nullptr, &worker));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMalloc(&values, size));
  check(cudaMalloc(&errors, sizeof *errors));

  const uint64_t key = 0;
  pslite_transfer transfer = {};
  transfer.struct_size = sizeof transfer;
  transfer.keys = &key;
  transfer.key_count = 1;
  transfer.values = transfer.out = values;
  transfer.values_size = transfer.out_size = size;
  transfer.stream = stream;

  make_gradient<<<count / threads, threads, 0, stream>>>(values);
  check(cudaGetLastError());
  check(pslite_push(worker, &transfer, nullptr)); /* returns at once, and follows the kernel */
  check(pslite_wait_all(worker, PSLITE_FOREVER));
  check(pslite_barrier(node, PSLITE_WORKER));
  check(pslite_pull(worker, &transfer, nullptr));
  check(pslite_wait_all(worker, PSLITE_FOREVER)); /* from here on any stream sees the sum */

  int wrong = 0;
  check(cudaMemsetAsync(errors, 0, sizeof *errors, stream));
  count_errors<<<count / threads, threads, 0, stream>>>(values, pslite_count(node, PSLITE_WORKER),
                                                        errors);
  check(cudaGetLastError());
  check(cudaMemcpyAsync(&wrong, errors, sizeof wrong, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  printf("worker %d: %d of %d sums are wrong\n", pslite_rank(node, PSLITE_WORKER), wrong, count);
  check(cudaFree(errors));
  check(cudaFree(values));
  check(cudaStreamDestroy(stream));
  return wrong;
}

int main() {
  pslite_node *node;
  check(pslite_start(nullptr, &node));
  if (pslite_roles(node) & PSLITE_SERVER)
    serve(node);
  int wrong = pslite_roles(node) & PSLITE_WORKER ? work(node) : 0;
  check(pslite_finish(node));
  return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
