/* Examines this host's own interfaces and routes, and opens listeners. Nothing here sends a packet
 * or asks a resolver. A host is a numeric address as text. Any thread may call. */
#ifndef PSLITE_NET_LOCAL_H
#define PSLITE_NET_LOCAL_H

#include "base/error.h"
#include "net/net.h"

/* Returns AF_INET or AF_INET6. */
int net_family(const char *host);

bool net_is_loopback(const char *host);
bool net_is_wildcard(const char *host);

/* Whether a listener could bind `host`. */
bool net_is_local(const char *host);

/* Finds the source address from which this host would send to `host`. Returns 0 or an errno. */
int net_route(const char *host, char source[HOST_CAPACITY]);

/* Reserves the TCP port `*port` of `host`, or a free port if `*port` is 0. The kernel then gives
 * the port only to a listener that asks for it by number. Returns 0 or an errno. Unless `*holder`
 * is negative, the caller must close it, even after a failure. */
int net_hold_port(const char *host, int *port, int *holder);

/* Opens a non-blocking TCP listener on `host`; "::" accepts IPv4 too. If `*port` is 0, it chooses a
 * port. Returns the descriptor, or returns -1 and sets errno. */
int net_listen(const char *host, int *port);

/* Returns the wildcard address that covers every address family of this host. */
const char *net_any_address(void);

bool net_is_link_local(const char *host);

/* If `host` is link-local, replaces its scope with that of `own`, which is this host's address on
 * the same link. The scope that a peer sends names one of the peer's interfaces, and is useless
 * here. */
void net_take_scope(char host[HOST_CAPACITY], const char *own);

/* Finds this host's address on the link of a link-local `host`. That is `host` itself if this host
 * has it. Otherwise it is the address of the interface `name`, or if `name` is "", of the only
 * interface with a link-local address. Returns false if there is no such address. */
bool net_find_link(const char *host, const char *name, char own[HOST_CAPACITY]);

/* Returns a line for a message about a silent peer. The line names the MTU of the route to `host`.
 * It is "" unless that MTU is above Ethernet's 1500 bytes. */
struct mtu_advice {
  char text[400];
};
struct mtu_advice net_advise_on_mtu(const char *host);

/* Finds an address of the named interface, and prefers one of `family`. */
pslite_status net_interface_address(const char *name, int family, char host[HOST_CAPACITY],
                                    struct error *error);

/* The same, but returns NULL or a phrase such as "that interface is down". */
const char *net_interface_fault(const char *name, int family, char host[HOST_CAPACITY]);

/* Finds the address at which other hosts most likely reach this one. That is the address of the
 * default route's interface, or else of any interface except loopback. Returns false if there is
 * none. */
bool net_main_address(char host[HOST_CAPACITY]);

/* Returns a text such as "lo (127.0.0.1, ::1), eth0 (192.0.2.7), ib0 (down)". */
struct interfaces_text {
  char text[1024];
};
struct interfaces_text net_list_interfaces(void);

#endif
