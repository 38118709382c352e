/* The token, the log and the settings of the jobs that two hosts form for their check. */
#include "doctor/two_hosts.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define CODE_LENGTH 20 /* characters of 5 bits each */
#define CODE_GROUP 4

#define MAX_SETTINGS 16
#define SETTING_CAPACITY 320

/* ---- The token ---- */

static bool is_set(const char *name) {
  const char *value = getenv(name);
  return value && value[0];
}

static bool make_code(char *code) {
  static const char alphabet[] = "0123456789abcdefghjkmnpqrstvwxyz";
  unsigned char bytes[CODE_LENGTH];
  if (getrandom(bytes, sizeof bytes, 0) != sizeof bytes) {
    perror("pslite doctor: cannot make a code");
    return false;
  }
  fputs("When it asks for the code, type: ", stderr);
  for (size_t i = 0; i < CODE_LENGTH; i++) {
    code[i] = alphabet[bytes[i] % (sizeof alphabet - 1)];
    fprintf(stderr, "%s%c", i && i % CODE_GROUP == 0 ? "-" : "", code[i]);
  }
  fputc('\n', stderr);
  return true;
}

static bool read_code(char *code) {
  fputs("The code that the other host shows: ", stderr);
  size_t length = 0;
  for (int letter; length <= CODE_LENGTH && (letter = getchar()) != EOF && letter != '\n';)
    if (isalnum(letter))
      code[length++] = (char)tolower(letter);
  if (length != CODE_LENGTH)
    fprintf(stderr,
            "\npslite doctor: a code has %d letters and digits. To run without one, set "
            "PSLITE_TOKEN_FILE on both hosts\n",
            CODE_LENGTH);
  return length == CODE_LENGTH;
}

bool two_hosts_share_token(const struct two_hosts *options) {
  if (is_set("PSLITE_TOKEN") || is_set("PSLITE_TOKEN_FILE"))
    return true;
  char code[CODE_LENGTH + 2] = "";
  return (options->listens ? make_code(code) : read_code(code)) &&
         setenv("PSLITE_TOKEN", code, 1) == 0;
}

/* ---- The log of a child ---- */

static atomic_bool saw_rail_down;

/* Puts the host's name in place of the node's, which means nothing to a reader of the report. */
static void print_log(void *context, pslite_log_level level, const char *message) {
  const struct two_hosts *options = context;
  const char *after_name = strstr(message, ": ");
  message = after_name ? after_name + 2 : message;
  printf("host %c: %s\n", options->listens ? 'A' : 'B', message);
  if (level <= PSLITE_LOG_WARNING && strstr(message, "the rail ") == message &&
      strstr(message, " is down: "))
    saw_rail_down = true;
}

bool two_hosts_saw_rail_down(void) {
  return saw_rail_down;
}

/* ---- The settings ---- */

struct settings {
  char texts[MAX_SETTINGS][SETTING_CAPACITY];
  const char *list[MAX_SETTINGS + 1];
  size_t count;
};

static void set_text(struct settings *settings, const char *name, const char *value) {
  char *text = settings->texts[settings->count];
  (void)snprintf(text, SETTING_CAPACITY, "%s=%s", name, value);
  settings->list[settings->count++] = text;
}

static void set_number(struct settings *settings, const char *name, double value) {
  char text[32];
  (void)snprintf(text, sizeof text, "%g", value);
  set_text(settings, name, text);
}

/* An address in the environment would take the place of the rail's. */
static void keep_to_rail(struct settings *settings, const char *rail) {
  set_text(settings, "DMLC_INTERFACE", rail);
  (void)unsetenv("DMLC_NODE_HOST");
  (void)unsetenv("PSLITE_LISTEN_HOST");
}

/* The host that listens waits for a person, so its first job keeps the library's long timeout. */
pslite_status two_hosts_join(const struct two_hosts *options, pslite_node **node) {
  const char *step = options->step, *slash = step ? strchr(step, '/') : NULL;
  char van[VAN_CAPACITY] = "";
  if (step)
    (void)snprintf(van, sizeof van, "%.*s", (int)strcspn(step, "/"), step);
  struct settings settings = {0};
  if (slash && options->has_rail)
    keep_to_rail(&settings, slash + 1);
  set_text(&settings, "DMLC_ROLE", step ? "joint" : "worker");
  set_number(&settings, "DMLC_NUM_SERVER", step ? 2 : 0);
  set_number(&settings, "DMLC_NUM_WORKER", 2);
  set_text(&settings, "DMLC_PS_ROOT_URI", options->address);
  set_number(&settings, "DMLC_PS_ROOT_PORT", (double)options->port + (step != NULL));
  set_number(&settings, "PSLITE_RANK", !options->listens);
  set_number(&settings, "PSLITE_EMBED_SCHEDULER", 1);
  set_text(&settings, "PSLITE_JOB_ID", step ? step : "doctor");
  set_number(&settings, "PSLITE_REJOIN_TIMEOUT", 0);
  set_number(&settings, "PSLITE_PEER_TIMEOUT", (double)options->timeout);
  if (step || !options->listens)
    set_number(&settings, "PSLITE_START_TIMEOUT", (double)options->timeout);
  if (step)
    set_text(&settings, "PSLITE_VAN", van);
  if (step && strcmp(van, "zmq") != 0) /* only zmq can encrypt, and only patterns are sent */
    set_number(&settings, "PSLITE_ENCRYPT", 0);
  pslite_options start = {.struct_size = sizeof start,
                          .settings = settings.list,
                          .log = step ? print_log : NULL,
                          .context = (void *)options};
  return pslite_start(&start, node);
}
