/* Numeric addresses as text, the limit on descriptors, and the machine's identity. */
#include "net/net.h"

#include "base/error.h"
#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

struct address_text net_join(const char *host, int port) {
  struct address_text result = {""};
  text_append(result.text, sizeof result.text, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
  return result;
}

int net_split(const struct sockaddr *address, char host[HOST_CAPACITY]) {
  struct sockaddr_in four = {.sin_family = AF_INET};
  struct sockaddr_in6 six = {0};
  bool is_six = address->sa_family == AF_INET6;
  host[0] = '\0';
  if (is_six)
    memcpy(&six, address, sizeof six);
  else if (address->sa_family == AF_INET)
    memcpy(&four, address, sizeof four);
  else
    return -1;
  if (is_six && IN6_IS_ADDR_V4MAPPED(&six.sin6_addr)) {
    memcpy(&four.sin_addr, &six.sin6_addr.s6_addr[12], sizeof four.sin_addr);
    four.sin_port = six.sin6_port;
    is_six = false;
  }
  const void *plain = is_six ? (const void *)&six : (const void *)&four;
  if (getnameinfo(plain, is_six ? sizeof six : sizeof four, host, HOST_CAPACITY, NULL, 0,
                  NI_NUMERICHOST) != 0)
    return -1;
  return ntohs(is_six ? six.sin6_port : four.sin_port);
}

struct address_text net_format(const struct sockaddr *address) {
  char host[HOST_CAPACITY];
  int port = net_split(address, host);
  return port < 0 ? (struct address_text){"an unknown address"} : net_join(host, port);
}

static bool is_port(const char *text) {
  size_t digits = strspn(text, "0123456789");
  return digits > 0 && digits <= 5 && !text[digits] && strtol(text, NULL, 10) <= UINT16_MAX;
}

bool net_parse(const char *text, struct sockaddr_storage *address, socklen_t *size) {
  const char *colon = strrchr(text, ':');
  if (!colon || !is_port(colon + 1))
    return false;
  size_t length = (size_t)(colon - text);
  bool bracketed = length >= 2 && text[0] == '[' && colon[-1] == ']';
  if (bracketed)
    length -= 2;
  char host[HOST_CAPACITY] = "";
  if (length >= sizeof host)
    return false;
  memcpy(host, text + bracketed, length);

  struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                           .ai_family = bracketed ? AF_INET6 : AF_INET,
                           .ai_socktype = SOCK_STREAM};
  struct addrinfo *found = NULL;
  if (getaddrinfo(host, colon + 1, &hints, &found) != 0)
    return false;
  memset(address, 0, sizeof *address);
  memcpy(address, found->ai_addr, found->ai_addrlen);
  *size = found->ai_addrlen;
  freeaddrinfo(found);
  return true;
}

static rlim_t count_open_descriptors(rlim_t limit) {
  rlim_t count = 0;
  DIR *folder = opendir("/proc/self/fd");
  if (!folder) { /* there is no /proc, or no descriptor is left to read it with */
    for (rlim_t descriptor = 0; descriptor < limit && descriptor < 64 * KIB; descriptor++)
      count += fcntl((int)descriptor, F_GETFD) >= 0;
    return count;
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
  for (const struct dirent *entry; (entry = readdir(folder));)
    count += entry->d_name[0] != '.';
  closedir(folder);
  return count > 0 ? count - 1 : 0; /* one descriptor was the folder's own */
}

pslite_status net_reserve_descriptors(size_t count, const char *purpose, struct error *error) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
    return FAIL_ERRNO(error, errno, "could not read RLIMIT_NOFILE for %s", purpose);
  rlim_t in_use = count_open_descriptors(limit.rlim_cur);
  rlim_t needed = in_use + min_size(count, INT32_MAX);
  if (needed > limit.rlim_max)
    return FAIL(error, PSLITE_LIMIT,
                "too few file descriptors for %s: %zu are needed beside the %llu that are open, "
                "and RLIMIT_NOFILE is %llu (hard limit %llu).\n  %s",
                purpose, count, (unsigned long long)in_use, (unsigned long long)limit.rlim_cur,
                (unsigned long long)limit.rlim_max, ERROR_DESCRIPTOR_FIX);
  /* Another node of this process may have raised the limit further in the meantime. If so, the loop
   * restores that higher limit. */
  while (needed > limit.rlim_cur) {
    struct rlimit previous;
    limit.rlim_cur = needed;
    if (prlimit(0, RLIMIT_NOFILE, &limit, &previous) != 0)
      return FAIL_ERRNO(error, errno, "could not raise RLIMIT_NOFILE to %llu for %s",
                        (unsigned long long)needed, purpose);
    needed = previous.rlim_cur;
  }
  return PSLITE_OK;
}

struct machine_id net_machine_id(void) {
  struct machine_id id = {""};
  text_append(id.text, sizeof id.text, "%s",
              file_first_line("/proc/sys/kernel/random/boot_id").text);
  if (!id.text[0])
    gethostname(id.text, sizeof id.text - 1);
  return id;
}
