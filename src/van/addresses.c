/* The text has the number of lanes on its first line, and then "VAN LANE ADDRESS" on each line. */
#include "van/addresses.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

bool van_address_parse(const struct van_ops *van, const char *text, const char *host,
                       struct van_address *address) {
  *address = (struct van_address){0};
  if (strlen(text) >= sizeof address->text)
    return false;
  const char *colon = strrchr(text, ':');
  if (host && van->has_ports && colon)
    text_append(address->text, sizeof address->text, strchr(host, ':') ? "[%s]%s" : "%s%s", host,
                colon);
  else
    text_append(address->text, sizeof address->text, "%s", text);
  return !van->parse_address || van->parse_address(address);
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
