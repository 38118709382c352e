/* A library whose thread-local block is allocated when a thread first uses it. */
static _Thread_local int variable;

__attribute__((visibility("default"))) int *find_variable(void);

int *find_variable(void) {
  return &variable;
}
