/* Checks a Roster, which is the list of all members of a job. */
#ifndef PSLITE_CONTROL_PROTOCOL_ROSTER_H
#define PSLITE_CONTROL_PROTOCOL_ROSTER_H

#include "config/settings.h"
#include "control/protocol/codec.h"

bool roster_member_is_valid(const Ctl__Member *member);

/* Returns PSLITE_PROTOCOL unless the scheduler comes first, and every rank has exactly one holder.
 */
pslite_status roster_check(const Ctl__Roster *roster, const struct settings *settings,
                           struct error *error);

#endif
