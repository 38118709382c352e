#include "van/vans.h"

#include "base/clock.h"
#include "base/text.h"
#include "van/rail_choice.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define VAN_DESCRIPTORS 16 /* that a van needs in addition to those of its links */

struct choice {
  const struct van_ops *ops;
  struct rail_choice rails;
  struct failure failure; /* of the latest attempt to open it */
  int64_t tried_at;
  bool has_descriptors; /* descriptors have been reserved for all its links */
};

struct vans {
  pthread_mutex_t lock;
  struct van_config config;
  struct choice choices[MAX_VANS];
  unsigned count;
  size_t other_descriptors;
};

static pslite_status refuse_name(const char *name, struct error *error) {
  char known[128] = "";
  for (const struct van_ops *const *van = van_table; *van; van++)
    text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", (*van)->name);
  char escaped[4 * VAN_NAME_CAPACITY];
  text_escape(escaped, sizeof escaped, name, strlen(name));
  return FAIL(error, PSLITE_BAD_SETTING,
              "PSLITE_VAN names \"%s\", which is not a van. It takes a list of: %s", escaped,
              known);
}

static pslite_status choose(struct vans *vans, const struct settings *settings,
                            struct error *error) {
  const struct van_list *list = &settings->vans;
  bool encrypts = false;
  for (unsigned i = 0; list->count ? i < list->count : van_table[i] != NULL; i++) {
    const struct van_ops *ops = list->count ? van_named(list->names[i]) : van_table[i];
    if (!ops)
      return refuse_name(list->names[i], error);
    encrypts |= ops->can_encrypt;
    if (!settings->encrypt || ops->can_encrypt || ops->same_host_only)
      vans->choices[vans->count++].ops = ops;
  }
  if (settings->encrypt && !encrypts)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_ENCRYPT is on, but no van in PSLITE_VAN can encrypt. "
                "Add zmq to PSLITE_VAN, or unset it");
  return PSLITE_OK;
}

pslite_status vans_create(const struct settings *settings, const struct hosts *hosts,
                          struct log *log, struct memory *memory, struct vans **created,
                          struct error *error) {
  struct vans *vans = calloc(1, sizeof *vans);
  if (!vans)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the list of vans");
  pslite_status status = choose(vans, settings, error);
  if (status != PSLITE_OK) {
    free(vans);
    return status;
  }
  bool serves = settings->roles & PSLITE_SERVER;
  bool works = settings->roles & PSLITE_WORKER;
  size_t peers = (size_t)serves * settings->worker_count + (size_t)works * settings->server_count;
  vans->config =
      (struct van_config){.settings = settings,
                          .hosts = hosts,
                          .log = log,
                          .memory = memory,
                          .endpoint_count = (unsigned)(serves + works) * settings->threads,
                          .link_count = peers * settings->threads};
  pthread_mutex_init(&vans->lock, NULL);
  *created = vans;
  return PSLITE_OK;
}

void vans_destroy(struct vans *vans) {
  if (!vans)
    return;
  for (unsigned i = 0; i < vans->count; i++) {
    struct van *van = vans->choices[i].rails.van;
    if (van)
      van->ops->close_van(van);
    failure_clear(&vans->choices[i].failure);
  }
  pthread_mutex_destroy(&vans->lock);
  free(vans);
}

unsigned vans_count(const struct vans *vans) {
  return vans->count;
}

const struct van_ops *vans_ops(const struct vans *vans, unsigned index) {
  return vans->choices[index].ops;
}

bool vans_are_named(const struct vans *vans) {
  return vans->config.settings->vans.count > 0;
}

void vans_observe(struct vans *vans, const struct rail_observer *observer) {
  vans->config.observer = observer;
}

void vans_leave_descriptors(struct vans *vans, size_t count) {
  vans->other_descriptors = count;
}

static pslite_status reserve_descriptors(const struct vans *vans, struct choice *choice,
                                         struct error *error) {
  size_t count = vans->config.link_count * choice->rails.van->ops->descriptors + VAN_DESCRIPTORS +
                 vans->other_descriptors;
  const char *purpose = vans->other_descriptors
                            ? "the links to this node's peers, and the scheduler that runs in it"
                            : "the links to this node's peers";
  pslite_status status =
      choice->has_descriptors ? PSLITE_OK : net_reserve_descriptors(count, purpose, error);
  choice->has_descriptors = status == PSLITE_OK;
  return status;
}

static pslite_status open_van(struct vans *vans, struct choice *choice,
                              const struct van_address *first_peer, struct error *error) {
  if (choice->rails.van || choice->failure.status != PSLITE_OK)
    return failure_report(&choice->failure, error);
  struct van_config config = vans->config;
  config.first_peer = first_peer;
  /* A shortage is reported later, and only if this host has the van. */
  struct error ignored = {0};
  (void)net_reserve_descriptors(VAN_DESCRIPTORS, "a van", &ignored);
  pslite_status status = rail_choice_open(&choice->rails, choice->ops, config, error);
  choice->tried_at = clock_now();
  if (status != PSLITE_OK)
    failure_record(&choice->failure, status, error->text);
  return status;
}

pslite_status vans_open_endpoint(struct vans *vans, unsigned index,
                                 const struct van_address *first_peer,
                                 const struct van_endpoint_config *config,
                                 struct van_endpoint **endpoint, struct error *error) {
  struct choice *choice = &vans->choices[index];
  pthread_mutex_lock(&vans->lock);
  pslite_status status = open_van(vans, choice, first_peer, error);
  if (status == PSLITE_OK)
    status = reserve_descriptors(vans, choice, error);
  struct van *van = config->listens ? choice->rails.van : choice->rails.dialing;
  if (status == PSLITE_OK)
    status = van->ops->open_endpoint(van, config, endpoint, error);
  pthread_mutex_unlock(&vans->lock);
  return status;
}

void vans_narrow_address(const struct vans *vans, unsigned index, unsigned turn,
                         struct van_address *address) {
  rail_choice_narrow(&vans->choices[index].rails, vans->choices[index].ops, turn, address);
}

void vans_allow_reopening(struct vans *vans, unsigned index) {
  struct choice *choice = &vans->choices[index];
  pthread_mutex_lock(&vans->lock);
  if (choice->failure.status != PSLITE_UNAVAILABLE && clock_now() - choice->tried_at >= SECOND)
    failure_clear(&choice->failure);
  pthread_mutex_unlock(&vans->lock);
}
