#include "snapshot/server/file_sinks.h"

#include "snapshot/format/tensor_writer.h"
#include "snapshot/server/sources.h"

#include <unistd.h>

#define BUFFER_SIZE PIECE_SIZE

/* The export's own steps keep this many buffers waiting, which is enough to keep the disk busy. */
#define STEADY_BUFFERS 4

/* Records that are about to change may fill a 25th of the size of the state, within these bounds.
 */
#define SHARE_OF_STATE 25
#define LEAST_BUFFERS (2 * MIB / BUFFER_SIZE)
#define MOST_BUFFERS (GIB / BUFFER_SIZE)

/* The next bytes of one column of one sink. */
struct column_buffer {
  struct list entry;
  struct file_sink *sink;
  size_t column, size;
  uint64_t bytes[BUFFER_SIZE / sizeof(uint64_t)];
};

struct file_sink {
  struct sink sink;
  struct file_sinks *sinks;
  struct list entry;
  const struct record_layout *layout;
  size_t row_sizes[MAX_COLUMNS];
  char stem[80];
  pthread_mutex_t lock; /* guards `filling`, and is taken before the lock of `sinks` */
  struct column_buffer *filling[MAX_COLUMNS];
  struct tensor_writer writer; /* belongs to the writing thread until that has ended */
};

struct file_sinks {
  struct work *work;
  const struct folder *folder;
  struct list all;
  size_t count;
  pthread_t thread;
  bool has_thread, is_finished;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t changed;
  struct list waiting, unused;
  size_t waiting_count, waiting_limit;
  bool is_ending;
  struct failure failure;
};

static void fail(struct file_sinks *sinks, pslite_status status, const char *message) {
  pthread_mutex_lock(&sinks->lock);
  failure_record(&sinks->failure, status, message);
  pthread_cond_broadcast(&sinks->changed);
  pthread_mutex_unlock(&sinks->lock);
}

/* ---- The writing thread ---- */

static pslite_status write_buffer(const struct column_buffer *buffer, struct error *error) {
  struct file_sink *sink = buffer->sink;
  struct work *work = sink->sinks->work;
  pslite_status status = PSLITE_OK;
  if (!sink->writer.layout) {
    status = tensor_writer_open(&sink->writer, sink->sinks->folder, sink->stem, work->id,
                                sink->layout, sink->sink.count, error);
    if (status == PSLITE_OK)
      tensor_writer_reserve(&sink->writer, sink->sink.size);
  }
  if (status == PSLITE_OK)
    status =
        tensor_writer_append(&sink->writer, buffer->column, buffer->bytes, buffer->size, error);
  atomic_fetch_add(&work->done, buffer->size);
  return status;
}

static void *write_buffers(void *context) {
  struct file_sinks *sinks = context;
  struct error error;
  pthread_mutex_lock(&sinks->lock);
  while (sinks->failure.status == PSLITE_OK && (sinks->waiting_count || !sinks->is_ending)) {
    struct list *entry = list_pop(&sinks->waiting);
    if (!entry) {
      pthread_cond_wait(&sinks->changed, &sinks->lock);
      continue;
    }
    pthread_mutex_unlock(&sinks->lock);
    pslite_status status = write_buffer(CONTAINER_OF(entry, struct column_buffer, entry), &error);
    pthread_mutex_lock(&sinks->lock);
    failure_record(&sinks->failure, status, error.text);
    list_append(sinks->unused.next, entry); /* at the front, since it is still in the cache */
    sinks->waiting_count--;
    pthread_cond_broadcast(&sinks->changed);
  }
  pthread_mutex_unlock(&sinks->lock);
  return NULL;
}

/* ---- Putting ---- */

/* The caller holds the lock of `sinks`. */
static void queue_filling(struct file_sink *sink, size_t column) {
  if (!sink->filling[column])
    return;
  list_append(&sink->sinks->waiting, &sink->filling[column]->entry);
  sink->filling[column] = NULL;
  sink->sinks->waiting_count++;
  pthread_cond_broadcast(&sink->sinks->changed);
}

/* Gives a column an empty buffer. Returns NULL once the save has failed. */
static struct column_buffer *next_buffer(struct file_sink *sink, size_t column) {
  struct file_sinks *sinks = sink->sinks;
  pthread_mutex_lock(&sinks->lock);
  queue_filling(sink, column);
  while (sinks->failure.status == PSLITE_OK && sinks->waiting_count >= sinks->waiting_limit)
    pthread_cond_wait(&sinks->changed, &sinks->lock);
  bool has_failed = sinks->failure.status != PSLITE_OK;
  struct list *unused = has_failed ? NULL : list_pop(&sinks->unused);
  pthread_mutex_unlock(&sinks->lock);
  if (has_failed)
    return NULL;
  struct column_buffer *buffer =
      unused ? CONTAINER_OF(unused, struct column_buffer, entry) : malloc(sizeof *buffer);
  if (!buffer) {
    fail(sinks, PSLITE_NO_MEMORY, "there is no memory for the buffers of the save");
    return NULL;
  }
  buffer->sink = sink;
  buffer->column = column;
  buffer->size = 0;
  return sink->filling[column] = buffer;
}

static void append(struct file_sink *sink, size_t column, const char *bytes, size_t size) {
  for (struct column_buffer *buffer = sink->filling[column]; size;) {
    if ((!buffer || buffer->size == BUFFER_SIZE) && !(buffer = next_buffer(sink, column)))
      return;
    size_t part = min_size(size, BUFFER_SIZE - buffer->size);
    memcpy((char *)buffer->bytes + buffer->size, bytes, part);
    buffer->size += part;
    bytes += part;
    size -= part;
  }
}

static void put(struct sink *base, const struct records *records) {
  struct file_sink *sink = CONTAINER_OF(base, struct file_sink, sink);
  size_t fixed_count = layout_fixed_count(sink->layout);
  pthread_mutex_lock(&sink->lock);
  for (size_t column = 0; column < fixed_count && !records->value_offset; column++) {
    const char *first = records->columns[column];
    size_t size = sink->row_sizes[column], stride = records->strides[column];
    if (!stride)
      append(sink, column, first, records->count * size);
    for (size_t i = 0; stride && i < records->count; i++)
      append(sink, column, first + i * stride, size);
  }
  if (sink->layout->is_ragged)
    append(sink, fixed_count, records->columns[fixed_count], records->values_size);
  pthread_mutex_unlock(&sink->lock);
}

/* ---- The thread of the save ---- */

pslite_status file_sinks_create(struct work *work, const struct folder *folder,
                                struct file_sinks **created, struct error *error) {
  struct file_sinks *sinks = *created = malloc(sizeof *sinks);
  if (!sinks)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  *sinks = (struct file_sinks){.work = work,
                               .folder = folder,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER,
                               .waiting_limit = LEAST_BUFFERS};
  list_init(&sinks->all);
  list_init(&sinks->waiting);
  list_init(&sinks->unused);
  pslite_status status = thread_start(&sinks->thread, "pslite-write", write_buffers, sinks, error);
  sinks->has_thread = status == PSLITE_OK;
  return status;
}

struct sink *file_sinks_add(struct file_sinks *sinks, const struct source *source) {
  struct file_sink *sink = malloc(sizeof *sink);
  if (!sink)
    return NULL;
  *sink = (struct file_sink){.sink = {.put = put, .count = UNKNOWN_COUNT},
                             .sinks = sinks,
                             .layout = &source->layout,
                             .lock = PTHREAD_MUTEX_INITIALIZER};
  int rank = pslite_rank(sinks->work->node, PSLITE_SERVER);
  (void)snprintf(sink->stem, sizeof sink->stem, "%s-%.40s-%d-%zu", source_kind_name(source),
                 source->name, rank, sinks->count++);
  for (size_t i = 0; i < source->layout.count; i++)
    sink->row_sizes[i] = column_size(&source->layout.columns[i]);
  list_append(&sinks->all, &sink->entry);
  return &sink->sink;
}

void file_sinks_measure(struct file_sinks *sinks) {
  uint64_t size = 0;
  LIST_EACH (entry, &sinks->all)
    size += CONTAINER_OF(entry, struct file_sink, entry)->sink.size;
  atomic_fetch_add(&sinks->work->total, size);
  pthread_mutex_lock(&sinks->lock);
  sinks->waiting_limit =
      min_size(max_size(size / SHARE_OF_STATE / BUFFER_SIZE, LEAST_BUFFERS), MOST_BUFFERS);
  pthread_cond_broadcast(&sinks->changed);
  pthread_mutex_unlock(&sinks->lock);
}

pslite_status file_sinks_await_room(struct file_sinks *sinks, struct error *error) {
  pthread_mutex_lock(&sinks->lock);
  while (sinks->failure.status == PSLITE_OK && sinks->waiting_count >= STEADY_BUFFERS)
    pthread_cond_wait(&sinks->changed, &sinks->lock);
  pslite_status status = failure_report(&sinks->failure, error);
  pthread_mutex_unlock(&sinks->lock);
  return status;
}

void file_sinks_give_up(struct file_sinks *sinks) {
  fail(sinks, PSLITE_CANCELLED, "the save was given up");
}

static void end_thread(struct file_sinks *sinks) {
  pthread_mutex_lock(&sinks->lock);
  LIST_EACH (entry, &sinks->all)
    for (size_t column = 0; column < MAX_COLUMNS; column++)
      queue_filling(CONTAINER_OF(entry, struct file_sink, entry), column);
  sinks->is_ending = true;
  pthread_cond_broadcast(&sinks->changed);
  pthread_mutex_unlock(&sinks->lock);
  if (sinks->has_thread)
    pthread_join(sinks->thread, NULL);
  sinks->has_thread = false;
}

pslite_status file_sinks_finish(struct file_sinks *sinks, struct error *error) {
  end_thread(sinks);
  pslite_status status = failure_report(&sinks->failure, error);
  LIST_EACH (entry, &sinks->all) {
    struct file_sink *sink = CONTAINER_OF(entry, struct file_sink, entry);
    if (status == PSLITE_OK && sink->writer.layout)
      status = tensor_writer_finish(&sink->writer, error);
    else if (status == PSLITE_OK && sink->sink.count && sink->sink.count != UNKNOWN_COUNT)
      status = FAIL(error, PSLITE_INVALID, "the export gave none of the records that it announced");
    sink->writer.entry.server =
        owner_number(sinks->work->map, pslite_rank(sinks->work->node, PSLITE_SERVER));
  }
  if (status == PSLITE_OK)
    status = folder_sync(sinks->folder, error);
  sinks->is_finished = status == PSLITE_OK;
  return status;
}

const struct file_entry *file_sink_entry(const struct sink *sink) {
  const struct tensor_writer *writer = &CONTAINER_OF(sink, struct file_sink, sink)->writer;
  return writer->layout ? &writer->entry : NULL;
}

void file_sinks_destroy(struct file_sinks *sinks) {
  if (!sinks)
    return;
  file_sinks_give_up(sinks);
  end_thread(sinks);
  LIST_EACH (entry, &sinks->all) {
    struct file_sink *sink = CONTAINER_OF(entry, struct file_sink, entry);
    tensor_writer_close(&sink->writer);
    if (!sinks->is_finished && sink->writer.file.name[0])
      (void)unlinkat(sinks->folder->fd, sink->writer.file.name, 0);
    pthread_mutex_destroy(&sink->lock);
    free(sink);
  }
  list_move_all(&sinks->unused, &sinks->waiting);
  LIST_EACH (entry, &sinks->unused)
    free(CONTAINER_OF(entry, struct column_buffer, entry));
  failure_clear(&sinks->failure);
  pthread_cond_destroy(&sinks->changed);
  pthread_mutex_destroy(&sinks->lock);
  free(sinks);
}
