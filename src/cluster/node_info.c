#include "cluster/node_info.h"

#include "base/text.h"

#include <string.h>

int node_info_rank(const struct node_info *node, unsigned role) {
  if (!(node->roles & role))
    return -1;
  if (role == PSLITE_SCHEDULER)
    return 0;
  return role == PSLITE_SERVER ? node->server_rank : node->worker_rank;
}

struct node_name node_info_name(const struct node_info *node) {
  struct node_name name = {""};
  if (node->roles == PSLITE_SCHEDULER)
    text_append(name.text, sizeof name.text, "the scheduler");
  if (node->roles == PSLITE_GUEST && node->incarnation)
    text_append(name.text, sizeof name.text, "guest %u", node->incarnation);
  else if (node->roles == PSLITE_GUEST)
    text_append(name.text, sizeof name.text, "a guest");
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    if (!(node->roles & role))
      continue;
    const char *separator = *name.text ? " and " : "";
    int rank = node_info_rank(node, role);
    if (rank < 0)
      text_append(name.text, sizeof name.text, "%s%s", *separator ? separator : "a ",
                  role_name(role));
    else
      text_append(name.text, sizeof name.text, "%s%s %d", separator, role_name(role), rank);
  }
  text_append(name.text, sizeof name.text, " at %s", node->host);
  return name;
}

/* Whether an entry of the list names `host`. An entry is "HOST", "HOST:PORT", "[HOST]" or
 * "[HOST]:PORT". */
static bool entry_is(const char *entry, size_t length, const char *host) {
  const char *end = entry + length;
  const char *colon = memchr(entry, ':', length);
  const char *bracket = memchr(entry, ']', length);
  if (*entry == '[' && bracket) {
    entry++;
    end = bracket;
  } else if (colon && colon == memrchr(entry, ':', length)) {
    end = colon;
  }
  length = (size_t)(end - entry);
  return length && strlen(host) == length && !strncasecmp(entry, host, length);
}

int find_host_position(const char *list, const char *host, const char *host_name) {
  static const char separators[] = ", \t";
  for (int position = 0;; position++) {
    list += strspn(list, separators);
    size_t length = strcspn(list, separators);
    if (!length)
      return -1;
    if (entry_is(list, length, host) || entry_is(list, length, host_name))
      return position;
    list += length;
  }
}
