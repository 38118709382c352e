#include "van/sockets.h"

#include "base/error.h"
#include "base/text.h"
#include "net/local.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define DESCRIPTOR_STEP 16

bool sockets_parse_address(struct van_address *address) {
  char copy[VAN_ADDRESS_CAPACITY];
  memcpy(copy, address->text, sizeof copy);
  char *rest = NULL;
  for (char *part = strtok_r(copy, ",", &rest); part && address->ip_count < VAN_MAX_IP_ADDRESSES;
       part = strtok_r(NULL, ",", &rest)) {
    struct sockaddr_storage parsed;
    socklen_t size = 0;
    if (net_parse(part, &parsed, &size))
      memcpy(&address->ips[address->ip_count++], &parsed, min_size(size, sizeof address->ips[0]));
  }
  return address->ip_count > 0;
}

static const char *advice_for_listening(int number) {
  switch (number) {
  case EADDRINUSE:
    return "\n  The port is busy. End the process that holds it (ss -ltnp names it), or set "
           "PSLITE_PORT to another port, or to 0 for any.";
  case EADDRNOTAVAIL:
    return "\n  No interface of this host has that address. Correct DMLC_NODE_HOST, or set "
           "PSLITE_LISTEN_HOST to one that it has.";
  case EACCES:
    return "\n  Set PSLITE_PORT to 1024 or more, or to 0 for any port.";
  default:
    return "";
  }
}

pslite_status sockets_listen(struct van_endpoint *endpoint, const struct van_config *config,
                             int port, int *fd, struct error *error) {
  const struct hosts *hosts = config->hosts;
  int listener = net_listen(hosts->listening, &port);
  if (listener < 0 && port != 0 && config->settings->port_may_move) {
    port = 0;
    listener = net_listen(hosts->listening, &port);
  }
  if (listener < 0) {
    int number = errno;
    error_set_errno(error, number, "the %s van cannot listen on %s", endpoint->ops->name,
                    net_join(hosts->listening, port).text);
    return FAIL(error, PSLITE_SYSTEM, "%s%s", error->text, advice_for_listening(number));
  }
  (void)snprintf(endpoint->address, sizeof endpoint->address, "%s",
                 net_join(hosts->advertised, port).text);
  *fd = listener;
  return PSLITE_OK;
}

bool sockets_make_room(const struct van_endpoint *endpoint, struct log *log, int number,
                       bool *warned) {
  struct error error = {0};
  if (number == EMFILE &&
      net_reserve_descriptors(DESCRIPTOR_STEP, "new connections", &error) == PSLITE_OK)
    return true;
  if (!*warned) {
    error_set_errno(&error, number, "the %s van cannot accept a connection on %s",
                    endpoint->ops->name, endpoint->address);
    log_write(log, PSLITE_LOG_WARNING, "%s\n  The links that are open go on working.", error.text);
  }
  *warned = true;
  return false;
}

static const char *advice_for_connecting(int cause) {
  switch (cause) {
  case ECONNREFUSED:
    return "; nothing listens there, or a firewall rejects the port";
  case ETIMEDOUT:
  case EHOSTUNREACH:
  case ENETUNREACH:
    return "; check the firewall, and DMLC_NODE_HOST or DMLC_INTERFACE on that node";
  default:
    return "";
  }
}

static struct short_text cause_text(int cause) {
  switch (cause) {
  case SOCKETS_CLOSED:
    return (struct short_text){"the other end closed it"};
  case SOCKETS_GARBAGE:
    return (struct short_text){"the other end sent bytes that are no pslite frame"};
  default:
    return errno_text(cause);
  }
}

struct sockets_reason sockets_explain(const struct van_ops *van, const char *peer, bool connected,
                                      int cause) {
  struct sockets_reason reason;
  if (connected)
    (void)snprintf(reason.text, sizeof reason.text, "the %s connection with %s ended: %s",
                   van->name, peer, cause_text(cause).text);
  else
    (void)snprintf(reason.text, sizeof reason.text, "the %s van cannot connect to %s: %s%s",
                   van->name, peer, cause_text(cause).text, advice_for_connecting(cause));
  return reason;
}
