/* pslite._core is the part of the Python package that is written in C. The package checks all
 * addresses and sizes before it passes them here. This module guarantees three things:
 * - No call reaches a node that has been freed, or that belongs to a parent process.
 * - A buffer stays alive while the library may use it, even after a KeyboardInterrupt.
 * - A thread that completes a request never waits for the GIL.
 * The GIL guards every field that is not atomic. A function needs the GIL unless it says not. */
#ifndef PSLITE_PYTHON_CORE_H
#define PSLITE_PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pslite/pslite.h>

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

/* A wait checks for signals at least this often, in seconds. */
#define SIGNAL_CHECK_INTERVAL 0.05

/* Runs `statement` without the GIL. */
#define WITHOUT_GIL(statement)                                                                     \
  do {                                                                                             \
    PyThreadState *saved_state = PyEval_SaveThread();                                              \
    statement;                                                                                     \
    PyEval_RestoreThread(saved_state);                                                             \
  } while (0)

extern PyTypeObject *node_type, *ticket_type, *request_type, *command_type, *block_type;
extern PyType_Spec node_spec, ticket_spec, request_spec, command_spec, block_spec;
extern PyMethodDef node_functions[], ticket_functions[], worker_functions[], server_functions[],
    command_functions[], peer_functions[], memory_functions[], exit_functions[], host_functions[];
extern PyMethodDef snapshot_functions[], table_functions[], publishing_functions[];
extern PyMethodDef communicator_functions[], sealing_functions[], inspect_functions[];

/* ---- module.c ---- */

/* How many forks lie between the first process and this one. A node whose own count differs belongs
 * to a parent process. */
extern unsigned fork_count;

/* Whether this process has raised a pslite.Error for a lost node. */
extern bool has_raised_loss;

/* Returns a new pslite.Error, for the caller to raise. */
PyObject *new_error(pslite_status status, const char *message);

/* Both raise pslite.Error and return NULL. check_status takes the message from pslite_last_error(),
 * and returns None for PSLITE_OK. */
PyObject *raise_error(pslite_status status, const char *message);
PyObject *check_status(pslite_status status);

/* Converters for the format "O&" of PyArg_ParseTuple. to_pointer reads an int as an address.
 * to_deadline reads a timeout in seconds, or None, as a time on the clock of now(). */
int to_pointer(PyObject *object, void *pointer);
int to_deadline(PyObject *object, void *deadline);

/* Converts a tuple of bytes to an array of strings that ends with NULL. The caller frees the array.
 * The tuple still owns the strings. */
const char **read_settings(PyObject *strings);

/* Returns the time of the monotonic clock, in seconds. */
double now(void);
void sleep_briefly(void);
/* Returns how long to wait before the next check for signals, at most until `deadline`. */
double next_wait_time(double deadline);

/* Frees an instance of one of this module's types. */
void free_object(PyObject *object);

/* ---- node.c ---- */

enum stage { STAGE_RUNNING, STAGE_FINISHING, STAGE_ENDED };

struct node {
  PyObject base;
  pslite_node *handle;
  unsigned fork_count;
  int server_count; /* at the start */
  atomic_int stage;
  /* The number of calls that are between node_enter and node_exit. */
  atomic_int active_calls;
  /* Those of the active calls that return only when their requests have completed. */
  atomic_int uninterruptible_calls;
  /* Set by leave(). It interrupts a barrier or a finish that is blocked. */
  atomic_bool must_leave;
  /* Whether a thread has begun to finish or to leave. */
  bool is_ending;
  bool has_ended;
  /* A list that keeps alive the context of each callback that the library holds. */
  PyObject *callback_contexts;
  /* A list of the functions that watch_peers has added. The flag lets a thread of the library see,
   * without the GIL, whether the list has any. */
  PyObject *peer_watchers;
  atomic_bool has_peer_watchers;

  /* A set that keeps each ticket alive from its issue until its completion has been processed. */
  PyObject *in_flight;
  /* The failed tickets whose error has not been raised yet, as the keys of a dict. */
  PyObject *unreported;
  /* Two lock-free stacks of completed tickets: those without a callback, and those with one. */
  _Atomic(struct ticket *) completed;
  _Atomic(struct ticket *) completed_with_callback;
  /* Wakes the Python thread that runs callbacks. */
  sem_t callback_wakeup;
  /* The number of tickets whose callback has yet to run. */
  size_t pending_callbacks;
};

/* node_enter keeps the library from freeing the node until node_exit. It raises an exception and
 * returns false if the node is past the stage `latest`, or belongs to a parent process.
 * node_try_enter does the same without an exception. It and node_exit need no GIL. */
bool node_enter(struct node *node, enum stage latest);
bool node_try_enter(struct node *node, enum stage latest);
void node_exit(struct node *node);
/* Raises FORKED and returns false if the node belongs to a parent process. */
bool node_check_process(const struct node *node);

/* ---- callback.c ---- */

/* True on a thread of the library between handler_begin and handler_end. */
extern _Thread_local bool in_handler;

/* A thread of the library calls these before and after it runs Python code. They take and release
 * the GIL. That is safe because the package ends every node before the interpreter shuts down. */
PyGILState_STATE handler_begin(void);
void handler_end(PyGILState_STATE state);

/* Returns a context for the callbacks of one worker or one handler, or NULL with an exception set.
 * The node keeps the context alive until it ends. Either function may be None. */
void *context_new(struct node *node, PyObject *handler, PyObject *peer_watcher);

/* These return borrowed references. */
struct node *context_node(void *context);
PyObject *context_handler(void *context);
PyObject *context_peer_watcher(void *context);

/* ---- peers.c ---- */

/* The callback `peer_changed` of pslite_options, whose context is the node. It needs no GIL. */
void peers_notify_node(void *context, unsigned role, int rank, pslite_peer_state state);

/* The callbacks `server_changed` and `worker_changed`, whose context is from context_new. It needs
 * no GIL. */
void peers_notify_context(void *context, int rank, pslite_peer_state state);

/* ---- ticket.c ---- */

struct ticket {
  PyObject base;
  struct node *node;
  pslite_ticket *handle;
  /* The pslite_worker or pslite_group that issued the request, or NULL. */
  void *issuer;
  /* The objects that own the request's memory. They are kept until the request completes. */
  PyObject *buffers;
  /* The callback, or NULL. It is kept until it has run. */
  PyObject *callback;
  bool has_callback;
  /* Whether the failure has been raised, or the program has cancelled the request. */
  bool is_reported;
  /* Whether it is a fetch. The end of its node or job is no failure that finish() must raise. */
  bool is_fetch;
  /* The number of keys if the library allocates the answer, and otherwise 0. */
  size_t answer_key_count;
  /* Whether it is a push or a pull. Only those have a fate at each server. */
  bool has_fates;
  /* For a command, the function that stores each reply, and whether that function has failed. */
  PyObject *store_reply;
  bool has_lost_reply;

  /* The thread that completes the ticket writes the following fields before it sets is_done. */
  pslite_status status;
  char *message;
  /* After a failure, the fate at each server. It is NULL if the fates are not known. */
  pslite_fate *fates;
  int fate_count;
  /* A copy of the answer that the library allocated: the lengths, and then the values. */
  void *answer;
  size_t answer_size;
  /* For a fetch, the answer begins with an array of this many pslite_tensor instead. */
  size_t answer_tensor_count;
  struct ticket *next;
  atomic_bool is_done;
};

/* Returns a new ticket, or NULL with an exception set. `callback` may be None. */
PyObject *ticket_new(struct node *node, PyObject *buffers, PyObject *callback);

/* Call ticket_begin before the library call that issues a new ticket, and ticket_issued with the
 * status of that call. ticket_begin enters the node, or raises an exception and returns false.
 * ticket_issued exits the node, and returns None or raises `status`. */
bool ticket_begin(struct ticket *ticket, enum stage latest);
PyObject *ticket_issued(struct ticket *ticket, pslite_status status);

/* The pslite_callback of every request. Its context is the ticket. It needs no GIL. */
void ticket_completed(void *context, pslite_ticket *handle, pslite_status status);

/* Releases the buffers of the completed tickets that have no callback. */
void tickets_release_completed(struct node *node);

/* Fails each ticket that the library has not completed. Call it after the node has ended. */
void tickets_end(struct node *node);

/* ---- worker.c ---- */

/* `code` is a PlacementCode of _worker.py. */
pslite_placement placement_of(unsigned code);

/* ---- arrays.c ---- */

/* Returns false with an exception set if NumPy cannot be imported. */
bool arrays_init(void);

/* Returns a new reference to the object that holds the keys. Returns NULL, without an exception,
 * unless they are an int, a list of ints or a plain array of 64-bit integers, and not empty. */
PyObject *arrays_find_keys(PyObject *object, const uint64_t **keys, size_t *count);

/* Returns false, without an exception, unless `object` is a plain array of `dtype` that the keys
 * can share equally. */
bool arrays_find_values(PyObject *object, PyObject *dtype, size_t key_count, bool writable,
                        void **address, size_t *size);

/* ---- memory.c ---- */

/* Returns an object that owns `address` and exports it as a buffer. If `node` is NULL, the memory
 * is from malloc. Otherwise it is the node's, and the caller must keep the node from ending during
 * the call. On failure the memory is freed. */
PyObject *block_new(struct node *node, void *address, size_t size);

#endif
