/* Which rails a node opens, how they pair with a listener's, and the listener's address. */
#include "base/text.h"
#include "van/addresses.h"
#include "van/pairing.h"
#include "van/rail_choice.h"
#include "van/sockets.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define GIGABIT UINT64_C(1000000000)

static struct van_address parse(const char *text) {
  struct van_address address;
  assert_true(van_address_parse(van_named("tcp"), text, "192.0.2.99", &address));
  return address;
}

/* The interface does not exist, so the rail has no routes beyond its subnet. */
static struct van_rail rail_at(const char *host) {
  struct van_address address = {0};
  text_append(address.text, sizeof address.text, "%s:0", host);
  assert_true(sockets_parse_address(&address));
  return (struct van_rail){
      .interface = "none", .address = address.ips[0], .mask.v4.sin_addr.s_addr = htonl(0xffffff00)};
}

TEST(eight_rails_with_long_addresses_fit_and_keep_their_hosts) {
  char text[VAN_ADDRESS_CAPACITY] = "";
  for (int i = 0; i < VAN_MAX_RAILS; i++) {
    char rail[VAN_ADDRESS_CAPACITY] = "";
    for (int j = 0; j < 4; j++)
      text_append(rail, sizeof rail, "%s[2001:db8:1111:2222:3333:4444:5555:66%d%d]:65535",
                  j ? "," : "", i, j);
    assert_true(van_address_add_rail(text, rail, VAN_MAX_RAILS, false));
  }
  struct van_address address = parse(text), last;
  assert_int_equal(van_address_count_rails(&address), VAN_MAX_RAILS);
  assert_int_equal(address.ip_count, VAN_MAX_RAILS);
  assert_true(van_address_take_rail(van_named("tcp"), &address, VAN_MAX_RAILS - 1, &last));
  assert_string_equal(net_format(&last.ips[0].any).text,
                      "[2001:db8:1111:2222:3333:4444:5555:6670]:65535");
  assert_string_equal(parse("10.0.0.1:5").text, "192.0.2.99:5");
}

TEST(an_address_with_a_bad_rail_or_too_many_is_refused) {
  const char *nine = "10.0.0.1:1|10.0.0.1:2|10.0.0.1:3|10.0.0.1:4|10.0.0.1:5|10.0.0.1:6|"
                     "10.0.0.1:7|10.0.0.1:8|10.0.0.1:9";
  const char *texts[] = {"10.0.0.1:5|", "|10.0.0.1:5", "10.0.0.1:5|nonsense", nine};
  for (size_t i = 0; i < COUNT_OF(texts); i++)
    assert_false(van_address_parse(van_named("tcp"), texts[i], NULL, &(struct van_address){0}));
}

/* Returns the partners of three rails as digits, with "-" for none. */
static struct short_text match(const char *first, const char *second, const char *third,
                               const char *listener) {
  struct van_rail rails[] = {rail_at(first), rail_at(second), rail_at(third)};
  struct van_address address = parse(listener);
  unsigned partners[COUNT_OF(rails)];
  pairing_match(van_named("tcp"), (const struct van_rail *[]){rails, rails + 1, rails + 2},
                COUNT_OF(rails), &address, partners);
  struct short_text result = {""};
  for (size_t i = 0; i < COUNT_OF(rails); i++)
    result.text[i] = partners[i] == PAIRING_NONE ? '-' : (char)('0' + partners[i]);
  return result;
}

TEST(rails_pair_by_subnet_and_else_by_position) {
  const char *listener = "10.0.1.9:5|10.0.2.9:5|10.0.3.9:5";
  assert_string_equal(match("10.0.3.1", "10.0.1.1", "10.0.2.1", listener).text, "201");
  assert_string_equal(match("10.9.1.1", "10.9.2.1", "10.9.3.1", listener).text, "012");
  assert_string_equal(match("10.0.2.1", "10.9.2.1", "10.9.3.1", listener).text, "102");
  assert_string_equal(match("10.0.1.1", "10.0.1.2", "10.0.1.3", "10.0.1.8:5|10.0.1.9:5").text,
                      "01-");
  assert_string_equal(match("10.0.1.1", "10.0.2.1", "10.0.3.1", "10.0.3.9:5|10.0.2.9:5").text,
                      "-10");
}

TEST(a_single_rail_takes_its_subnet_and_equal_ones_in_turn) {
  struct van_address listener = parse("10.0.1.9:5|10.0.2.8:5|10.0.2.9:5");
  struct van_rail matching = rail_at("10.0.2.1"), foreign = rail_at("10.9.9.1");
  for (unsigned turn = 0; turn < 4; turn++) {
    assert_int_equal(pairing_choose(van_named("tcp"), &matching, &listener, turn), 1 + turn % 2);
    assert_int_equal(pairing_choose(van_named("tcp"), &foreign, &listener, turn), 0);
    assert_int_equal(pairing_choose(van_named("tcp"), NULL, &listener, turn), 0);
  }
}

TEST(a_spare_rail_serves_only_those_who_reach_no_other_as_well) {
  char text[VAN_ADDRESS_CAPACITY] = "";
  assert_true(van_address_add_rail(text, "10.0.1.9:5", 2, false));
  assert_true(van_address_add_rail(text, "10.0.2.9:5", 2, true));
  struct van_address listener = parse(text);
  struct van_rail both = rail_at("10.0.2.1"), slow = both, foreign = rail_at("10.9.9.1");
  both.mask.v4.sin_addr.s_addr = htonl(0xffff0000);
  for (unsigned turn = 0; turn < 2; turn++) {
    assert_int_equal(pairing_choose(van_named("tcp"), &both, &listener, turn), 0);
    assert_int_equal(pairing_choose(van_named("tcp"), &slow, &listener, turn), 1);
    assert_int_equal(pairing_choose(van_named("tcp"), &foreign, &listener, turn), 1);
  }
}

/* ---- Opening: a van with the rails a, b, c and d, of which d is slow ---- */

static struct van_ops lettered;
static const char *broken_rails;
static char opened_rails[32], warnings[ERROR_CAPACITY];
static size_t pin_room;
static const char *advertised_by_d; /* NULL if the node advertises no rail's address */

size_t __wrap_memory_pin_room(struct memory *memory);
size_t __wrap_memory_pin_room(struct memory *memory) {
  (void)memory;
  return pin_room;
}

static pslite_status find_lettered(const struct van_config *config, struct van_rail *rails,
                                   unsigned *count, struct error *error) {
  (void)config, (void)error;
  for (*count = 0; *count < 4; ++*count) {
    struct van_rail *rail = &rails[*count];
    bool is_advertised = *count == 3 && advertised_by_d;
    *rail = rail_at(is_advertised ? advertised_by_d : "10.0.1.1");
    strcpy(rail->interface, (char[]){(char)('a' + *count), '\0'});
    rail->bits_per_second = *count < 3 ? 400 * GIGABIT : GIGABIT;
    rail->is_advertised = is_advertised;
  }
  return PSLITE_OK;
}

static pslite_status open_lettered(const struct van_config *config, struct van **van,
                                   struct error *error) {
  if (strstr(broken_rails, config->rail->interface))
    return FAIL(error, PSLITE_SYSTEM, "%s is broken", config->rail->interface);
  text_append(opened_rails, sizeof opened_rails, "%s%u", config->rail->interface,
              config->rail_count);
  *van = malloc(sizeof **van);
  (*van)->ops = &lettered;
  return PSLITE_OK;
}

static void close_lettered(struct van *van) {
  free(van);
}

static void record(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level;
  text_append(warnings, sizeof warnings, "%s\n", message);
}

/* Returns each rail that was opened with its `rail_count`, and "+" if workers use them all. Returns
 * the message of a failure. */
static const char *open_as(unsigned roles, unsigned named_count, const char *broken, size_t room) {
  static struct error error;
  static struct settings settings;
  lettered = (struct van_ops){.name = "lettered",
                              .reach = REGION_PINNED,
                              .find_rails = find_lettered,
                              .open = open_lettered,
                              .close_van = close_lettered};
  settings.roles = roles;
  settings.interfaces.count = named_count;
  broken_rails = broken;
  pin_room = room;
  opened_rails[0] = warnings[0] = '\0';
  struct van_config config = {.settings = &settings, .log = log_create(record, NULL)};
  struct rail_choice choice = {0};
  pslite_status status = rail_choice_open(&choice, &lettered, config, &error);
  if (status == PSLITE_OK) {
    text_append(opened_rails, sizeof opened_rails, "%s",
                choice.dialing->ops == &lettered ? "" : "+");
    choice.van->ops->close_van(choice.van);
  }
  log_destroy(config.log);
  return status == PSLITE_OK ? opened_rails : error.text;
}

TEST(a_worker_opens_the_first_rail_that_works) {
  assert_string_equal(open_as(PSLITE_WORKER, 0, "", SIZE_MAX), "a1");
  assert_string_equal(open_as(PSLITE_WORKER, 0, "ab", SIZE_MAX), "c1");
  assert_string_equal(open_as(PSLITE_WORKER, 0, "abcd", SIZE_MAX), "a is broken");
}

TEST(a_server_opens_its_fastest_rails_as_far_as_the_budget_goes) {
  assert_string_equal(open_as(PSLITE_SERVER | PSLITE_WORKER, 0, "", SIZE_MAX), "a3b3c3");
  assert_string_equal(open_as(PSLITE_SERVER, 1, "", SIZE_MAX), "a1");
  assert_string_equal(open_as(PSLITE_SERVER, 0, "a", SIZE_MAX), "b2c2");
  assert_string_equal(warnings, "");
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", 8 * MIB), "a3a1");
  assert_non_null(strstr(warnings, "listens on 1 of its 3 rails"));
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", 128 * MIB), "a3a2b2");
}

TEST(a_server_keeps_the_network_of_its_advertised_address) {
  advertised_by_d = "10.0.2.1";
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", SIZE_MAX), "a4b4c4d4");
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", 128 * MIB), "a4a2d2");
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", 8 * MIB), "a4d1");
  assert_string_equal(open_as(PSLITE_SERVER, 0, "d", 8 * MIB), "a4a1");
  assert_string_equal(open_as(PSLITE_SERVER | PSLITE_WORKER, 0, "", 128 * MIB), "a4d1");
  advertised_by_d = "10.0.1.2";
  assert_string_equal(open_as(PSLITE_SERVER, 0, "", SIZE_MAX), "a3b3c3");
  advertised_by_d = NULL;
}

TEST(named_rails_are_all_opened) {
  assert_string_equal(open_as(PSLITE_WORKER, 4, "", 8 * MIB), "a4b4c4d4+");
  assert_string_equal(open_as(PSLITE_WORKER, 4, "b", 8 * MIB), "a4c4d4+");
  assert_non_null(strstr(warnings, "without the rail b: b is broken"));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(eight_rails_with_long_addresses_fit_and_keep_their_hosts),
      cmocka_unit_test(an_address_with_a_bad_rail_or_too_many_is_refused),
      cmocka_unit_test(rails_pair_by_subnet_and_else_by_position),
      cmocka_unit_test(a_single_rail_takes_its_subnet_and_equal_ones_in_turn),
      cmocka_unit_test(a_spare_rail_serves_only_those_who_reach_no_other_as_well),
      cmocka_unit_test(a_worker_opens_the_first_rail_that_works),
      cmocka_unit_test(a_server_opens_its_fastest_rails_as_far_as_the_budget_goes),
      cmocka_unit_test(a_server_keeps_the_network_of_its_advertised_address),
      cmocka_unit_test(named_rails_are_all_opened),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
