#include "gpu/hip/compiler.h"

#include "gpu/hip/runtime.h"
#include "gpu/symbols.h"

#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

struct compiler {
  ROCM_COMPILER_CALLS(ROCM_FIELD)
};

#define SYMBOL(result, field, symbol, parameters) {#symbol, offsetof(struct compiler, field)},
static const struct symbol symbols[] = {ROCM_COMPILER_CALLS(SYMBOL)};

static bool resolve(void *library, struct compiler *compiler) {
  return library && !symbols_resolve(library, symbols, COUNT_OF(symbols), compiler);
}

/* The libraries of the runtime's release lie beside it, in ROCm and in PyTorch's wheel, and their
 * names have the same ending. Writes the path that it tries. Returns NULL if that fails. */
static void *open_beside_runtime(const char *stem, char path[PATH_MAX]) {
  struct link_map *map = NULL;
  const char *runtime =
      dlinfo(hip.library, RTLD_DI_LINKMAP, (void *)&map) == 0 ? map->l_name : HIP_FILE_STEM ".so";
  const char *replaced = strstr(basename(runtime), HIP_FILE_STEM);
  snprintf(path, PATH_MAX, "%.*s%s%s", (int)(replaced - runtime), runtime, stem,
           replaced + strlen(HIP_FILE_STEM));
  return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

/* The libraries are never unloaded. hiprtc aborts if its built-in header is empty, as it is in
 * conda-forge's ROCm 6.0.2. libhiprtc-builtins, where there is one, has a copy of that header. */
static pslite_status load(struct compiler *compiler, struct error *error) {
  char path[PATH_MAX];
  void *builtins = open_beside_runtime("libhiprtc-builtins", path);
  const unsigned *header_size = builtins ? dlsym(builtins, "__hipRTC_header_size") : NULL;
  if (header_size && *header_size == 0)
    return FAIL(
        error, PSLITE_UNAVAILABLE,
        "HIP's compiler is broken: the header in %s is empty. Install another build of ROCm", path);
  if (resolve(hip.library, compiler) || resolve(open_beside_runtime("libhiprtc", path), compiler) ||
      resolve(dlopen("libhiprtc.so", RTLD_NOW | RTLD_LOCAL), compiler))
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "HIP's compiler can't be loaded from %s. Install it there, or put libhiprtc.so on "
              "LD_LIBRARY_PATH",
              path);
}

static pslite_status describe_failure(const struct compiler *compiler, void *program, int result,
                                      struct error *error) {
  size_t size = 0;
  char *log = program && compiler->log_size(program, &size) == 0 ? calloc(size + 1, 1) : NULL;
  if (log)
    compiler->log(program, log);
  error_set(error, "hiprtc failed: %s. %.600s", compiler->error_text(result),
            log && log[0] ? log : "Check that ROCm's libamd_comgr is installed");
  free(log);
  return PSLITE_SYSTEM;
}

static pslite_status take_code(const struct compiler *compiler, void *program, char **code,
                               struct error *error) {
  size_t size = 0;
  int result = compiler->code_size(program, &size);
  if (result != 0)
    return describe_failure(compiler, program, result, error);
  *code = malloc(size);
  if (!*code)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a compiled kernel");
  result = compiler->code(program, *code);
  if (result == 0)
    return PSLITE_OK;
  free(*code);
  return describe_failure(compiler, program, result, error);
}

pslite_status hip_compile(const char *source, const char **options, size_t option_count,
                          char **code, struct error *error) {
  struct compiler compiler;
  pslite_status status = load(&compiler, error);
  if (status != PSLITE_OK)
    return status;
  void *program = NULL;
  int result = compiler.create(&program, source, "pslite.hip", 0, NULL, NULL);
  if (result != 0)
    return describe_failure(&compiler, NULL, result, error);
  result = compiler.compile(program, (int)option_count, options);
  status = result == 0 ? take_code(&compiler, program, code, error)
                       : describe_failure(&compiler, program, result, error);
  compiler.destroy(&program);
  return status;
}
