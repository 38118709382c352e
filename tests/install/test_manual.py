"""The manual's pages on the C interface are true of it."""

import re
import runpy

from install import abi, manual

# Runs the functions of docs/embedding.md as a job.
DRIVER = """
#include <assert.h>

static void work(pslite_node *node) {
  pslite_worker *worker;
  assert(pslite_worker_open(node, NULL, &worker) == PSLITE_OK);
  struct update *update = malloc(sizeof *update);
  *update = (struct update){.key = 7, .value = 2.5f};
  assert(push_and_free(worker, update) == PSLITE_OK);
  float value = 0;
  assert(pull_within(worker, 7, &value, PSLITE_FOREVER) == PSLITE_OK && value == 2.5f);
  assert(pull_within(worker, TABLE_KEYS, &value, PSLITE_FOREVER) == PSLITE_REJECTED);

  uint64_t key = TABLE_KEYS;
  pslite_transfer push = {.struct_size = sizeof push, .keys = &key, .key_count = 1};
  pslite_ticket *ticket;
  assert(pslite_push(worker, &push, &ticket) == PSLITE_OK);
  assert(pslite_wait(ticket, PSLITE_FOREVER) == PSLITE_REJECTED && !safe_to_repeat(node, ticket));
  pslite_release(ticket);

  pslite_worker_options unserved = {.struct_size = sizeof unserved, .app = 1};
  assert(pslite_worker_open(node, &unserved, &worker) == PSLITE_OK);
  assert(pull_within(worker, 7, &value, 0.01) == PSLITE_CANCELLED);
  puts("the snippets work");
}

int main(void) {
  static float table[TABLE_KEYS];
  pslite_node *node = join(stderr);
  assert(node);
  pslite_server_options server = {.struct_size = sizeof server, .handle = handle, .context = table};
  if (pslite_roles(node) & PSLITE_SERVER)
    assert(pslite_serve(node, &server) == PSLITE_OK);
  if (pslite_roles(node) & PSLITE_WORKER)
    work(node);
  if (pslite_roles(node) != PSLITE_SCHEDULER) /* a server that finishes rejects what is unserved */
    assert(pslite_barrier(node, PSLITE_SERVER | PSLITE_WORKER) == PSLITE_OK);
  return pslite_finish(node);
}
"""


def page(name):
    return (abi.ROOT / "docs" / name).read_text()


def test_the_snippets_on_embedding_compile_and_work(linker, prefix):
    snippets = "\n".join(text for _, text in manual.blocks("embedding.md"))
    (linker.folder / "first.c").write_text(snippets + DRIVER)
    linker.use_prefix(prefix)
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    linker.run("cc", *strict, "-I", prefix / "include", "first.c")
    linker.follow("With pkg-config")
    printed = linker.run("pslite", "run", "-s", 2, "-w", 1, "--", "./first")
    assert "the snippets work" in printed
    assert "note: " in printed


def test_the_page_on_embedding_names_only_what_exists():
    known = "".join(path.read_text() for path in abi.ROOT.glob("include/pslite/*.h"))
    known += abi.preprocess(abi.ROOT / "include") + page("settings.md")
    names = re.compile(r"\bpslite_\w+", re.IGNORECASE)
    assert set(names.findall(page("embedding.md"))) <= set(names.findall(known))


def test_the_reference_is_current():
    written = runpy.run_path(abi.ROOT / "scripts/reference.py")["page"]()
    is_current = page("reference.md") == written
    assert is_current, "run scripts/reference.py"


def test_the_reference_has_a_heading_for_each_function_and_link():
    headings = re.findall(r"^#+ (.*)", page("reference.md"), re.MULTILINE)
    named = re.findall(r"`(\w+)`", " ".join(headings))
    assert set(abi.functions(abi.ROOT / "include")) <= set(named)
    anchors = {re.sub(r"[^\w ]", "", heading).replace(" ", "-").lower() for heading in headings}
    assert set(re.findall(r"\]\(#(.*?)\)", page("reference.md"))) <= anchors
