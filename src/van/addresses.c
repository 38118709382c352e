/* The text has the number of lanes on its first line, and then "VAN LANE ADDRESS" on each line. */
#include "van/addresses.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(VAN_MAX_RAILS <= VAN_MAX_IP_ADDRESSES, "an address has one of each rail");

#define SPARE_MARK "~" /* before the address of a spare rail */

struct listener {
  const struct van_ops *van;
  unsigned lane;
  struct van_address address;
};

struct server_addresses {
  unsigned lane_count;
  size_t count;
  struct listener listeners[];
};

void addresses_write_lane_count(char *text, size_t capacity, unsigned lane_count) {
  (void)snprintf(text, capacity, "%u\n", lane_count);
}

void addresses_write_listener(char *text, size_t capacity, const struct van_endpoint *listener,
                              unsigned lane) {
  text_append(text, capacity, "%s %u %s\n", listener->ops->name, lane, listener->address);
}

static bool parse_rail(const struct van_ops *van, const char *text, size_t size, const char *host,
                       struct van_address *address) {
  *address = (struct van_address){0};
  const char *colon = memrchr(text, ':', size);
  if (host && van->has_ports && colon) {
    text_append(address->text, sizeof address->text, strchr(host, ':') ? "[%s]" : "%s", host);
    size -= (size_t)(colon - text);
    text = colon;
  }
  text_append(address->text, sizeof address->text, "%.*s", (int)size, text);
  return !van->parse_address || van->parse_address(address);
}

unsigned van_address_count_rails(const struct van_address *address) {
  unsigned count = 1;
  for (const char *next = address->text; (next = strstr(next, VAN_RAIL_SEPARATOR)); next++)
    count++;
  return count;
}

static const char *find_rail(const struct van_address *address, unsigned index) {
  const char *text = address->text;
  for (; index > 0; index--)
    text += strcspn(text, VAN_RAIL_SEPARATOR) + 1;
  return text;
}

bool van_address_is_spare(const struct van_address *address, unsigned index) {
  return *find_rail(address, index) == *SPARE_MARK;
}

bool van_address_take_rail(const struct van_ops *van, const struct van_address *address,
                           unsigned index, struct van_address *rail) {
  const char *text = find_rail(address, index) + van_address_is_spare(address, index);
  return parse_rail(van, text, strcspn(text, VAN_RAIL_SEPARATOR), NULL, rail);
}

bool van_address_parse(const struct van_ops *van, const char *text, const char *host,
                       struct van_address *address) {
  *address = (struct van_address){0};
  size_t size = strlen(text);
  if (size >= sizeof address->text)
    return false;
  memcpy(address->text, text, size);
  unsigned count = van_address_count_rails(address);
  if (count == 1)
    return parse_rail(van, text, size, host, address);
  for (unsigned i = 0; i < count; i++) {
    struct van_address rail;
    if (i == VAN_MAX_RAILS || !van_address_take_rail(van, address, i, &rail))
      return false;
    if (rail.ip_count > 0)
      address->ips[address->ip_count++] = rail.ips[0];
  }
  return true;
}

bool van_address_add_rail(char text[VAN_ADDRESS_CAPACITY], const char *rail, unsigned count,
                          bool is_spare) {
  size_t size = strlen(rail), share = VAN_ADDRESS_CAPACITY / count - is_spare;
  const char *comma = size < share ? NULL : memrchr(rail, ',', share);
  size = comma ? (size_t)(comma - rail) : size;
  if (strlen(text) + 1 + is_spare + size >= VAN_ADDRESS_CAPACITY)
    return false;
  text_append(text, VAN_ADDRESS_CAPACITY, "%s%s%.*s", text[0] ? VAN_RAIL_SEPARATOR : "",
              is_spare ? SPARE_MARK : "", (int)size, rail);
  return true;
}

static bool parse_listener(const char *line, const char *host, struct listener *listener) {
  char name[VAN_NAME_CAPACITY], *end = NULL;
  size_t length = strcspn(line, " \n");
  if (line[length] != ' ' || length >= sizeof name)
    return false;
  (void)snprintf(name, length + 1, "%s", line);
  listener->van = van_named(name);
  listener->lane = (unsigned)strtoul(line + length, &end, 10);
  if (!listener->van || *end++ != ' ' || (length = strcspn(end, "\n")) >= VAN_ADDRESS_CAPACITY)
    return false;
  char text[VAN_ADDRESS_CAPACITY];
  (void)snprintf(text, length + 1, "%s", end);
  return van_address_parse(listener->van, text, host, &listener->address);
}

pslite_status addresses_parse(const char *text, const char *host, struct server_addresses **parsed,
                              struct error *error) {
  size_t most = 0;
  for (const char *end = strchr(text, '\n'); end && end[1]; end = strchr(end + 1, '\n'))
    most++;
  most = min_size(most, (size_t)MAX_VANS * MAX_THREADS);
  struct server_addresses *addresses =
      calloc(1, sizeof *addresses + most * sizeof(struct listener));
  if (!addresses)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a server's addresses");
  unsigned long lane_count = strtoul(text, NULL, 10);
  addresses->lane_count = lane_count <= MAX_THREADS ? (unsigned)lane_count : 0;
  for (const char *end = strchr(text, '\n'); end && addresses->count < most;
       end = strchr(end + 1, '\n'))
    addresses->count += parse_listener(end + 1, host, &addresses->listeners[addresses->count]);
  *parsed = addresses;
  return PSLITE_OK;
}

unsigned addresses_lane_count(const struct server_addresses *addresses) {
  return addresses->lane_count;
}

const struct van_address *addresses_find(const struct server_addresses *addresses,
                                         const struct van_ops *van, unsigned lane) {
  for (size_t i = 0; i < addresses->count; i++)
    if (addresses->listeners[i].van == van && addresses->listeners[i].lane == lane)
      return &addresses->listeners[i].address;
  return NULL;
}
