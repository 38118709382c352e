#include "base/fixture.h"

#include "base/text.h"
#include "pslite/version.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>

static void a_message_can_include_the_one_before(void **state) {
  (void)state;
  errno = EPIPE;
  error_set(&thread_error, "inner %d", 1);
  assert_int_equal(FAIL(&thread_error, PSLITE_LIMIT, "outer: %s", pslite_last_error()),
                   PSLITE_LIMIT);
  assert_string_equal(pslite_last_error(), "outer: inner 1");
  assert_int_equal(errno, EPIPE);
  for (int i = 0; i < 12; i++)
    error_set(&thread_error, "%s %s", pslite_last_error(), pslite_last_error());
  assert_int_equal(strlen(pslite_last_error()), ERROR_CAPACITY - 1);
}

static void a_lack_of_descriptors_comes_with_the_limit_and_the_fix(void **state) {
  (void)state;
  error_set_errno(&thread_error, EMFILE, "could not %s", "listen");
  assert_error_says("could not listen: ");
  assert_error_says("(EMFILE)");
  assert_error_says("RLIMIT_NOFILE allows");
  assert_error_says("ulimit -n");
  error_set_errno(&thread_error, EPERM, "could not listen");
  assert_null(strstr(pslite_last_error(), "ulimit"));
}

static void the_first_failure_is_the_one_kept(void **state) {
  (void)state;
  struct failure failure = {0};
  assert_int_equal(failure_report(&failure, &thread_error), PSLITE_OK);
  failure_record(&failure, FAIL(&thread_error, PSLITE_PEER_LOST, "first"), pslite_last_error());
  failure_record(&failure, FAIL(&thread_error, PSLITE_CANCELLED, "second"), pslite_last_error());
  assert_int_equal(failure_report(&failure, &thread_error), PSLITE_PEER_LOST);
  assert_string_equal(pslite_last_error(), "first");
  failure_clear(&failure);
  assert_int_equal(failure_report(&failure, &thread_error), PSLITE_OK);
}

static void a_formatted_failure_keeps_its_own_copy_of_the_first_message(void **state) {
  (void)state;
  struct failure failure = {0};
  failure_format(&failure, PSLITE_OK, "no failure");
  assert_null(failure.message);
  char peer[] = "server 3";
  failure_format(&failure, PSLITE_PEER_LOST, "%s was lost after %d s", peer, 60);
  peer[0] = '\0';
  failure_format(&failure, PSLITE_CANCELLED, "later: %s", failure_message(&failure));
  assert_int_equal(failure.status, PSLITE_PEER_LOST);
  assert_string_equal(failure_message(&failure), "server 3 was lost after 60 s");
  failure_clear(&failure);

  failure_format(&failure, PSLITE_LIMIT, "%*s", 2 * ERROR_CAPACITY, "too long");
  assert_int_equal(strlen(failure_message(&failure)), ERROR_CAPACITY - 1);
  failure_clear(&failure);
}

static void statuses_and_the_version_have_names(void **state) {
  (void)state;
  assert_string_equal(pslite_status_name(PSLITE_PEER_LOST), "PEER_LOST");
  assert_string_equal(pslite_status_name(PSLITE_STATUS_RESERVED), "UNKNOWN");
  char version[32] = "";
  text_append(version, sizeof version, "%d.%d.%d", PSLITE_VERSION_MAJOR, PSLITE_VERSION_MINOR,
              PSLITE_VERSION_PATCH);
  assert_string_equal(pslite_version(), version);
}

struct plugin {
  pthread_barrier_t loaded;
  void (*set)(const char *message);
  const char *(*get)(void);
  char seen[64];
};

static void *use_plugin(void *context) {
  struct plugin *plugin = context;
  pthread_barrier_wait(&plugin->loaded);
  text_append(plugin->seen, sizeof plugin->seen, "[%s]", plugin->get());
  plugin->set("theirs");
  text_append(plugin->seen, sizeof plugin->seen, "[%s]", plugin->get());
  return NULL;
}

static void a_thread_older_than_dlopen_has_its_own_message(void **state) {
  (void)state;
  struct plugin plugin = {0};
  pthread_t thread;
  pthread_barrier_init(&plugin.loaded, NULL, 2);
  assert_int_equal(pthread_create(&thread, NULL, use_plugin, &plugin), 0);
  void *library = dlopen(PLUGIN_PATH, RTLD_NOW);
  assert_non_null(library);
  plugin.set = (void (*)(const char *))dlsym(library, "plugin_fail");
  plugin.get = (const char *(*)(void))dlsym(library, "pslite_last_error");
  plugin.set("ours");
  pthread_barrier_wait(&plugin.loaded);
  pthread_join(thread, NULL);
  assert_string_equal(plugin.seen, "[][theirs]");
  assert_string_equal(plugin.get(), "ours");
  pthread_barrier_destroy(&plugin.loaded);
  dlclose(library);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_message_can_include_the_one_before),
      cmocka_unit_test(a_lack_of_descriptors_comes_with_the_limit_and_the_fix),
      cmocka_unit_test(the_first_failure_is_the_one_kept),
      cmocka_unit_test(a_formatted_failure_keeps_its_own_copy_of_the_first_message),
      cmocka_unit_test(statuses_and_the_version_have_names),
      cmocka_unit_test(a_thread_older_than_dlopen_has_its_own_message),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
