/* A stand-in for libhiprtc.so. With USES_NVRTC it compiles the source for an NVIDIA GPU. Otherwise
 * its "code" is only the options, in which the mock driver finds the kernel's name.
 * HIPRTC_MOCK_FAIL makes every compilation fail, with that variable's value as the log. */
#include "gpu/hip/shim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COMPILATION_FAILED 6

struct program {
  const char *source;
  char *code;
  char log[4096];
};

#ifdef USES_NVRTC
#include <nvrtc.h>

static const char float16[] = "struct float16 {\n"
                              "  unsigned short bits;\n"
                              "  __device__ explicit float16(float x) {\n"
                              "    asm(\"cvt.rn.f16.f32 %0, %1;\" : \"=h\"(bits) : \"f\"(x));\n"
                              "  }\n"
                              "  __device__ explicit operator float() const {\n"
                              "    float x;\n"
                              "    asm(\"cvt.f32.f16 %0, %1;\" : \"=f\"(x) : \"h\"(bits));\n"
                              "    return x;\n"
                              "  }\n"
                              "};\n"
                              "#define _Float16 float16\n";

static bool make_code(struct program *program, int count, const char **options) {
  const char *kept[16] = {"--pre-include=float16.h"};
  int kept_count = 1;
  for (int i = 0; i < count; i++)
    if (strncmp(options[i], "-D", 2) == 0)
      kept[kept_count++] = options[i];
    else if (strcmp(options[i], "-ffp-contract=off") == 0)
      kept[kept_count++] = "--fmad=false";
  nvrtcProgram theirs = NULL;
  size_t size = 0;
  nvrtcCreateProgram(&theirs, program->source, "shim.cu", 1, (const char *[]){float16},
                     (const char *[]){"float16.h"});
  if (nvrtcCompileProgram(theirs, kept_count, kept) == 0 && nvrtcGetPTXSize(theirs, &size) == 0 &&
      (program->code = malloc(size)))
    nvrtcGetPTX(theirs, program->code);
  else if (nvrtcGetProgramLogSize(theirs, &size) == 0 && size <= sizeof program->log)
    nvrtcGetProgramLog(theirs, program->log);
  nvrtcDestroyProgram(&theirs);
  return program->code != NULL;
}
#else
static bool make_code(struct program *program, int count, const char **options) {
  size_t size = 0;
  FILE *code = open_memstream(&program->code, &size);
  for (int i = 0; code && i < count; i++)
    fprintf(code, "%s ", options[i]);
  return code && fclose(code) == 0;
}
#endif

const char *hiprtcGetErrorString(int result) {
  return result ? "HIPRTC_ERROR_COMPILATION" : "HIPRTC_SUCCESS";
}

int hiprtcCreateProgram(void **made, const char *source, const char *name, int header_count,
                        const char **headers, const char **header_names) {
  struct program *program = *made = calloc(1, sizeof *program);
  if (!program || !name || header_count || headers || header_names)
    abort();
  program->source = source;
  return 0;
}

int hiprtcDestroyProgram(void **program) {
  free(((struct program *)*program)->code);
  free(*program);
  return 0;
}

int hiprtcCompileProgram(void *handle, int count, const char **options) {
  struct program *program = handle;
  const char *failure = getenv("HIPRTC_MOCK_FAIL");
  snprintf(program->log, sizeof program->log, "%s", failure ? failure : "");
  return !failure && make_code(program, count, options) ? 0 : COMPILATION_FAILED;
}

/* The size of the log leaves out the final zero, and the log is written without one. */
int hiprtcGetProgramLogSize(void *program, size_t *size) {
  *size = strlen(((struct program *)program)->log);
  return 0;
}

int hiprtcGetProgramLog(void *handle, char *log) {
  const struct program *program = handle;
  memcpy(log, program->log, strnlen(program->log, sizeof program->log));
  return 0;
}

int hiprtcGetCodeSize(void *program, size_t *size) {
  *size = strlen(((struct program *)program)->code) + 1;
  return 0;
}

int hiprtcGetCode(void *handle, char *code) {
  const struct program *program = handle;
  memcpy(code, program->code, strlen(program->code) + 1);
  return 0;
}
