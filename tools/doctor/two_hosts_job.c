/* The token and the settings of the jobs that two hosts form for their check. */
#include "doctor/two_hosts.h"

#include <ctype.h>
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

/* The host that listens waits for a person, so its first job keeps the library's long timeout. */
pslite_status two_hosts_join(const struct two_hosts *options, pslite_node **node) {
  const char *van = options->step;
  struct settings settings = {0};
  set_text(&settings, "DMLC_ROLE", van ? "joint" : "worker");
  set_number(&settings, "DMLC_NUM_SERVER", van ? 2 : 0);
  set_number(&settings, "DMLC_NUM_WORKER", 2);
  set_text(&settings, "DMLC_PS_ROOT_URI", options->address);
  set_number(&settings, "DMLC_PS_ROOT_PORT", (double)options->port + (van != NULL));
  set_number(&settings, "PSLITE_RANK", !options->listens);
  set_number(&settings, "PSLITE_EMBED_SCHEDULER", 1);
  set_text(&settings, "PSLITE_JOB_ID", van ? van : "doctor");
  set_number(&settings, "PSLITE_REJOIN_TIMEOUT", 0);
  set_number(&settings, "PSLITE_PEER_TIMEOUT", (double)options->timeout);
  if (van || !options->listens)
    set_number(&settings, "PSLITE_START_TIMEOUT", (double)options->timeout);
  if (van)
    set_text(&settings, "PSLITE_VAN", van);
  if (van && strcmp(van, "zmq") != 0) /* only zmq can encrypt, and only patterns are sent */
    set_number(&settings, "PSLITE_ENCRYPT", 0);
  return pslite_start(
      &(pslite_options){.struct_size = sizeof(pslite_options), .settings = settings.list}, node);
}
