#include "publishing/tensor_list.h"

#include "base/text.h"
#include "memory/pages.h"
#include "publishing/protocol.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_DIMENSIONS 64
#define MAX_DATA_SIZE ((uint64_t)1 << 56)
#define MAX_NAMED_DIFFERENCES 4

/* An encoding is a head, and then an entry for each tensor. */
struct encoded_head {
  uint64_t count, data_size;
};

/* The shape, the name and the type follow. Each text ends with a zero, and zeros pad the whole to a
 * multiple of 8 bytes. */
struct encoded_entry {
  uint64_t offset, size, dimension_count;
};

static size_t entry_size(const pslite_tensor *tensor) {
  return sizeof(struct encoded_entry) + tensor->dimension_count * sizeof(int64_t) +
         round_up(strlen(tensor->name) + strlen(tensor->type) + 2, sizeof(uint64_t));
}

static pslite_status reserve(struct tensor_list *list, size_t count, size_t encoding_size,
                             struct error *error) {
  *list = (struct tensor_list){.tensors = calloc(max_size(count, 1), sizeof *list->tensors),
                               .offsets = calloc(max_size(count, 1), sizeof *list->offsets),
                               .count = count,
                               .encoding = calloc(1, encoding_size),
                               .encoding_size = encoding_size};
  return list->tensors && list->offsets && list->encoding
             ? PSLITE_OK
             : FAIL(error, PSLITE_NO_MEMORY, "out of memory for a list of %zu tensors", count);
}

void tensor_list_clear(struct tensor_list *list) {
  free(list->tensors);
  free(list->offsets);
  free(list->encoding);
  *list = (struct tensor_list){0};
}

/* ---- Sorting ---- */

typedef const pslite_tensor *tensor_pointer;

static int compare_names(const void *a, const void *b) {
  return strcmp((*(const tensor_pointer *)a)->name, (*(const tensor_pointer *)b)->name);
}

/* Tied tensors stay in the order of their array. */
static int compare_memory(const void *a, const void *b) {
  tensor_pointer first = *(const tensor_pointer *)a, second = *(const tensor_pointer *)b;
  if (first->address != second->address)
    return (uintptr_t)first->address < (uintptr_t)second->address ? -1 : 1;
  if (first->size != second->size)
    return first->size < second->size ? -1 : 1;
  return first < second ? -1 : 1;
}

/* Returns sorted pointers to the tensors, which the caller frees, or NULL if there is no memory. */
static tensor_pointer *sort_by_name(const pslite_tensor *tensors, size_t count) {
  tensor_pointer *sorted = calloc(count + 1, sizeof(tensor_pointer));
  for (size_t i = 0; sorted && i < count; i++)
    sorted[i] = &tensors[i];
  if (sorted)
    qsort((void *)sorted, count, sizeof(tensor_pointer), compare_names);
  return sorted;
}

/* ---- Making ---- */

static pslite_status check_tensor(const pslite_tensor *tensor, struct error *error) {
  if (!tensor->name || !tensor->type)
    return FAIL(error, PSLITE_INVALID, "`name` or `type` is NULL");
  if (tensor->dimension_count > MAX_DIMENSIONS)
    return FAIL(error, PSLITE_INVALID, "`dimension_count` is %zu, but must be at most %d",
                tensor->dimension_count, MAX_DIMENSIONS);
  if (tensor->dimension_count && !tensor->shape)
    return FAIL(error, PSLITE_INVALID, "`shape` is NULL, but `dimension_count` is %zu",
                tensor->dimension_count);
  if (tensor->size && !tensor->address)
    return FAIL(error, PSLITE_INVALID, "`address` is NULL, but `size` is %zu", tensor->size);
  return PSLITE_OK;
}

/* Sets the offsets. Until the last loop reaches a tensor, its offset is the index of the first
 * tensor with which it is tied. */
static pslite_status place_tensors(struct tensor_list *list, const pslite_tensor *tensors,
                                   tensor_pointer *sorted, struct error *error) {
  uint64_t *offsets = list->offsets;
  qsort((void *)sorted, list->count, sizeof(tensor_pointer), compare_memory);
  for (size_t i = 0, first = 0; i < list->count; i++) {
    if (sorted[i]->address != sorted[first]->address || sorted[i]->size != sorted[first]->size)
      first = i;
    offsets[sorted[i] - tensors] = (uint64_t)(sorted[first] - tensors);
  }
  for (size_t i = 0; i < list->count; i++) {
    if (offsets[i] != i) {
      offsets[i] = offsets[offsets[i]];
      continue;
    }
    if (tensors[i].size > MAX_DATA_SIZE - list->data_size)
      return FAIL(error, PSLITE_INVALID, "the tensor %s has the impossible size %zu",
                  text_quote(tensors[i].name).text, tensors[i].size);
    offsets[i] = list->data_size;
    list->data_size += round_up(tensors[i].size, PIECE_ALIGNMENT);
  }
  return PSLITE_OK;
}

static void encode(struct tensor_list *list, const pslite_tensor *tensors) {
  char *next = list->encoding + sizeof(struct encoded_head);
  *(struct encoded_head *)(void *)list->encoding =
      (struct encoded_head){list->count, list->data_size};
  for (size_t i = 0; i < list->count; next += entry_size(&tensors[i++])) {
    const pslite_tensor *given = &tensors[i];
    struct encoded_entry *entry = (void *)next;
    *entry = (struct encoded_entry){list->offsets[i], given->size, given->dimension_count};
    int64_t *shape = (void *)(entry + 1);
    for (size_t dimension = 0; dimension < given->dimension_count; dimension++)
      shape[dimension] = given->shape[dimension];
    char *name = (char *)(shape + given->dimension_count), *type = stpcpy(name, given->name) + 1;
    stpcpy(type, given->type);
    list->tensors[i] = (pslite_tensor){
        name, type, shape, given->dimension_count, given->address, given->size, given->stream};
  }
}

pslite_status tensor_list_make(const pslite_tensor *tensors, size_t count, const char *argument,
                               struct tensor_list *list, struct error *error) {
  if (count && !tensors)
    return FAIL(error, PSLITE_INVALID, "`%s` is NULL, but its count is %zu", argument, count);
  size_t size = sizeof(struct encoded_head);
  for (size_t i = 0; i < count; size += entry_size(&tensors[i++]))
    if (check_tensor(&tensors[i], error) != PSLITE_OK)
      return FAIL(error, PSLITE_INVALID, "in `%s[%zu]`, %s", argument, i, error->text);
  tensor_pointer *sorted = sort_by_name(tensors, count);
  if (!sorted)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = reserve(list, count, size, error);
  for (size_t i = 1; i < count && status == PSLITE_OK; i++)
    if (strcmp(sorted[i - 1]->name, sorted[i]->name) == 0)
      status = FAIL(error, PSLITE_INVALID, "`%s` has two tensors with the name %s", argument,
                    text_quote(sorted[i]->name).text);
  if (status == PSLITE_OK)
    status = place_tensors(list, tensors, sorted, error);
  if (status == PSLITE_OK)
    encode(list, tensors);
  free((void *)sorted);
  return status;
}

/* ---- Reading ---- */

/* Reads the entry at `*position`, and advances that. Returns false if the entry is malformed. */
static bool read_entry(struct tensor_list *list, size_t index, size_t *position) {
  const char *end = list->encoding + list->encoding_size;
  const struct encoded_entry *entry = (void *)(list->encoding + *position);
  size_t left = list->encoding_size - *position;
  if (left < sizeof *entry || entry->dimension_count > (left - sizeof *entry) / sizeof(int64_t) ||
      entry->offset % PIECE_ALIGNMENT || entry->offset > list->data_size ||
      entry->size > list->data_size - entry->offset)
    return false;
  const int64_t *shape = (const void *)(entry + 1);
  const char *name = (const char *)(shape + entry->dimension_count);
  const char *name_end = memchr(name, 0, (size_t)(end - name));
  if (!name_end || !memchr(name_end + 1, 0, (size_t)(end - name_end - 1)))
    return false;
  list->offsets[index] = entry->offset;
  list->tensors[index] =
      (pslite_tensor){name, name_end + 1, shape, entry->dimension_count, NULL, entry->size, NULL};
  *position += entry_size(&list->tensors[index]);
  return true;
}

pslite_status tensor_list_read(const void *encoding, size_t size, struct tensor_list *list,
                               struct error *error) {
  struct encoded_head head = {UINT64_MAX, 0};
  if (size >= sizeof head)
    memcpy(&head, encoding, sizeof head);
  bool is_valid = head.count <= size / sizeof(struct encoded_entry) &&
                  head.data_size <= MAX_DATA_SIZE && size % sizeof(uint64_t) == 0;
  if (is_valid) {
    pslite_status status = reserve(list, head.count, size, error);
    if (status != PSLITE_OK)
      return status;
    memcpy(list->encoding, encoding, size);
    list->data_size = head.data_size;
  }
  for (size_t i = 0, position = sizeof head; is_valid && i < head.count; i++)
    is_valid = read_entry(list, i, &position);
  return is_valid ? PSLITE_OK
                  : FAIL(error, PSLITE_PROTOCOL, "the version's list of tensors is malformed");
}

/* ---- Matching ---- */

static bool have_same_form(const pslite_tensor *a, const pslite_tensor *b) {
  return strcmp(a->type, b->type) == 0 && a->dimension_count == b->dimension_count &&
         memcmp(a->shape, b->shape, a->dimension_count * sizeof *a->shape) == 0;
}

/* Returns a text such as "float32[3, 4]". `tensor` may be NULL. */
static struct short_text describe(const pslite_tensor *tensor, bool with_size) {
  struct short_text result = {"no such tensor"};
  if (!tensor)
    return result;
  text_escape(result.text, sizeof result.text / 4, tensor->type, strlen(tensor->type));
  text_append(result.text, sizeof result.text, "[");
  for (size_t i = 0; i < tensor->dimension_count; i++)
    text_append(result.text, sizeof result.text, "%s%" PRId64, i ? ", " : "", tensor->shape[i]);
  text_append(result.text, sizeof result.text, "]");
  if (with_size)
    text_append(result.text, sizeof result.text, " in %zu bytes", tensor->size);
  return result;
}

struct differences {
  size_t count;
  char text[ERROR_CAPACITY - 512];
};

/* One of the two may be NULL. */
static void add_difference(struct differences *differences, const pslite_tensor *published,
                           const pslite_tensor *out) {
  bool with_size = published && out && have_same_form(published, out);
  if (differences->count++ < MAX_NAMED_DIFFERENCES)
    text_append(differences->text, sizeof differences->text,
                "\n  %s: the version has %s, but `out` has %s",
                text_quote(published ? published->name : out->name).text,
                describe(published, with_size).text, describe(out, with_size).text);
}

/* If all names differ, as with a prefix, the first differences should still show both sides. So
 * this pairs up the tensors, and leaves the names without a partner in the two arrays. */
static void pair_up(struct tensor_list *published, tensor_pointer *theirs, tensor_pointer *ours,
                    struct differences *differences) {
  tensor_pointer *their_rest = theirs, *our_rest = ours;
  while (*theirs || *ours) {
    int order = !*ours ? -1 : !*theirs ? 1 : strcmp((*theirs)->name, (*ours)->name);
    if (order < 0) {
      *their_rest++ = *theirs++;
    } else if (order > 0) {
      *our_rest++ = *ours++;
    } else {
      if (!have_same_form(*theirs, *ours) || (*theirs)->size != (*ours)->size)
        add_difference(differences, *theirs, *ours);
      published->tensors[*theirs++ - published->tensors].address = (*ours++)->address;
    }
  }
  *their_rest = *our_rest = NULL;
}

pslite_status tensor_list_match(struct tensor_list *published, const struct tensor_list *out,
                                struct error *error) {
  tensor_pointer *theirs = sort_by_name(published->tensors, published->count);
  tensor_pointer *ours = sort_by_name(out->tensors, out->count);
  struct differences differences = {0};
  pslite_status status = PSLITE_OK;
  if (theirs && ours) {
    pair_up(published, theirs, ours, &differences);
    for (tensor_pointer *their = theirs, *our = ours; *their || *our;) {
      if (*their)
        add_difference(&differences, *their++, NULL);
      if (*our)
        add_difference(&differences, NULL, *our++);
    }
  } else {
    status = FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  if (differences.count > MAX_NAMED_DIFFERENCES)
    text_append(differences.text, sizeof differences.text, "\n  and %zu more",
                differences.count - MAX_NAMED_DIFFERENCES);
  if (differences.count)
    status = FAIL(error, PSLITE_WRONG_SIZE,
                  "`out` differs from the version in %zu tensor%s, so nothing was written.%s",
                  differences.count, differences.count == 1 ? "" : "s", differences.text);
  free((void *)theirs);
  free((void *)ours);
  return status;
}

/* ---- Allocating ---- */

pslite_status tensor_list_allocate(struct tensor_list *list, pslite_tensor **allocated,
                                   struct error *error) {
  size_t array_size = list->count * sizeof *list->tensors;
  size_t data_start = round_up(array_size + list->encoding_size, PIECE_ALIGNMENT);
  size_t size = data_start + list->data_size;
  bool is_large = size >= 2 * HUGE_PAGE;
  void *block = NULL;
  if (posix_memalign(&block, is_large ? HUGE_PAGE : PIECE_ALIGNMENT, size) != 0)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for the version's %s",
                size_text(size).text);
  if (is_large) /* the fetch touches every page for the first time */
    (void)madvise(block, round_down(size, HUGE_PAGE), MADV_HUGEPAGE);
  char *encoding = memcpy((char *)block + array_size, list->encoding, list->encoding_size);
  pslite_tensor *copies = *allocated = block;
  for (size_t i = 0; i < list->count; i++) {
    pslite_tensor *tensor = &list->tensors[i];
    tensor->address = (char *)block + data_start + list->offsets[i];
    copies[i] = *tensor;
    copies[i].name = encoding + (tensor->name - list->encoding);
    copies[i].type = encoding + (tensor->type - list->encoding);
    copies[i].shape = (void *)(encoding + ((const char *)tensor->shape - list->encoding));
  }
  return PSLITE_OK;
}
