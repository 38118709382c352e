/* Asks a job's scheduler where the shards are. */
#include "core.h"

#include <pslite/inspect.h>

#include <stdlib.h>

/* Takes ownership of `item`, which is NULL after a failure. A failure clears the list. */
static void append(PyObject **list, PyObject *item) {
  if (!item || PyList_Append(*list, item) < 0)
    Py_CLEAR(*list);
  Py_XDECREF(item);
}

static PyObject *list_servers(const pslite_job_report *job) {
  PyObject *list = PyList_New(0);
  for (size_t i = 0; list && i < job->node_count; i++) {
    const pslite_node_report *node = job->nodes[i];
    if (node->server_rank >= 0)
      append(&list, Py_BuildValue("iiiII", node->server_rank, (int)node->server_state,
                                  node->phase == PSLITE_PHASE_LOST, node->owned_shards,
                                  node->followed_shards));
  }
  return list;
}

static PyObject *list_moves(const pslite_job_report *job) {
  PyObject *list = PyList_New(0);
  for (size_t i = 0; list && i < job->move_count; i++) {
    const pslite_move_report *move = job->moves[i];
    append(&list, Py_BuildValue("iiIN", move->from, move->to, move->shard_count,
                                PyBool_FromLong(move->makes_replicas)));
  }
  return list;
}

static PyObject *inspect_job(PyObject *module, PyObject *arguments) {
  PyObject *strings;
  double seconds;
  if (!PyArg_ParseTuple(arguments, "O!d", &PyTuple_Type, &strings, &seconds))
    return NULL;
  const char **settings = read_settings(strings);
  if (!settings)
    return NULL;
  pslite_options options = {.struct_size = sizeof options, .settings = settings};
  pslite_job_report *job = NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_inspect_job(&options, seconds, &job));
  free(settings);
  if (status != PSLITE_OK)
    return check_status(status);
  PyObject *servers = list_servers(job), *moves = servers ? list_moves(job) : NULL;
  PyObject *result =
      moves
          ? Py_BuildValue("(KIiII)OO", (unsigned long long)job->map_epoch, job->shard_count,
                          job->replicas, job->unreplicated_shards, job->lost_shards, servers, moves)
          : NULL;
  Py_XDECREF(servers);
  Py_XDECREF(moves);
  pslite_free_report(job);
  return result;
}

PyMethodDef inspect_functions[] = {{"inspect_job", inspect_job, METH_VARARGS, NULL}, {0}};
