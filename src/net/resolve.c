#include "net/resolve.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "net/local.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>

#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE SECOND
#define REPORT_INTERVAL (5 * SECOND)

static bool is_localhost(const char *name) {
  static const char *const names[] = {"localhost", "localhost4", "localhost6", "ip6-localhost",
                                      "ip6-loopback"};
  for (const char *label = name;; label++) {
    size_t length = strcspn(label, ".");
    for (size_t i = 0; i < COUNT_OF(names); i++)
      if (strlen(names[i]) == length && text_same_word(label, names[i], length))
        return true;
    label += length;
    if (!*label)
      return false;
  }
}

static bool is_numeric(const char *name) {
  return strchr(name, ':') || !name[strspn(name, "0123456789.")];
}

static void pick(const struct addrinfo *found, int family, struct resolved *resolved) {
  int best = 0;
  for (; found; found = found->ai_next) {
    char host[HOST_CAPACITY] = "";
    char source[HOST_CAPACITY];
    if (net_split(found->ai_addr, host) < 0)
      continue;
    /* A link-local address is the last choice: it reaches only the hosts of one link. */
    bool routed = !strchr(host, '%') && net_route(host, source) == 0;
    int merit = 1 + 4 * routed + 2 * !net_is_loopback(host) + (net_family(host) == family);
    resolved->several |= best > 0 && strcmp(host, resolved->host) != 0;
    if (merit > best) {
      best = merit;
      memcpy(resolved->host, host, sizeof host);
    }
  }
}

pslite_status net_resolve(const char *variable, const char *name, int family, struct log *log,
                          int64_t deadline, struct resolved *resolved, struct error *error) {
  bool numeric = is_numeric(name);
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = numeric ? AI_NUMERICHOST : 0};
  struct addrinfo *found = NULL;
  struct quoted_text quoted = text_quote(name);
  int64_t start = clock_now();
  int64_t next_report = start;
  int64_t pause = FIRST_PAUSE;
  for (int code; (code = getaddrinfo(name, NULL, &hints, &found)) != 0;) {
    if (code == EAI_SYSTEM && (errno == EMFILE || errno == ENFILE))
      return FAIL_ERRNO(error, errno, "could not look up %s, %s", variable, quoted.text);
    if (numeric)
      return FAIL(error, PSLITE_BAD_SETTING, "%s is %s, which is not a usable address: %s",
                  variable, quoted.text, gai_strerror(code));
    int64_t now = clock_now();
    if (now >= deadline)
      return FAIL(error, PSLITE_TIMED_OUT,
                  "%s is %s, which did not resolve in %s: %s.\n  Check the name, or give an "
                  "address. PSLITE_START_TIMEOUT sets how long to wait.",
                  variable, quoted.text, duration_text(now - start).text, gai_strerror(code));
    if (now >= next_report) {
      log_write(log, PSLITE_LOG_WARNING, "%s is %s, which does not resolve yet (%s); trying again",
                variable, quoted.text, gai_strerror(code));
      next_report = now + REPORT_INTERVAL;
    }
    if (!interruptible_sleep(clock_earlier(now + pause, deadline)))
      return FAIL(error, PSLITE_CANCELLED, "interrupted while looking up %s, %s", variable,
                  quoted.text);
    pause = clock_earlier(2 * pause, LONGEST_PAUSE);
  }
  *resolved = (struct resolved){0};
  pick(found, family, resolved);
  freeaddrinfo(found);
  resolved->is_name = !numeric && !is_localhost(name);
  resolved->loopback_here_only = resolved->is_name && net_is_loopback(resolved->host);
  return PSLITE_OK;
}
