/* The vans that a node may use, in order of preference. Each is opened once, when first needed.
 * Any thread may call. */
#ifndef PSLITE_VAN_VANS_H
#define PSLITE_VAN_VANS_H

#include "base/error.h"
#include "van/van.h"

struct vans;

/* Refuses a list that names an unknown van, or none that can encrypt where that is asked for. The
 * pointers outlive it; `hosts` may be filled in later. */
pslite_status vans_create(const struct settings *settings, const struct hosts *hosts,
                          struct log *log, struct memory *memory, struct vans **created,
                          struct error *error);

/* After every endpoint is closed. NULL is allowed. */
void vans_destroy(struct vans *vans);

unsigned vans_count(const struct vans *vans);
const struct van_ops *vans_ops(const struct vans *vans, unsigned index);

/* Whether the user named the vans, so that passing one over deserves a warning. */
bool vans_are_named(const struct vans *vans);

/* While no endpoint is opening: the next ones must leave that many descriptors for a scheduler. */
void vans_leave_descriptors(struct vans *vans, size_t count);

/* Opens an endpoint, and the van too if this is its first. May block briefly. */
pslite_status vans_open_endpoint(struct vans *vans, unsigned index,
                                 const struct van_address *first_peer,
                                 const struct van_endpoint_config *config,
                                 struct van_endpoint **endpoint, struct error *error);

#endif
