/* What this host's own network looks like. Nothing here sends a packet or asks a resolver. Hosts
 * are numeric text, as in net.h. */
#ifndef PSLITE_NET_LOCAL_H
#define PSLITE_NET_LOCAL_H

#include "base/error.h"
#include "net/net.h"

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

/* A non-blocking TCP listener on `host`, where "::" serves IPv4 too. For port 0 it chooses one.
 * Returns the descriptor, or -1 and sets errno. */
int net_listen(const char *host, int *port);

/* The wildcard that serves every family that this host has. */
const char *net_any_address(void);

bool net_is_link_local(const char *host);

/* Gives a link-local `host` the scope of `own`, an address of this host on the same link. The scope
 * that it came with names an interface of another host. Other addresses stay as they are. */
void net_take_scope(char host[HOST_CAPACITY], const char *own);

/* Finds an own address on the link of a link-local `host`: `host` itself, that of the interface
 * `name` unless it is "", or else the only one that this host has. False if there is none such. */
bool net_find_link(const char *host, const char *name, char own[HOST_CAPACITY]);

/* For a message about a silent peer: a line that names the MTU of the route to `host` if it is
 * above Ethernet's 1500 bytes, and otherwise "". */
struct mtu_advice {
  char text[400];
};
struct mtu_advice net_advise_on_mtu(const char *host);

/* An address of the named interface, of `family` if it has one. */
pslite_status net_interface_address(const char *name, int family, char host[HOST_CAPACITY],
                                    struct error *error);

/* The likeliest address for other hosts to reach this one by: that of the default route's
 * interface, or else of any but loopback. Returns false if there is none. */
bool net_main_address(char host[HOST_CAPACITY]);

/* "lo (127.0.0.1, ::1), eth0 (192.0.2.7), ib0 (down)". */
struct interfaces_text {
  char text[1024];
};
struct interfaces_text net_list_interfaces(void);

#endif
