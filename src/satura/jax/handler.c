// The handler through which XLA runs an executable, with no Python. ffi.py registers it, and each program.

#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

enum { INDEX_FAULT = 1 };

typedef int (*Launch)(const void *plan, char *const *bases, int threads);

typedef struct Program {
    struct Program *next;
    uint64_t key;
    int64_t users;  // How many of XLA's executables call it.
    Launch launch;
    const void *plan;
    int threads;
    pthread_mutex_t turn;  // Calls share one arena, so they run one at a time.
} Program;

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static Program *programs;
static int forked;  // A child has the locks of its parent's threads, but not the threads that would release them.

static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

// The link that points to the program with this key, or the one at the end of the list.
static Program **find(uint64_t key) {
    Program **link = &programs;
    while (*link && (*link)->key != key) link = &(*link)->next;
    return link;
}

int satura_add(uint64_t key, Launch launch, const void *plan, int threads) {
    Program *program = malloc(sizeof *program);
    if (!program) return 0;
    pthread_mutex_lock(&registry);
    *program = (Program){programs, key, 0, launch, plan, threads, PTHREAD_MUTEX_INITIALIZER};
    programs = program;
    pthread_mutex_unlock(&registry);
    return 1;
}

// Says whether the program is gone, so that its memory may be freed. It stays while XLA can call it.
int satura_remove(uint64_t key) {
    if (forked) return 0;
    pthread_mutex_lock(&registry);
    Program **link = find(key), *program = *link;
    const int unused = program && !program->users;
    if (unused) *link = program->next;
    pthread_mutex_unlock(&registry);
    if (unused) free(program);
    return unused;
}

static void drop_user(void *program) {
    if (forked) return;
    pthread_mutex_lock(&registry);
    ((Program *)program)->users--;
    pthread_mutex_unlock(&registry);
}

// A program is the state of each call site. XLA gives the type its number, and drops the state with its executable.
XLA_FFI_TypeId satura_type_id;

// Version 0.1 of the FFI (jax 0.8.0) takes the deleter with each state, and later ones take it with the type.
// From 0.3 (jax 0.9.1) on, a call site has a state for each stage.
#if XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR < 2
#define DELETER .deleter = drop_user,
#else
#define DELETER
XLA_FFI_TypeInfo satura_type_info = {.struct_size = XLA_FFI_TypeInfo_STRUCT_SIZE, .deleter = drop_user};
#endif
#if XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR < 3
#define STAGE
#else
#define STAGE .stage = XLA_FFI_ExecutionStage_INSTANTIATE,
#endif

static XLA_FFI_Error *fail(XLA_FFI_CallFrame *frame, XLA_FFI_Error_Code code, const char *message) {
    XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, .message = message, .errc = code};
    return frame->api->XLA_FFI_Error_Create(&args);
}

static XLA_FFI_Error *instantiate(XLA_FFI_CallFrame *frame) {
    const XLA_FFI_Scalar *key = frame->attrs.attrs[0];
    pthread_mutex_lock(&registry);
    Program *program = *find(*(const uint64_t *)key->value);
    if (program) program->users++;
    pthread_mutex_unlock(&registry);
    if (!program) return fail(frame, XLA_FFI_Error_Code_NOT_FOUND, "this calls Satura code that is not in this process");
    XLA_FFI_State_Set_Args args = {XLA_FFI_State_Set_Args_STRUCT_SIZE, .ctx = frame->ctx, .type_id = &satura_type_id,
                                   .state = program, STAGE DELETER};
    XLA_FFI_Error *error = frame->api->XLA_FFI_State_Set(&args);
    if (error) drop_user(program);
    return error;
}

static XLA_FFI_Error *execute(XLA_FFI_CallFrame *frame) {
    XLA_FFI_State_Get_Args args = {XLA_FFI_State_Get_Args_STRUCT_SIZE, .ctx = frame->ctx, .type_id = &satura_type_id,
                                   STAGE};
    XLA_FFI_Error *error = frame->api->XLA_FFI_State_Get(&args);
    if (error) return error;
    Program *program = args.state;

    // The launch function takes a null pointer, the inputs and then the outputs, as in runtime/cpu/executable.py.
    char *bases[1 + frame->args.size + frame->rets.size], **base = bases;
    *base++ = NULL;
    for (int64_t i = 0; i < frame->args.size; i++) *base++ = ((XLA_FFI_Buffer *)frame->args.args[i])->data;
    for (int64_t i = 0; i < frame->rets.size; i++) *base++ = ((XLA_FFI_Buffer *)frame->rets.rets[i])->data;

    // XLA flushes subnormal numbers to zero. Threads that OpenMP starts here would do so for ever, for PyTorch too.
    fenv_t of_xla;
    fegetenv(&of_xla);
    fesetenv(FE_DFL_ENV);
    pthread_mutex_lock(&program->turn);
    const int faults = program->launch(program->plan, bases, program->threads);
    pthread_mutex_unlock(&program->turn);
    fesetenv(&of_xla);

    if (!faults) return NULL;
    if (faults & INDEX_FAULT)
        return fail(frame, XLA_FFI_Error_Code_OUT_OF_RANGE, "index out of range in a gather or scatter");
    return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, "integer division by zero");
}

XLA_FFI_Error *satura_handler(XLA_FFI_CallFrame *frame) {
    XLA_FFI_Extension_Base *extension = frame->extension_start;
    if (extension && extension->type == XLA_FFI_Extension_Metadata) {
        XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)extension)->metadata;
        metadata->api_version =
            (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
        metadata->traits = 0;
        metadata->state_type_id = satura_type_id;
        return NULL;
    }
    if (forked) return fail(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION, "JAX cannot run in a forked child");
    return frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE ? instantiate(frame) : execute(frame);
}
