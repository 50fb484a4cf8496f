// A stand-in for the CUDA driver, runtime and cuBLAS. Device memory is host memory and no kernel
// runs, so values and times mean nothing. It notes each launch and each wait for the device.
// Whatever torch or Triton calls beyond these functions succeeds and does nothing: see build.py.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

#define OK 0
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// ---- The journal, which __init__.py reads: one line for each thing that happened.

static FILE *journal;
static char *journal_text;
static size_t journal_size;

static void note(FILE *file, const char *kind, const char *what) {
    pthread_mutex_lock(&lock);
    if (file) fprintf(file, "%s %s\n", kind, what);
    pthread_mutex_unlock(&lock);
}

void stand_in_open_journal(void) { journal = open_memstream(&journal_text, &journal_size); }

const char *stand_in_close_journal(void) {
    FILE *file = journal;
    journal = NULL;
    fclose(file);
    return journal_text;
}

// ---- The chip: an H100, unless STAND_IN_CAPABILITY names another generation.

static int capability(void) {
    const char *given = getenv("STAND_IN_CAPABILITY");
    return given ? atoi(given) : 90;
}

static const size_t MEMORY = 80UL << 30;

static int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
        case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        default: return 1;
    }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *chip, int device) {
    *chip = (struct cudaDeviceProp){
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .totalGlobalMem = MEMORY,
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    snprintf(chip->name, sizeof chip->name, "Stand-in sm%d", capability());
    return OK;
}

#define ANSWERS(function, type, answer) \
    int function(type *result) { *result = (answer); return OK; }

ANSWERS(cudaGetDeviceCount, int, 1)
ANSWERS(cudaGetDevice, int, 0)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cudaDriverGetVersion, int, 13000)
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cudaRuntimeGetVersion, int, 13000)
ANSWERS(cuCtxGetCurrent, void *, &lock)
ANSWERS(cuDevicePrimaryCtxRetain, void *, &lock)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

int cudaDeviceGetAttribute(int *result, int which) { *result = attribute(which); return OK; }
int cuDeviceGetAttribute(int *result, int which) { *result = attribute(which); return OK; }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = MEMORY; return OK; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -5; return OK; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = 1;
    return OK;
}

int cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned version, unsigned long long flags, int *is_missing
) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (is_missing) *is_missing = !*function;
    return OK;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
        case cudaErrorStreamCaptureUnsupported: return "not permitted while a graph is captured";
        case cudaErrorInvalidConfiguration: return "the grid is empty or too large";
        default: return "refused by the stand-in driver";
    }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return OK; }

// ---- Handles that nobody looks into, but that must differ.

#define CREATES(function) ANSWERS(function, void *, calloc(1, 512))

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

// ---- Streams and graphs. A captured launch is noted each time that its graph is replayed.

struct graph { FILE *file; char *text; size_t size; };

static struct graph *captured;
static void *captured_streams[16];  // the one that began the capture, and those that joined it
static int captured_count;
static unsigned long long captures;

static int launch(const char *kind, const char *name) {
    if (captured) fputs("replayed_", captured->file);
    note(captured ? captured->file : journal, kind, name);
    return OK;
}

static int wait_for_device(const char *how) {
    note(journal, "wait", how);
    return captured ? cudaErrorStreamCaptureUnsupported : OK;
}

int cudaDeviceSynchronize(void) { return wait_for_device(__func__); }
int cudaEventSynchronize(void) { return wait_for_device(__func__); }

int cudaStreamBeginCapture(void *stream) {
    captured = calloc(1, sizeof *captured);
    captured->file = open_memstream(&captured->text, &captured->size);
    captured_streams[0] = stream, captured_count = 1, captures++;
    return OK;
}

int cudaStreamEndCapture(void *stream, struct graph **graph) {
    fclose(captured->file);
    *graph = captured, captured = NULL;
    return OK;
}

static int is_captured(void *stream) {
    for (int i = 0; captured && i < captured_count; i++)
        if (captured_streams[i] == stream) return 1;
    return 0;
}

int cudaStreamWaitEvent(void *stream) {
    if (captured && !is_captured(stream) && captured_count < 16)
        captured_streams[captured_count++] = stream;
    return OK;
}

int cudaStreamGetCaptureInfo(void *stream, int *is_capturing, unsigned long long *id) {
    *is_capturing = is_captured(stream);
    if (id) *id = captures;
    return OK;
}

// In the relaxed mode a thread may wait for a stream that is not captured, as torch's generator does.
static _Thread_local int capture_mode;
enum { RELAXED = 2 };

int cudaThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode, *mode = old;
    return OK;
}

int cudaStreamSynchronize(void *stream) {
    int refusal = wait_for_device(__func__);
    return capture_mode == RELAXED && !is_captured(stream) ? OK : refusal;
}

int cudaStreamIsCapturing(void *stream, int *is_capturing) {
    return cudaStreamGetCaptureInfo(stream, is_capturing, NULL);
}

int cudaGraphGetNodes(struct graph *graph, void *nodes, size_t *count) {
    *count = graph->size > 0;
    return OK;
}

int cudaGraphInstantiateWithFlags(struct graph **executable, struct graph *graph) {
    *executable = graph;
    return OK;
}

int cudaGraphLaunch(struct graph *graph) {
    note(journal, "replay", "graph");
    if (journal) fputs(graph->text, journal);
    return OK;
}

// Long enough that a benchmark which fills a time budget soon stops repeating.
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 10; return OK; }

// ---- Memory. Pages that nothing writes take none, so full-size models fit.

static struct allocation { char *start; size_t size; int kind; } allocations[1 << 16];
static size_t allocation_count;

static int allocate(void **result, size_t size, int kind) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *result = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    size_t slot = __sync_fetch_and_add(&allocation_count, 1);
    if (*result == MAP_FAILED || slot >= COUNT(allocations)) return cudaErrorMemoryAllocation;
    allocations[slot] = (struct allocation){*result, size + 1, kind};
    return OK;
}

static struct allocation *holding(const char *address) {
    for (struct allocation *each = allocations + allocation_count; each-- > allocations;)
        if (address >= each->start && address < each->start + each->size) return each;
    return NULL;
}

int cudaMalloc(void **result, size_t size) { return allocate(result, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **result, size_t size) { return allocate(result, size, cudaMemoryTypeHost); }

int cudaFree(void *address) {
    struct allocation *found = holding(address);
    if (found) munmap(found->start, found->size), found->size = 0;
    return OK;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *result, void *address) {
    struct allocation *found = holding(address);
    *result = (struct cudaPointerAttributes){
        .type = found ? found->kind : cudaMemoryTypeUnregistered,
        .devicePointer = address,
        .hostPointer = address,
    };
    return OK;
}

// Triton asks this of each pointer, and so refuses a tensor on the host.
int cuPointerGetAttribute(void **result, int which, void *address) {
    *result = address;
    return holding(address) ? OK : cudaErrorInvalidValue;
}

// Small copies are made, so that sizes and offsets come back as they were sent.
static int is_small(size_t size) { return size <= 1 << 20; }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    if (is_small(size) && !captured) memmove(to, from, size);
    return launch("copy", direction == cudaMemcpyDeviceToDevice ? "within" : "across");
}

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    return wait_for_device(__func__) ?: cudaMemcpyAsync(to, from, size, direction);
}

int cudaMemsetAsync(void *to, int byte, size_t size) {
    if (is_small(size) && !captured) memset(to, byte, size);
    return OK;
}

// ---- Kernels. The handle of each is its name.

static struct { const void *stub; const char *name; } compiled_in[1 << 18];
static size_t compiled_in_count;

void __cudaRegisterFunction(void *binary, const void *stub, char *function, const char *name) {
    if (compiled_in_count == COUNT(compiled_in)) abort();
    compiled_in[compiled_in_count].stub = stub;
    compiled_in[compiled_in_count++].name = name;
}

static const char *name_of(const void *stub) {
    for (size_t i = 0; i < compiled_in_count; i++)
        if (compiled_in[i].stub == stub) return compiled_in[i].name;
    return "unknown";
}

int __cudaGetKernel(const char **kernel, const void *stub) { *kernel = name_of(stub); return OK; }
int __cudaLaunchKernel(const char *kernel) { return launch("kernel", kernel); }
int cudaLaunchKernel(const void *stub) { return launch("kernel", name_of(stub)); }
int cudaLaunchKernelExC(void *config, const void *stub) { return cudaLaunchKernel(stub); }

int cuModuleGetFunction(const char **kernel, void *module, const char *name) {
    *kernel = strdup(name);
    return OK;
}

int cuLaunchKernel(const char *kernel, unsigned x, unsigned y, unsigned z) {
    if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535)
        return cudaErrorInvalidConfiguration;
    return launch("kernel", kernel);
}

int cuLaunchKernelEx(const unsigned *grid, const char *kernel) {
    return cuLaunchKernel(kernel, grid[0], grid[1], grid[2]);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *result) {
    *result = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = capability(),
        .binaryVersion = capability(),
    };
    return OK;
}

int cuFuncGetAttribute(int *result, int which) {
    enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
    *result = which == MAX_THREADS_PER_BLOCK ? 1024 : which == REGISTERS ? 32 : 0;
    return OK;
}

// ---- cuBLAS. Of its own refusals only one is here: FP8 operands and scales that are misaligned.

enum { BIAS_POINTER = 8, A_SCALE_POINTER = 17, B_SCALE_POINTER = 18, NOT_SUPPORTED = 15 };

CREATES(cublasLtMatmulDescCreate)

int cublasLtMatmulDescDestroy(void *description) { free(description); return OK; }

int cublasLtMatmulDescSetAttribute(uintptr_t *description, int which, void *value, size_t size) {
    if (which <= B_SCALE_POINTER && size <= sizeof *description)
        memcpy(description + which, value, size);
    return OK;
}

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *description, void *a, void *b, void *c, void *d, void *preference,
    int wanted, void *results, int *found
) {
    *found = 1;
    return OK;
}

int cublasLtMatmul(
    void *handle, uintptr_t *description, void *alpha, uintptr_t a, void *a_layout, uintptr_t b,
    void *b_layout, void *beta, void *c, void *c_layout, uintptr_t result
) {
    uintptr_t scales = description[A_SCALE_POINTER] | description[B_SCALE_POINTER];
    if (scales && (a | b | result | scales | description[BIAS_POINTER]) % 16) return NOT_SUPPORTED;
    return launch("gemm", scales ? "scaled" : "plain");
}

int cublasGemmEx(void) { return launch("gemm", "plain"); }
int cublasGemmStridedBatchedEx(void) { return launch("gemm", "plain"); }
int cublasSgemm_v2(void) { return launch("gemm", "plain"); }
int cublasSgemmStridedBatched(void) { return launch("gemm", "plain"); }
