/* How surely a rail reaches an address, by the real kernel's routes in a namespace. */
#include "base/fixture.h"
#include "net/namespace.h"
#include "van/affinity.h"
#include "van/sockets.h"

#include <stdio.h>

/* Each of the interfaces one, two and three is alone in its subnet, as on a routed RDMA network. */
#define NETWORK                                                                                    \
  "set -e; n=0; for name in one two three; do n=$((n + 1));"                                       \
  "  ip link add $name type veth peer name far-$name; ip link set far-$name up;"                   \
  "  ip link set $name up; ip address add 10.0.$n.1/24 dev $name;"                                 \
  "  ip address add fd00:$n::1/64 dev $name nodad; done;"                                          \
  "ip route add default via 10.0.1.2;"                                                             \
  "ip route add 10.1.0.0/16 via 10.0.2.2 metric 1; ip route add 10.1.0.0/16 via 10.0.3.2 metric "  \
  "2;"                                                                                             \
  "ip rule add from 10.0.3.1 to 10.2.0.0/16 table 7; ip route add default via 10.0.3.2 table 7;"   \
  "ip route add fd01::/16 via fd00:2::2"

static union ip_address parse(const char *host) {
  struct van_address address = {0};
  snprintf(address.text, sizeof address.text, "%s", net_join(host, 1).text);
  assert_true(sockets_parse_address(&address));
  return address.ips[0];
}

static enum affinity affinity(const char *interface, const char *from, const char *to) {
  struct van_rail rail = {.address = parse(from),
                          .mask = parse(strchr(from, ':') ? "ffff:ffff::" : "255.255.255.0")};
  snprintf(rail.interface, sizeof rail.interface, "%s", interface);
  union ip_address address = parse(to);
  return affinity_of(&rail, &address);
}

static void addresses_are_compared_within_a_family(void **state) {
  (void)state;
  assert_int_equal(affinity("two", "10.0.2.1", "10.0.2.1"), AFFINITY_SAME_ADDRESS);
  assert_int_equal(affinity("two", "10.0.2.1", "10.0.2.9"), AFFINITY_SUBNET);
  assert_int_equal(affinity("two", "fd00:2::1", "fd00:2::9"), AFFINITY_SUBNET);
  assert_int_equal(affinity("two", "10.0.2.1", "fd00:2::9"), AFFINITY_OTHER_FAMILY);
}

static void every_rail_with_a_route_of_its_own_reaches_the_address(void **state) {
  (void)state;
  assert_int_equal(affinity("one", "10.0.1.1", "10.1.0.1"), AFFINITY_DEFAULT_ROUTE);
  assert_int_equal(affinity("two", "10.0.2.1", "10.1.0.1"), AFFINITY_ROUTE);
  assert_int_equal(affinity("three", "10.0.3.1", "10.1.0.1"), AFFINITY_ROUTE);
  assert_int_equal(affinity("two", "10.0.2.1", "10.2.0.1"), AFFINITY_NO_ROUTE);
  assert_int_equal(affinity("three", "10.0.3.1", "10.2.0.1"), AFFINITY_ROUTE);
  assert_int_equal(affinity("two", "fd00:2::1", "fd01::1"), AFFINITY_ROUTE);
  assert_int_equal(affinity("three", "fd00:3::1", "fd01::1"), AFFINITY_NO_ROUTE);
}

int main(int argc, char **argv) {
  if (argc == 1)
    return run_in_namespace(argv[0], NETWORK "; exec \"$0\" inside");
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(addresses_are_compared_within_a_family),
      cmocka_unit_test(every_rail_with_a_route_of_its_own_reaches_the_address)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
