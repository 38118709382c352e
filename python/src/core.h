/* pslite._core: what the Python package can't do safely in Python. It takes addresses and sizes
 * that the package has checked, and sees to three things:
 * - no call reaches a node that has been freed, or that belongs to a parent process;
 * - a buffer lives as long as the library may touch it, wherever a KeyboardInterrupt falls;
 * - a completion never waits for the GIL.
 * Fields that are not atomic are guarded by the GIL. */
#ifndef PSLITE_PYTHON_CORE_H
#define PSLITE_PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pslite/aggregate.h>
#include <pslite/pslite.h>

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The longest that a wait goes without a look at signals, in seconds. */
#define SLICE 0.05

/* Runs `statement` without the GIL. */
#define UNLOCKED(statement)                                                                        \
  do {                                                                                             \
    PyThreadState *saved_state = PyEval_SaveThread();                                              \
    statement;                                                                                     \
    PyEval_RestoreThread(saved_state);                                                             \
  } while (0)

extern PyTypeObject *node_type, *ticket_type, *request_type, *block_type;
extern PyType_Spec node_spec, ticket_spec, request_spec, block_spec;
extern PyMethodDef node_functions[], ticket_functions[], worker_functions[], server_functions[],
    memory_functions[], exit_functions[], host_functions[];

/* ---- module.c ---- */

/* Counts the forks between the first process and this one. */
extern unsigned generation;

/* Whether this process has been given an exception for a lost node. */
extern bool has_raised_loss;

/* These set pslite.Error and return NULL; the second returns None for PSLITE_OK. */
PyObject *raise_error(pslite_status status, const char *message);
PyObject *check_status(pslite_status status);

/* For "O&": an int as a pointer, and seconds from now or None as a time of `now`. */
int to_pointer(PyObject *object, void *pointer);
int to_deadline(PyObject *object, void *deadline);

/* A tuple of bytes as a list that ends with NULL. Free the list; the tuple keeps the strings. */
const char **read_settings(PyObject *strings);

double now(void);
void nap(void);
/* The length of the next wait before `deadline`. */
double slice_until(double deadline);

/* Frees an instance of one of our types. */
void free_object(PyObject *object);

/* ---- node.c ---- */

enum stage { STAGE_RUNNING, STAGE_FINISHING, STAGE_ENDED };

struct node {
  PyObject base;
  pslite_node *handle;
  unsigned generation;
  atomic_int stage;
  atomic_int users; /* calls between node_enter and node_exit */
  atomic_bool must_leave;
  bool is_ending; /* a thread has taken on the end */
  bool has_ended;
  PyObject *services; /* a list that keeps the handlers alive */

  PyObject *flying; /* a set of the tickets that the library knows of */
  PyObject *unseen; /* a dict whose keys are the failed tickets that nobody has looked at */
  _Atomic(struct ticket *) completed; /* a stack of those without a callback */
  _Atomic(struct ticket *) announced; /* and of those with one */
  sem_t announcement;
  size_t owed_callbacks;
};

/* Set while a thread of the library's runs Python code. */
extern _Thread_local bool in_handler;

/* Keeps the node from being freed until node_exit. False if it is past the stage `latest`, or not
 * this process's; node_enter then sets an exception. The others need no GIL. */
bool node_enter(struct node *node, enum stage latest);
bool node_try_enter(struct node *node, enum stage latest);
void node_exit(struct node *node);
bool node_check_process(const struct node *node);

/* ---- ticket.c ---- */

struct ticket {
  PyObject base;
  struct node *node;
  pslite_ticket *handle;
  void *issuer;       /* the worker or group */
  PyObject *buffers;  /* until it completes */
  PyObject *callback; /* until it has run; may be NULL */
  bool has_callback;
  bool is_seen;
  size_t sized_keys; /* the count of keys, where the library sizes the answer */

  /* Written by the completing thread, before is_done. */
  pslite_status status;
  char *message;
  void *answer; /* the lengths, then the values */
  size_t answer_size;
  struct ticket *next;
  atomic_bool is_done;
};

/* Bracket the call that hands a new ticket to the library. They enter and exit the node. The second
 * returns None, or raises `status`. */
bool ticket_begin(struct ticket *ticket, enum stage latest);
PyObject *ticket_issued(struct ticket *ticket, pslite_status status);

/* A pslite_callback, whose context is the ticket. */
void ticket_completed(void *context, pslite_ticket *handle, pslite_status status);

/* Lets go of the buffers of completed tickets. */
void tickets_reap(struct node *node);

/* After the node's end: fails any ticket that the library has not completed. */
void tickets_end(struct node *node);

/* ---- memory.c ---- */

/* An object that owns `address` and exports it as a buffer. The memory is the node's, which the
 * caller keeps from ending, or with a NULL node malloc's. It is freed on failure too. */
PyObject *block_new(struct node *node, void *address, size_t size);

#endif
