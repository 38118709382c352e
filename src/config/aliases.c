/* Translates the variables of ps-lite, BytePS and launchers into values of pslite's settings. */
#include "config/table.h"

#include "base/text.h"

#include <string.h>

#define RDMA_THEN_SOCKETS "rdma,tcp,zmq"

static enum translation become(struct setting_value *value, const char *text) {
  memcpy(value->text, text, strlen(text) + 1);
  return TRANSLATION_DONE;
}

enum translation setting_from_van_type(const struct settings *settings, struct setting_value *value,
                                       struct error *error) {
  (void)error;
  (void)settings;
  static const struct {
    const char *theirs;
    const char *ours;
    const char *notice;
  } vans[] = {
      {"zmq", "zmq", NULL},
      {"ibverbs", RDMA_THEN_SOCKETS, NULL},
      {"rdma", RDMA_THEN_SOCKETS, NULL},
      {"p3", "zmq", "pslite has no p3 van, since every van honours priorities"},
      {"multivan", "zmq", "pslite has no multivan"},
      {"fabric", "fabric,tcp,zmq", NULL},
      {"ucx", RDMA_THEN_SOCKETS, "pslite has no UCX van"},
  };
  for (size_t i = 0; i < COUNT_OF(vans); i++)
    if (text_same_word(value->text, vans[i].theirs, SIZE_MAX)) {
      value->notice = vans[i].notice;
      return become(value, vans[i].ours);
    }
  return TRANSLATION_INVALID;
}

enum translation setting_from_enable_rdma(const struct settings *settings,
                                          struct setting_value *value, struct error *error) {
  bool enabled = false;
  if (setting_parse_boolean(value->text, &enabled))
    return become(value, enabled ? RDMA_THEN_SOCKETS : "shm,tcp,zmq");
  return setting_from_van_type(settings, value, error);
}

enum translation setting_from_enable_ucx(const struct settings *settings,
                                         struct setting_value *value, struct error *error) {
  bool enabled = false;
  if (!setting_parse_boolean(value->text, &enabled))
    return TRANSLATION_INVALID;
  if (!enabled)
    return TRANSLATION_UNSET;
  become(value, "ucx");
  return setting_from_van_type(settings, value, error);
}

/* A script that exports one PORT for the whole job means the scheduler's port. A server ignores
 * that value, so that it cannot take the port before the scheduler starts. */
enum translation setting_from_port(const struct settings *settings, struct setting_value *value,
                                   struct error *error) {
  (void)error;
  int64_t port = 0;
  bool is_schedulers =
      setting_parse_integer(value->text, &port) && port == settings->scheduler_port;
  return is_schedulers ? TRANSLATION_UNSET : TRANSLATION_DONE;
}

enum translation setting_from_heartbeat_timeout(const struct settings *settings,
                                                struct setting_value *value, struct error *error) {
  (void)error;
  (void)settings;
  int64_t timeout = 0;
  bool is_off = setting_parse_duration(value->text, &timeout) && timeout == 0;
  return is_off ? TRANSLATION_UNSET : TRANSLATION_DONE;
}

enum translation setting_from_verbose(const struct settings *settings, struct setting_value *value,
                                      struct error *error) {
  (void)error;
  (void)settings;
  int64_t level = 0;
  bool enabled = false;
  if (setting_parse_boolean(value->text, &enabled))
    return become(value, enabled ? "info" : "warning");
  if (!setting_parse_integer(value->text, &level) || level < 0)
    return TRANSLATION_INVALID;
  static const char *const names[] = {"warning", "info", "debug"};
  return become(value, names[min_size((size_t)level, COUNT_OF(names) - 1)]);
}

enum translation setting_from_run_id(const struct settings *settings, struct setting_value *value,
                                     struct error *error) {
  (void)error;
  (void)settings;
  return strcmp(value->text, "none") == 0 ? TRANSLATION_UNSET : TRANSLATION_DONE;
}
