/* The addresses at which one server listens: one for each van that it offers and each of its lanes.
 * They travel through the scheduler as text, and the node that receives them parses them once. */
#ifndef PSLITE_VAN_ADDRESSES_H
#define PSLITE_VAN_ADDRESSES_H

#include "van/van.h"

struct server_addresses;

/* Parses the `address` text of one of `van`'s listeners. Returns false if the text is not such an
 * address. Unless `host` is NULL, it replaces the host in the address of a van that has ports. A
 * listener on several rails keeps its hosts, and `address` gets the first IP address of each. */
bool van_address_parse(const struct van_ops *van, const char *text, const char *host,
                       struct van_address *address);

unsigned van_address_count_rails(const struct van_address *address);

/* A spare rail is slower than the listener's first. It is there for the peers that reach only the
 * listener's advertised address. */
bool van_address_is_spare(const struct van_address *address, unsigned index);

/* Parses the part for one of those rails. It cannot fail for what van_address_parse has accepted.
 */
bool van_address_take_rail(const struct van_ops *van, const struct van_address *address,
                           unsigned index, struct van_address *rail);

/* Appends the address of one of a listener's `count` rails. A list of IP addresses loses those that
 * exceed the rail's share of the text. Returns false if the address does not fit. */
bool van_address_add_rail(char text[VAN_ADDRESS_CAPACITY], const char *rail, unsigned count,
                          bool is_spare);

/* The most text that one listener adds. */
#define ADDRESSES_LINE_CAPACITY (VAN_NAME_CAPACITY + VAN_ADDRESS_CAPACITY + 8)

/* These two write the text: first the number of lanes, and then each listener. */
void addresses_write_lane_count(char *text, size_t capacity, unsigned lane_count);
void addresses_write_listener(char *text, size_t capacity, const struct van_endpoint *listener,
                              unsigned lane);

/* `host` is the address by which this node knows the server. It replaces the host in the addresses
 * of the vans that have ports. Listeners that this build cannot use are left out. The caller frees
 * the result with free(). */
pslite_status addresses_parse(const char *text, const char *host, struct server_addresses **parsed,
                              struct error *error);

/* Returns 0 if the text was malformed. */
unsigned addresses_lane_count(const struct server_addresses *addresses);

/* Returns NULL if that lane of the server does not listen on the van. */
const struct van_address *addresses_find(const struct server_addresses *addresses,
                                         const struct van_ops *van, unsigned lane);

#endif
