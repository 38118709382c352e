/* The vans that a node may use, in order of preference. Each is opened once, when first needed.
 * Any thread may call. */
#ifndef PSLITE_VAN_VANS_H
#define PSLITE_VAN_VANS_H

#include "base/error.h"
#include "van/van.h"

struct vans;

/* Fails if PSLITE_VAN names an unknown van, or if encryption is on and no listed van can
 * encrypt. The arguments must outlive the result, and `hosts` may be filled in later. */
pslite_status vans_create(const struct settings *settings, const struct hosts *hosts,
                          struct log *log, struct memory *memory, struct vans **created,
                          struct error *error);

/* Every endpoint must be closed first. `vans` may be NULL. */
void vans_destroy(struct vans *vans);

unsigned vans_count(const struct vans *vans);
const struct van_ops *vans_ops(const struct vans *vans, unsigned index);

/* Whether the user named the vans, so that passing one over deserves a warning. */
bool vans_are_named(const struct vans *vans);

/* Tells `observer`, which must outlive `vans`, how rails are chosen. No van may be open yet. */
void vans_observe(struct vans *vans, const struct rail_observer *observer);

/* Makes the endpoints that open later leave `count` descriptors free for a scheduler in this
 * process. No endpoint may be opening during the call. */
void vans_leave_descriptors(struct vans *vans, size_t count);

/* Opens an endpoint, and the van too if this is its first. May block briefly. On several
 * rails, the endpoint has operations of its own, with the name and the traits of `vans_ops`. */
pslite_status vans_open_endpoint(struct vans *vans, unsigned index,
                                 const struct van_address *first_peer,
                                 const struct van_endpoint_config *config,
                                 struct van_endpoint **endpoint, struct error *error);

/* Lets vans_open_endpoint try a van again that this host has, but that failed to open. However many
 * callers ask, the van is tried at most once a second. */
void vans_allow_reopening(struct vans *vans, unsigned index);

/* Makes a listener's address fit for `connect` on an endpoint that does not listen. A node with one
 * rail gets the listener's matching rail; of several such, `turn` chooses one. */
void vans_narrow_address(const struct vans *vans, unsigned index, unsigned turn,
                         struct van_address *address);

#endif
