/* What this host's own network looks like. Nothing here sends a packet or asks a resolver. Hosts
 * are numeric text, as in net.h. */
#ifndef PSLITE_BASE_NET_LOCAL_H
#define PSLITE_BASE_NET_LOCAL_H

#include "base/net.h"

/* AF_INET or AF_INET6. */
int net_family(const char *host);

bool net_is_loopback(const char *host);
bool net_is_wildcard(const char *host);

/* Whether a listener could bind `host`. */
bool net_is_local(const char *host);

/* The address that this host would send to `host` from. Returns 0 or an errno. */
int net_route(const char *host, char source[HOST_CAPACITY]);

/* Keeps the kernel from handing out the TCP port `*port` of `host`, while a listener that asks for
 * it by number still gets it. For 0 it chooses a free one. Returns 0 or an errno. Unless `*holder`
 * is negative the caller closes it, after a failure too. */
int net_hold_port(const char *host, int *port, int *holder);

/* An address of the named interface, of `family` if it has one. */
pslite_status net_interface_address(const char *name, int family, char host[HOST_CAPACITY]);

/* The likeliest address for other hosts to reach this one by: that of the default route's
 * interface, or else of any but loopback. Returns false if there is none. */
bool net_main_address(char host[HOST_CAPACITY]);

/* "lo (127.0.0.1, ::1), eth0 (192.0.2.7), ib0 (down)". */
struct interfaces_text {
  char text[1024];
};
struct interfaces_text net_list_interfaces(void);

#endif
