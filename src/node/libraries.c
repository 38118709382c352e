/* Lists the versions of the libraries that pslite uses on this host. */
#include "base/text.h"
#include "pslite/version.h"
#include "van/verbs/describe.h"

#include <protobuf-c/protobuf-c.h>
#include <sodium.h>
#include <stdio.h>
#include <zmq.h>

size_t pslite_describe_libraries(char *text, size_t capacity) {
  int major = 0, minor = 0, patch = 0;
  zmq_version(&major, &minor, &patch);
  char lines[1024] = "";
  text_append(lines, sizeof lines, "libzmq %d.%d.%d\nprotobuf-c %s\nlibsodium %s\n", major, minor,
              patch, protobuf_c_version(), sodium_version_string());
  rdma_describe_libraries(lines, sizeof lines);
  return (size_t)snprintf(text, text ? capacity : 0, "%s", lines);
}
