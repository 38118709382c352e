#include "base/fixture.h"
#include "net/namespace.h"

#include "net/net.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* These run in a network namespace of their own, with this network and the resolver below. */
#define NETWORK                                                                                    \
  "PATH=$PATH:/usr/sbin:/sbin; set -e; ip link set lo up;"                                         \
  "ip link add side0 type veth peer name main0; ip link add down0 type veth peer name bare0;"      \
  "ip addr add 192.0.2.7/24 dev side0; ip addr add 2001:db8::7/64 dev side0 nodad;"                \
  "ip addr add 198.51.100.7/24 dev main0; ip link set side0 up; ip link set main0 up;"             \
  "ip link set bare0 up; ip route add default via 198.51.100.1"

static const char *const names[][3] = {
    {"localhost", "::1", "127.0.0.1"}, {"debian.invalid", "127.0.1.1"},
    {"here.invalid", "192.0.2.7"},     {"dual.invalid", "2001:db8::7", "192.0.2.7"},
    {"six.invalid", "2001:db8::9"},    {"service.invalid", "203.0.113.5"},
    {"late.invalid", "192.0.2.9"},
};

static int failures_left;

int __real_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found);
int __wrap_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found);
void __real_freeaddrinfo(struct addrinfo *found);
void __wrap_freeaddrinfo(struct addrinfo *found);

int __wrap_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found) {
  if (hints->ai_flags & AI_NUMERICHOST)
    return __real_getaddrinfo(name, service, hints, found);
  if (failures_left > 0) {
    failures_left--;
    return EAI_AGAIN;
  }
  struct addrinfo numeric = *hints;
  numeric.ai_flags |= AI_NUMERICHOST;
  for (size_t i = 0; i < COUNT_OF(names); i++)
    if (strcmp(name, names[i][0]) == 0 &&
        __real_getaddrinfo(names[i][1], service, &numeric, found) == 0)
      return names[i][2] ? __real_getaddrinfo(names[i][2], service, &numeric, &(*found)->ai_next)
                         : 0;
  return EAI_NONAME;
}

void __wrap_freeaddrinfo(struct addrinfo *found) {
  for (struct addrinfo *next; found; found = next) {
    next = found->ai_next;
    found->ai_next = NULL;
    __real_freeaddrinfo(found);
  }
}

static struct hosts hosts;

static pslite_status find_hosts(int64_t patience, const char *const *given) {
  assert_success(read_lists(given, LIST(JOB)));
  struct log *log = recording_log();
  pslite_status status =
      net_find_hosts(&parsed, log, clock_now() + patience, &hosts, &thread_error);
  log_destroy(log);
  return status;
}

/* "SCHEDULER ADVERTISED LISTENING", or the error. */
static const char *outcome(const char *const *given) {
  static char text[sizeof hosts];
  if (find_hosts(0, given) != PSLITE_OK)
    return pslite_last_error();
  snprintf(text, sizeof text, "%s %s %s", hosts.scheduler, hosts.advertised, hosts.listening);
  return text;
}

#define WORKER(...) outcome(LIST("DMLC_PS_ROOT_URI=" __VA_ARGS__))
#define SCHEDULER(...) outcome(LIST("DMLC_ROLE=scheduler", "DMLC_PS_ROOT_URI=" __VA_ARGS__))

static void a_loopback_root_keeps_everything_on_loopback(void **state) {
  (void)state;
  static const char all[] = "127.0.0.1 127.0.0.1 127.0.0.1";
  assert_string_equal(WORKER("127.0.0.1"), all);
  assert_string_equal(WORKER("localhost"), all);
  assert_string_equal(WORKER("[::1]"), "::1 ::1 ::1");
  assert_string_equal(WORKER("localhost", "DMLC_NODE_HOST=203.0.113.5"),
                      "127.0.0.1 203.0.113.5 127.0.0.1");
  assert_string_equal(SCHEDULER("localhost"), all);
  assert_string_equal(SCHEDULER("127.0.0.1", "DMLC_USE_KUBERNETES=1"), all);
  assert_string_equal(SCHEDULER("::1"), "::1 ::1 ::1");
}

static void a_node_uses_the_interface_that_routes_to_the_scheduler(void **state) {
  (void)state;
  assert_string_equal(WORKER("192.0.2.9"), "192.0.2.9 192.0.2.7 192.0.2.7");
  assert_string_equal(WORKER("service.invalid"), "203.0.113.5 198.51.100.7 198.51.100.7");
  assert_string_equal(WORKER("six.invalid"), "2001:db8::9 2001:db8::7 2001:db8::7");
  assert_string_equal(logged, "");
}

static void a_scheduler_without_a_route_is_named(void **state) {
  (void)state;
  assert_contains(WORKER("2001:db8:1::1"), "no route to the scheduler at 2001:db8:1::1");
  assert_error_says("side0 (192.0.2.7, 2001:db8::7)");
}

static void a_chosen_interface_wins_over_the_route(void **state) {
  (void)state;
  assert_string_equal(WORKER("192.0.2.9", "DMLC_INTERFACE=main0"),
                      "192.0.2.9 198.51.100.7 198.51.100.7");
  assert_string_equal(WORKER("127.0.0.1", "DMLC_INTERFACE=side0"), "127.0.0.1 192.0.2.7 192.0.2.7");
  assert_string_equal(WORKER("::1", "DMLC_INTERFACE=side0"), "::1 2001:db8::7 2001:db8::7");
}

static void an_unusable_interface_is_refused_with_those_there_are(void **state) {
  (void)state;
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=eth9"),
                  "DMLC_INTERFACE is \"eth9\", but there is no such");
  assert_error_says("main0 (198.51.100.7)");
  assert_error_says("down0 (down)");
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=down0"), "is down");
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=bare0"), "has no address");
}

static void the_first_usable_interface_of_a_list_gives_the_address(void **state) {
  (void)state;
  assert_string_equal(WORKER("192.0.2.9", "DMLC_INTERFACE=main0 , side0,main0,"),
                      "192.0.2.9 198.51.100.7 198.51.100.7");
  assert_string_equal(logged, "");
  assert_string_equal(WORKER("192.0.2.9", "DMLC_INTERFACE=down0,eth9,main0,side0"),
                      "192.0.2.9 198.51.100.7 198.51.100.7");
  assert_contains(logged, "lists \"down0\", but that interface is down");
  assert_contains(logged, "lists \"eth9\", but there is no such");
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=eth8,eth9"),
                  "\"eth8\", but there is no such interface.");
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=main0;down0"), "commas");
  assert_contains(WORKER("192.0.2.9", "DMLC_INTERFACE=main0 down0"), "commas");
}

static void a_node_that_has_its_address_only_warns_of_the_interface(void **state) {
  (void)state;
  assert_string_equal(SCHEDULER("192.0.2.7", "DMLC_INTERFACE=eth9"),
                      "192.0.2.7 192.0.2.7 192.0.2.7");
  assert_contains(logged, "no such interface");
  assert_string_equal(WORKER("192.0.2.9", "DMLC_INTERFACE=eth9", "DMLC_NODE_HOST=192.0.2.7"),
                      "192.0.2.9 192.0.2.7 192.0.2.7");
  assert_contains(logged, "goes on without it");
}

static void the_node_host_is_a_name_or_an_address(void **state) {
  (void)state;
  assert_string_equal(WORKER("203.0.113.5", "DMLC_NODE_HOST=here.invalid"),
                      "203.0.113.5 192.0.2.7 192.0.2.7");
  assert_string_equal(WORKER("six.invalid", "DMLC_NODE_HOST=dual.invalid"),
                      "2001:db8::9 2001:db8::7 2001:db8::7");
  assert_string_equal(WORKER("192.0.2.9", "DMLC_NODE_HOST=0.0.0.0"), "192.0.2.9 192.0.2.7 0.0.0.0");
}

static void listening_and_advertised_addresses_can_differ(void **state) {
  (void)state;
  assert_string_equal(WORKER("192.0.2.9", "DMLC_NODE_HOST=203.0.113.5"),
                      "192.0.2.9 203.0.113.5 0.0.0.0");
  assert_string_equal(WORKER("192.0.2.9", "DMLC_NODE_HOST=203.0.113.5", "DMLC_INTERFACE=main0"),
                      "192.0.2.9 203.0.113.5 198.51.100.7");
  assert_string_equal(WORKER("192.0.2.9", "PSLITE_LISTEN_HOST=::"), "192.0.2.9 192.0.2.7 ::");
  assert_string_equal(WORKER("192.0.2.9", "PSLITE_LISTEN_HOST=198.51.100.7"),
                      "192.0.2.9 198.51.100.7 198.51.100.7");
  assert_contains(WORKER("192.0.2.9", "PSLITE_LISTEN_HOST=203.0.113.5"),
                  "can't listen on 203.0.113.5");
}

static void a_name_that_is_loopback_here_only_is_never_advertised(void **state) {
  (void)state;
  assert_string_equal(SCHEDULER("debian.invalid"), "127.0.1.1 127.0.1.1 ::");
  assert_string_equal(WORKER("debian.invalid"), "127.0.1.1 198.51.100.7 ::");
  assert_string_equal(WORKER("192.0.2.9", "DMLC_NODE_HOST=debian.invalid"),
                      "192.0.2.9 192.0.2.7 192.0.2.7");
}

static void the_scheduler_listens_where_its_name_leads(void **state) {
  (void)state;
  assert_string_equal(SCHEDULER("192.0.2.7"), "192.0.2.7 192.0.2.7 192.0.2.7");
  assert_string_equal(SCHEDULER("here.invalid"), "192.0.2.7 192.0.2.7 ::");
  assert_string_equal(SCHEDULER("here.invalid", "PSLITE_ALLOW_ANYONE=1"),
                      "192.0.2.7 192.0.2.7 192.0.2.7");
  assert_string_equal(SCHEDULER("dual.invalid"), "192.0.2.7 192.0.2.7 ::");
  assert_string_equal(SCHEDULER("0.0.0.0"), "127.0.0.1 127.0.0.1 ::");
  assert_string_equal(SCHEDULER("service.invalid", "PSLITE_LISTEN_HOST=192.0.2.7"),
                      "203.0.113.5 203.0.113.5 192.0.2.7");
  assert_string_equal(SCHEDULER("service.invalid"), "203.0.113.5 203.0.113.5 ::");
  assert_contains(logged, "203.0.113.5, which is not an address of this host");
}

static void on_kubernetes_the_scheduler_listens_before_its_name_resolves(void **state) {
  (void)state;
  assert_string_equal(SCHEDULER("never.invalid", "DMLC_USE_KUBERNETES=1"),
                      "198.51.100.7 198.51.100.7 ::");
  assert_contains(SCHEDULER("never.invalid"), "did not resolve");
}

static void a_name_is_tried_until_it_resolves(void **state) {
  (void)state;
  failures_left = 2;
  assert_success(find_hosts(100 * SECOND, LIST("DMLC_PS_ROOT_URI=late.invalid")));
  assert_string_equal(hosts.scheduler, "192.0.2.9");
  assert_contains(logged, "DMLC_PS_ROOT_URI is \"late.invalid\", which does not resolve yet");
}

static void a_name_that_never_resolves_fails_at_the_deadline(void **state) {
  (void)state;
  int64_t start = clock_now();
  assert_int_equal(find_hosts(SECOND / 4, LIST("DMLC_NODE_HOST=never.invalid")), PSLITE_TIMED_OUT);
  assert_true(clock_now() - start >= SECOND / 4);
  assert_error_says("DMLC_NODE_HOST is \"never.invalid\", which did not resolve");
  assert_error_says("PSLITE_START_TIMEOUT");
}

int main(int argc, char **argv) {
  if (argc == 1)
    return run_in_namespace(argv[0], NETWORK "; exec \"$0\" inside");
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_loopback_root_keeps_everything_on_loopback),
      cmocka_unit_test(a_node_uses_the_interface_that_routes_to_the_scheduler),
      cmocka_unit_test(a_scheduler_without_a_route_is_named),
      cmocka_unit_test(a_chosen_interface_wins_over_the_route),
      cmocka_unit_test(an_unusable_interface_is_refused_with_those_there_are),
      cmocka_unit_test(the_first_usable_interface_of_a_list_gives_the_address),
      cmocka_unit_test(a_node_that_has_its_address_only_warns_of_the_interface),
      cmocka_unit_test(the_node_host_is_a_name_or_an_address),
      cmocka_unit_test(listening_and_advertised_addresses_can_differ),
      cmocka_unit_test(a_name_that_is_loopback_here_only_is_never_advertised),
      cmocka_unit_test(the_scheduler_listens_where_its_name_leads),
      cmocka_unit_test(on_kubernetes_the_scheduler_listens_before_its_name_resolves),
      cmocka_unit_test(a_name_is_tried_until_it_resolves),
      cmocka_unit_test(a_name_that_never_resolves_fails_at_the_deadline),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
