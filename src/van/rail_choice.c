#include "van/rail_choice.h"

#include "base/text.h"
#include "van/addresses.h"
#include "van/affinity.h"
#include "van/pairing.h"
#include "van/rails/join.h"
#include "van/ranking.h"

#include <string.h>

/* Memory is pinned once for each rail. A server therefore takes a rail that the user has not named
 * only if the limit on pinned memory leaves each rail this much. */
#define ROOM_FOR_A_RAIL (64 * MIB)

static bool are_named(const struct van_config *config) {
  return config->settings->interfaces.count > 1;
}

/* Some workers may share no network with a server but that of its advertised address. */
static bool is_indispensable(const struct van_rail *rail, const struct van_rail *first) {
  return rail->is_advertised && affinity_of(first, &rail->address) < AFFINITY_SUBNET;
}

/* Lists the rail `first` and those after it that the node would use beside it. */
static void list_rails(const struct van_ops *ops, const struct van_config *config,
                       const struct van_rail *first, const struct van_rail *end,
                       struct opened_rails *rails) {
  const struct settings *settings = config->settings;
  bool serves_on_all = (settings->roles & PSLITE_SERVER) && settings->interfaces.count == 0 &&
                       (ops->reach & REGION_PINNED);
  rails->count = 0;
  for (const struct van_rail *rail = first; rail < end; rail++)
    if (rail == first || are_named(config) ||
        (serves_on_all &&
         (rail->bits_per_second >= first->bits_per_second || is_indispensable(rail, first))))
      rails->rails[rails->count++] = rail;
}

static pslite_status open_on(const struct van_ops *ops, const struct van_config *config,
                             struct van **van, struct error *error) {
  pslite_status status = ops->open(config, van, error);
  if (config->observer)
    config->observer->hear(config->observer->context, config->rail,
                           status == PSLITE_OK ? NULL : error->text);
  return status;
}

static void report_short_budget(const struct van_ops *ops, const struct van_config *config,
                                unsigned count, unsigned wanted) {
  char limit[512] = "";
  memory_describe_limit(limit, sizeof limit);
  log_write(config->log, PSLITE_LOG_WARNING,
            "the %s van listens on %u of its %u rails, because memory is pinned once for each: "
            "%s.\n  The job continues; the workers share fewer adapters.\n  %s",
            ops->name, count, wanted, limit, memory_limit_fix());
}

/* Keeps `count` of the rails, among them one that is indispensable. A joint node keeps that one
 * alone, because it connects from its first rail, on whose network its peers may not listen. */
static void cut_rails(const struct van_config *config, unsigned count, struct opened_rails *rails) {
  for (unsigned i = 1; i < rails->count; i++)
    if (is_indispensable(rails->rails[i], rails->rails[0])) {
      count = config->settings->roles & PSLITE_WORKER ? 1 : count;
      if (i >= count)
        rails->rails[count - 1] = rails->rails[i];
      break;
    }
  rails->count = count;
}

/* The budget is known only once a device is open. If it is short, the van is opened again, to plan
 * for fewer rails. */
static pslite_status open_first(const struct van_ops *ops, struct van_config *config,
                                struct opened_rails *rails, struct error *error) {
  config->rail = rails->rails[0];
  config->rail_count = rails->count;
  pslite_status status = open_on(ops, config, &rails->vans[0], error);
  if (status != PSLITE_OK || rails->count == 1 || are_named(config))
    return status;
  size_t affordable = max_size(memory_pin_room(config->memory) / ROOM_FOR_A_RAIL, 1);
  if (affordable >= rails->count)
    return PSLITE_OK;
  ops->close_van(rails->vans[0]);
  cut_rails(config, (unsigned)affordable, rails);
  report_short_budget(ops, config, rails->count, config->rail_count);
  config->rail_count = rails->count;
  const struct van_rail *best = config->rail;
  if (rails->rails[0] != best) {
    config->rail = rails->rails[0];
    if (open_on(ops, config, &rails->vans[0], error) == PSLITE_OK) {
      ranking_pass_over(config, best, "the memlock limit leaves room only for the advertised rail");
      return PSLITE_OK;
    }
    config->rail = rails->rails[0] = best;
  }
  return ops->open(config, &rails->vans[0], error);
}

static void report_skipped(const struct van_ops *ops, const struct van_config *config,
                           const struct van_rail *rail, const struct error *cause) {
  log_write(config->log, are_named(config) ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
            "the %s van goes on without the rail %s: %s", ops->name, van_rail_name(rail),
            cause->text);
}

static void open_others(const struct van_ops *ops, struct van_config config,
                        struct opened_rails *rails) {
  rails->count = 1;
  for (unsigned i = 1; i < config.rail_count; i++) {
    struct error cause;
    config.rail = rails->rails[i];
    if (open_on(ops, &config, &rails->vans[rails->count], &cause) == PSLITE_OK)
      rails->rails[rails->count++] = config.rail;
    else
      report_skipped(ops, &config, config.rail, &cause);
  }
}

static pslite_status open_rails(const struct van_ops *ops, struct van_config *config,
                                const struct van_rail *found, unsigned count,
                                struct opened_rails *rails, struct error *error) {
  pslite_status failure = PSLITE_OK;
  for (unsigned i = 0; i < count; i++) {
    struct error cause;
    list_rails(ops, config, found + i, found + count, rails);
    pslite_status status = open_first(ops, config, rails, &cause);
    if (status == PSLITE_OK) {
      if (i > 0)
        report_skipped(ops, config, found, error);
      open_others(ops, *config, rails);
      return PSLITE_OK;
    }
    if (i == 0)
      failure = FAIL(error, status, "%s", cause.text);
  }
  return failure;
}

pslite_status rail_choice_open(struct rail_choice *choice, const struct van_ops *ops,
                               struct van_config config, struct error *error) {
  /* A van can read the text of one rail only. The IP addresses are still those of all rails. */
  struct van_address peer;
  if (config.first_peer) {
    peer = *config.first_peer;
    peer.text[strcspn(peer.text, VAN_RAIL_SEPARATOR)] = '\0';
    config.first_peer = &peer;
  }
  unsigned count = 0;
  struct opened_rails rails = {0};
  pslite_status status =
      ops->find_rails ? ops->find_rails(&config, choice->found, &count, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = count ? open_rails(ops, &config, choice->found, count, &rails, error)
                   : ops->open(&config, &rails.vans[0], error);
  struct van *van = rails.vans[0];
  if (status == PSLITE_OK && rails.count > 1)
    status = rails_join(&config, &rails, &van, error);
  if (status != PSLITE_OK)
    return status;
  choice->van = van;
  choice->dialing = are_named(&config) ? van : rails.vans[0];
  choice->first = rails.rails[0];
  return PSLITE_OK;
}

void rail_choice_narrow(const struct rail_choice *choice, const struct van_ops *ops, unsigned turn,
                        struct van_address *address) {
  if (choice->dialing->ops != ops || van_address_count_rails(address) == 1)
    return;
  struct van_address listener = *address;
  van_address_take_rail(ops, &listener, pairing_choose(ops, choice->first, &listener, turn),
                        address);
}
