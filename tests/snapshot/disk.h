/* Stands between the library and the files below one folder, to see, delay or fail each call. The
 * test programs are linked with --wrap for these calls. */
#ifndef PSLITE_TESTS_SNAPSHOT_DISK_H
#define PSLITE_TESTS_SNAPSHOT_DISK_H

/* Runs before a call such as "pwrite", on the caller's thread. It returns the errno with which the
 * call is to fail, or 0. */
typedef int (*disk_hook)(const char *call, const char *path);

/* A NULL `hook` ends the watch. `folder` must stay valid. */
void disk_watch(const char *folder, disk_hook hook);

#endif
