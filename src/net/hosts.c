/* Chooses the addresses that a node listens on and advertises. */
#include "net/net.h"

#include "base/error.h"
#include "base/text.h"
#include "net/local.h"
#include "net/resolve.h"

#include <errno.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>

struct search {
  const struct settings *settings;
  struct log *log;
  int64_t deadline;
  struct resolved root;
  struct hosts *hosts;
};

static void set_host(char to[HOST_CAPACITY], const char *from) {
  (void)snprintf(to, HOST_CAPACITY, "%s", from);
}

static const char *wildcard(int family) {
  return family == AF_INET6 ? "::" : "0.0.0.0";
}

static const char *loopback(int family) {
  return family == AF_INET6 ? "::1" : "127.0.0.1";
}

/* Whether the scheduler is on this host, and other hosts may reach it at an address other than the
 * one that DMLC_PS_ROOT_URI gives here. Where this is only a guess, the answer is true only for a
 * job with a token, because it makes nodes listen on all addresses. */
static bool is_reached_otherwise(const struct search *search) {
  const struct resolved *root = &search->root;
  if (net_is_wildcard(root->host) || root->loopback_here_only)
    return true;
  if (search->settings->allow_anyone)
    return false;
  return root->is_name ? net_is_local(root->host)
                       : net_is_loopback(root->host) && search->settings->may_span_hosts;
}

static bool job_is_on_loopback(const struct search *search) {
  return net_is_loopback(search->root.host) && !is_reached_otherwise(search);
}

/* Gives the scheduler's link-local address this host's scope. Users often give every host the same
 * text, which has another host's scope or none. */
static pslite_status scope_scheduler(const struct settings *settings, char name[HOST_CAPACITY],
                                     struct error *error) {
  const char *scope = strchr(settings->scheduler_host, '%');
  char own[HOST_CAPACITY];
  set_host(name, settings->scheduler_host);
  if (scope && (if_nametoindex(scope + 1) || !scope[1 + strspn(scope + 1, "0123456789")]))
    return PSLITE_OK;
  if (!net_find_link(name, settings->interfaces.names[0], own))
    return FAIL(error, PSLITE_BAD_SETTING,
                "DMLC_PS_ROOT_URI is %s, a link-local address, but it is not clear which interface "
                "of this host is on that link.\n  This host has %s.\n  Name one in DMLC_INTERFACE.",
                text_quote(name).text, net_list_interfaces().text);
  net_take_scope(name, own);
  return PSLITE_OK;
}

/* A Kubernetes service's name may resolve only after its pod listens. A scheduler that can listen
 * without its name therefore does not wait for the name. */
static pslite_status find_scheduler(struct search *search, struct error *error) {
  const struct settings *settings = search->settings;
  struct resolved *root = &search->root;
  bool optional =
      settings->roles == PSLITE_SCHEDULER && (settings->kubernetes || settings->listen_host[0]);
  char scoped[HOST_CAPACITY];
  bool is_link_local = net_is_link_local(settings->scheduler_host);
  struct error cause = {0};
  pslite_status status = is_link_local ? scope_scheduler(settings, scoped, &cause) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = net_resolve("DMLC_PS_ROOT_URI", is_link_local ? scoped : settings->scheduler_host,
                         AF_INET, search->log, optional ? 0 : search->deadline, root, &cause);
  if (status == PSLITE_TIMED_OUT && optional) {
    if (!net_main_address(root->host))
      set_host(root->host, wildcard(AF_INET));
    status = PSLITE_OK;
  }
  set_host(search->hosts->scheduler,
           net_is_wildcard(root->host) ? loopback(net_family(root->host)) : root->host);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s", cause.text);
}

static pslite_status take_listen_host(struct search *search, struct error *error) {
  const char *name = search->settings->listen_host;
  struct resolved found;
  pslite_status status = net_resolve("PSLITE_LISTEN_HOST", name, net_family(search->root.host),
                                     search->log, search->deadline, &found, error);
  if (status != PSLITE_OK)
    return status;
  if (!net_is_local(found.host))
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_LISTEN_HOST is %s, but this host can't listen on %s.\n  It has %s.\n  Give "
                "one of those addresses, or 0.0.0.0 for all.",
                text_quote(name).text, found.host, net_list_interfaces().text);
  set_host(search->hosts->listening, found.host);
  return PSLITE_OK;
}

/* Finds the address of the first interface of a list that has one, and warns of those that have
 * none. Returns false if none has. */
static bool take_listed_interface(const struct search *search, char host[HOST_CAPACITY]) {
  const struct interface_list *list = &search->settings->interfaces;
  struct error faults = {0};
  bool found = false;
  for (unsigned i = 0; i < list->count; i++) {
    char own[HOST_CAPACITY];
    const char *fault = net_interface_fault(list->names[i], net_family(search->root.host), own);
    if (fault)
      text_append(faults.text, sizeof faults.text, "DMLC_INTERFACE lists %s, but %s.\n  ",
                  text_quote(list->names[i]).text, fault);
    else if (!found)
      set_host(host, own);
    found |= !fault;
  }
  if (found && faults.text[0] && search->settings->roles != PSLITE_SCHEDULER)
    log_write(search->log, PSLITE_LOG_WARNING,
              "%sThis host has %s.\n  This node goes on with the other interfaces.", faults.text,
              net_list_interfaces().text);
  return found;
}

/* Finds the address of DMLC_INTERFACE, if that is set. One script often sets the variable for hosts
 * whose interfaces differ, so a node that has its address already only warns of a bad name. */
static pslite_status take_interface(const struct search *search, char host[HOST_CAPACITY],
                                    struct error *error) {
  const struct interface_list *list = &search->settings->interfaces;
  const char *name = list->names[0];
  if (list->count == 0 || (list->count > 1 && take_listed_interface(search, host)))
    return PSLITE_OK;
  struct error cause = {0};
  pslite_status status = net_interface_address(name, net_family(search->root.host), host, &cause);
  if (status == PSLITE_OK)
    return status;
  if (!search->hosts->advertised[0])
    return FAIL(error, status, "%s", cause.text);
  log_write(search->log, PSLITE_LOG_WARNING, "%s\n  This node goes on without it, at %s.",
            cause.text, search->hosts->advertised);
  return PSLITE_OK;
}

static void choose_for_scheduler(struct search *search) {
  const struct resolved *root = &search->root;
  struct hosts *hosts = search->hosts;
  bool kubernetes = search->settings->kubernetes;
  char unused[HOST_CAPACITY];
  set_host(hosts->advertised, hosts->scheduler);
  struct error ignored = {0};
  (void)take_interface(search, unused, &ignored); /* only for its warning */
  if (hosts->listening[0])
    return;
  bool local = net_is_local(root->host);
  bool exact = job_is_on_loopback(search) ||
               (local && !kubernetes && !root->several && !is_reached_otherwise(search));
  set_host(hosts->listening, exact ? root->host : net_any_address());
  if (!local && !exact)
    log_write(search->log, kubernetes ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING,
              "DMLC_PS_ROOT_URI leads to %s, which is not an address of this host; listening on "
              "all addresses, in case it is forwarded here",
              root->host);
}

/* Applies DMLC_NODE_HOST. If peers could not use that address, the advertised address stays
 * unset. */
static pslite_status take_node_host(struct search *search, struct error *error) {
  struct hosts *hosts = search->hosts;
  const char *name = search->settings->node_host;
  struct resolved found;
  pslite_status status = net_resolve("DMLC_NODE_HOST", name, net_family(search->root.host),
                                     search->log, search->deadline, &found, error);
  if (status != PSLITE_OK)
    return status;
  if (net_is_wildcard(found.host)) {
    if (!hosts->listening[0])
      set_host(hosts->listening, found.host);
  } else if (found.loopback_here_only) {
    log_write(search->log, PSLITE_LOG_INFO,
              "DMLC_NODE_HOST is %s, which is %s on this host only; choosing an address as if it "
              "were unset",
              text_quote(name).text, found.host);
  } else {
    set_host(hosts->advertised, found.host);
  }
  return PSLITE_OK;
}

static pslite_status advertise_route(struct search *search, struct error *error) {
  struct hosts *hosts = search->hosts;
  /* The scheduler is on this host, but other nodes may not be, so loopback will not do. */
  if (search->root.loopback_here_only && net_main_address(hosts->advertised))
    return PSLITE_OK;
  int number = net_route(hosts->scheduler, hosts->advertised);
  if (number == EMFILE || number == ENFILE)
    return FAIL_ERRNO(error, number, "could not find the route to the scheduler at %s",
                      hosts->scheduler);
  if (number != 0)
    return FAIL(error, PSLITE_SYSTEM,
                "there is no route to the scheduler at %s: %s.\n  This host has %s.\n  Check "
                "DMLC_PS_ROOT_URI, which is %s.",
                hosts->scheduler, errno_text(number).text, net_list_interfaces().text,
                text_quote(search->settings->scheduler_host).text);
  return PSLITE_OK;
}

static pslite_status choose_for_member(struct search *search, struct error *error) {
  struct hosts *hosts = search->hosts;
  char interface[HOST_CAPACITY] = "";
  pslite_status status = search->settings->node_host[0] ? take_node_host(search, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = take_interface(search, interface, error);
  if (status != PSLITE_OK)
    return status;

  if (!hosts->advertised[0])
    set_host(hosts->advertised, hosts->listening[0] && !net_is_wildcard(hosts->listening)
                                    ? hosts->listening
                                    : interface);
  if (!hosts->advertised[0]) {
    hosts->follows_scheduler = is_reached_otherwise(search);
    status = advertise_route(search, error);
  }
  if (status != PSLITE_OK || hosts->listening[0])
    return status;

  int family = net_family(hosts->advertised);
  if (hosts->follows_scheduler)
    set_host(hosts->listening, net_any_address());
  else if (net_is_local(hosts->advertised))
    set_host(hosts->listening, hosts->advertised);
  else if (interface[0])
    set_host(hosts->listening, interface);
  else
    set_host(hosts->listening, job_is_on_loopback(search) ? loopback(family) : wildcard(family));
  return PSLITE_OK;
}

pslite_status net_find_hosts(const struct settings *settings, struct log *log, int64_t deadline,
                             struct hosts *hosts, struct error *error) {
  *hosts = (struct hosts){0};
  struct search search = {.settings = settings, .log = log, .deadline = deadline, .hosts = hosts};
  pslite_status status = find_scheduler(&search, error);
  if (status == PSLITE_OK && settings->listen_host[0])
    status = take_listen_host(&search, error);
  if (status != PSLITE_OK)
    return status;
  if (settings->roles == PSLITE_SCHEDULER)
    choose_for_scheduler(&search);
  else
    status = choose_for_member(&search, error);
  if (status == PSLITE_OK)
    log_write(log, PSLITE_LOG_DEBUG,
              "the scheduler is at %s; this node advertises %s and listens on %s", hosts->scheduler,
              hosts->advertised, hosts->listening);
  return status;
}
