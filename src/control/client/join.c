/* Writes the message with which a node asks for a place in the job. */
#include "control/client/client.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "pslite/version.h"

#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

static struct packet *encode_join(const struct control_config *config, const char *addresses,
                                  const char *failure) {
  const struct settings *settings = config->settings;
  struct machine_id machine = net_machine_id();
  char reason[MAX_REASON_SIZE] = "";
  if (failure)
    (void)snprintf(reason, sizeof reason, "%s", *failure ? failure : "it gave no reason");
  Ctl__Join join = CTL__JOIN__INIT;
  join.magic = CONTROL_MAGIC;
  join.version = CONTROL_VERSION;
  join.roles = settings->is_guest ? PSLITE_GUEST : settings->roles;
  join.rank = settings->rank;
  join.server_count = (uint32_t)settings->server_count;
  join.worker_count = (uint32_t)settings->worker_count;
  join.job_id = (char *)settings->job_id;
  join.names_job = settings_name_job(settings);
  join.follows_scheduler = config->hosts->follows_scheduler;
  join.threads = (uint32_t)settings->threads;
  join.replicas = (uint32_t)settings->replicas;
  join.adds_server = settings->joins;
  join.encrypt = settings->encrypt;
  join.host = (char *)config->hosts->advertised;
  join.host_name = (char *)settings->node_host;
  join.host_position = find_host_position(settings->ordered_hosts, join.host, join.host_name);
  join.machine = machine.text;
  join.addresses = (char *)(addresses ? addresses : "");
  join.peer_timeout = settings->peer_timeout;
  join.rejoin_timeout = settings->rejoin_timeout;
  join.failure = reason;
  struct utsname system;
  if (uname(&system) == 0)
    join.own_name = system.nodename;
  join.process_id = getpid();
  join.release = (char *)pslite_version();
  return codec_encode(TO_SCHEDULER(JOIN, join, &join));
}

pslite_status client_prepare_join(struct client *client, const char *addresses, const char *failure,
                                  struct error *error) {
  if (addresses && strlen(addresses) > CONTROL_MAX_ADDRESSES)
    return FAIL(error, PSLITE_LIMIT, "this server's addresses take %s, and the limit is %s",
                size_text(strlen(addresses)).text, size_text(CONTROL_MAX_ADDRESSES).text);
  codec_free(client->join);
  client->join = encode_join(&client->config, addresses, failure);
  if (!client->join)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to ask the scheduler for a place");
  return PSLITE_OK;
}
