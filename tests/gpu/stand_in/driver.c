// A stand-in for libcuda, for machines without a card. It proves logic, never the real thing.
//
// Device memory is shared between processes, and faults when the host touches it. Each stream is a
// thread. It is stricter than the driver: what CUDA leaves undefined, or would answer by waiting
// for the whole device, is a *misuse*, which ends the process. There is no call that synchronises.
//
//   STAND_IN_FAIL     names of functions that fail; "zeros" makes mapped memory lose what is
//   written STAND_IN_MEMORY   the bytes that a process may allocate
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { NOT_READY = 600, NOT_SUPPORTED = 801, CARDS = 4, GATHER_ROWS = 160, RELAXED = 2 };
enum Kind { OWN, MAPPED, PINNED, REGISTERED };

typedef struct Region {
  char *address, *bytes;  // as the caller knows it, and where it really is
  size_t size;
  enum Kind kind;
  int fd, device, uses;
  struct Region* next;
} Region;

typedef struct Stream Stream;
typedef struct Work {
  enum { COPY, WRITE, WAIT_VALUE, WAIT_STREAM, CALL } what;
  char *to, *from;
  size_t size;  // or a value, or a position in `other`
  Stream* other;
  void (*call)(char*);
  Region* regions[2];
  struct Work* next;
} Work;

struct Stream {
  int device, destroyed;
  size_t given, done;
  Work *first, *last;
  pthread_cond_t news;
  Stream* next;
};

typedef struct {
  int device, destroyed;
  Stream* stream;
  size_t position;
  void* others;  // an event, for one that follows several streams
} Event;

typedef struct {
  int device;
  Stream* legacy;
} Context;

typedef struct {
  int pid, fd;
  uint64_t inode;
  char padding[48];
} IpcHandle;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static Region* regions;
static Stream* streams;
static Context contexts[CARDS];
static __thread Context* stack[16];
static __thread int depth, capture_mode;
static int visible;
// Tests read these.
long initialised, device_bytes, pinned_bytes, mappings, allocations, frees, copies, launches,
    events;

static void unlock(int* unused) { pthread_mutex_unlock(&mutex); }

static void require(int holds, const char* function, const char* misuse) {
  if (holds) return;
  fprintf(stderr, "misuse of %s: %s\n", function, misuse);
  abort();
}

static int told_to(const char* name) {
  const char* names = getenv("STAND_IN_FAIL");
  return names && strstr(names, name);
}

#define REQUIRE(holds, misuse) require(holds, __func__, misuse)
#define LOCKED int guard __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex)
#define STARTED                                       \
  LOCKED;                                             \
  REQUIRE(initialised, "cuInit has not been called"); \
  if (told_to(__func__)) return NOT_SUPPORTED
#define IN_CONTEXT \
  STARTED;         \
  REQUIRE(depth, "no context is current")
#define CURRENT (stack[depth - 1])

// Streams

static void* run_stream(void* self) {
  Stream* stream = self;
  for (LOCKED;;) {
    Work* work = stream->first;
    if (!work && stream->destroyed) return NULL;
    if (!work) {
      pthread_cond_wait(&stream->news, &mutex);
      continue;
    }
    while (work->what == WAIT_STREAM && work->other->done < work->size) {
      pthread_cond_wait(&progress, &mutex);
    }
    pthread_mutex_unlock(&mutex);
    if (work->what == COPY) memcpy(work->to, work->from, work->size);
    if (work->what == CALL) work->call(work->to);
    while (work->what == WAIT_VALUE &&
           (int32_t)(__atomic_load_n((uint32_t*)work->to, __ATOMIC_ACQUIRE) - work->size) < 0) {
      usleep(200);
    }
    pthread_mutex_lock(&mutex);
    if (work->what == WRITE) __atomic_store_n((uint32_t*)work->to, work->size, __ATOMIC_RELEASE);
    for (int i = 0; i < 2; ++i) {
      if (work->regions[i]) --work->regions[i]->uses;
    }
    stream->first = work->next;
    ++stream->done;
    free(work);
    pthread_cond_broadcast(&progress);
  }
}

static Stream* new_stream(int device) {
  Stream* stream = calloc(1, sizeof *stream);
  stream->device = device;
  stream->next = streams;
  streams = stream;
  pthread_cond_init(&stream->news, NULL);
  pthread_t thread;
  pthread_create(&thread, NULL, run_stream, stream);
  pthread_detach(thread);
  return stream;
}

static Stream* resolve(Stream* stream) {
  if (!stream) return CURRENT->legacy;
  REQUIRE(!stream->destroyed, "the stream has been destroyed");
  REQUIRE(stream->device == CURRENT->device, "the stream belongs to another context");
  return stream;
}

static int give(Stream* stream, Work work) {
  stream = resolve(stream);
  Work* kept = memcpy(malloc(sizeof work), &work, sizeof work);
  *(stream->first ? &stream->last->next : &stream->first) = kept;
  stream->last = kept;
  ++stream->given;
  return pthread_cond_signal(&stream->news);
}

// Only the copy engines reach another device of this process.
static char* use(const char* address, size_t size, Region** found, int by_engine) {
  for (Region* region = regions; region; region = region->next) {
    if (address < region->address || address + size > region->address + region->size) continue;
    REQUIRE(by_engine || region->kind >= PINNED || region->device == CURRENT->device,
            "the memory belongs to another context");
    ++(*found = region)->uses;
    return region->bytes + (address - region->address);
  }
  REQUIRE(0, "the memory is pageable, freed, or too short");
  return NULL;
}

static int give_copy(char* to, char* from, size_t size, Stream* stream, int by_engine) {
  Work work = {COPY, .size = size};
  work.to = use(to, size, &work.regions[0], by_engine);
  work.from = use(from, size, &work.regions[1], 0);
  return give(stream, work);
}

static int give_word(int what, char* address, uint32_t value, Stream* stream) {
  REQUIRE((uintptr_t)address % 4 == 0, "the word is not aligned");
  Work work = {what, .size = value};
  work.to = use(address, 4, &work.regions[0], 0);
  return give(stream, work);
}

int cuStreamCreate(Stream** out, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == 1, "the stream would wait for the default one");
  *out = new_stream(CURRENT->device);
  return OK;
}

int cuStreamDestroy_v2(Stream* stream) {
  IN_CONTEXT;
  resolve(stream)->destroyed = 1;
  return pthread_cond_signal(&stream->news);
}

int cuStreamQuery(Stream* stream) {
  IN_CONTEXT;
  return resolve(stream)->first ? NOT_READY : OK;
}

int cuMemcpyAsync(char* to, char* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  ++copies;
  return give_copy(to, from, size, stream, 1);
}

int cuStreamWriteValue32_v2(Stream* stream, char* address, uint32_t value, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(!flags, "the write has no barrier");
  return give_word(WRITE, address, value, stream);
}

int cuStreamWaitValue32_v2(Stream* stream, char* address, uint32_t value, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(!flags, "only the default comparison is known here");
  return give_word(WAIT_VALUE, address, value, stream);
}

// A kernel of the tests' own: calls `call` in the stream's order, with the real bytes.
int stand_in_launch(void (*call)(char*), char* address, size_t size, Stream* stream) {
  IN_CONTEXT;
  Work work = {CALL, .call = call};
  work.to = use(address, size, &work.regions[0], 0);
  return give(stream, work);
}

// The PTX is not run. This does what its one kernel promises.
int cuModuleLoadData(const char** out, const char* code) {
  IN_CONTEXT;
  *out = strdup(code);
  return OK;
}

int cuModuleGetFunction(const char** out, const char* module, const char* name) {
  IN_CONTEXT;
  char entry[100];
  snprintf(entry, sizeof entry, ".entry %s(.param .align 8 .b8 copies[%d])", name,
           24 * GATHER_ROWS);
  return (*out = strstr(module, entry)) ? OK : INVALID_VALUE;
}

int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream* stream,
                   void** arguments, void** extra) {
  IN_CONTEXT;
  REQUIRE(function && x && x <= GATHER_ROWS && y && threads_x && threads_x <= 1024 && z == 1 &&
              threads_y == 1 && threads_z == 1 && !shared && !extra,
          "the launch has the wrong shape");
  char* rows[GATHER_ROWS][3];
  memcpy(rows, arguments[0], sizeof rows);
  for (unsigned i = 0; i < x; ++i) give_copy(rows[i][0], rows[i][1], (size_t)rows[i][2], stream, 0);
  ++launches;
  return OK;
}

// Events

int cuEventCreate(Event** out, unsigned flags) {
  IN_CONTEXT;
  (*out = calloc(1, sizeof(Event)))->device = CURRENT->device;
  ++events;
  return OK;
}

int cuEventDestroy_v2(Event* event) {
  IN_CONTEXT;
  REQUIRE(!event->destroyed++, "the event has been destroyed");
  --events;
  return OK;
}

int cuEventRecord(Event* event, Stream* stream) {
  IN_CONTEXT;
  REQUIRE(!event->destroyed && event->device == CURRENT->device, "the event is not this context's");
  event->position = (event->stream = resolve(stream))->given;
  return OK;
}

int cuCtxRecordEvent(Context* context, Event* event) {
  STARTED;
  REQUIRE(!event->stream && event->device == context->device, "the event is used, or another's");
  for (Stream* stream = streams; stream; stream = stream->next) {
    if (stream->device != context->device) continue;
    Event* others = event->stream ? memcpy(malloc(sizeof *event), event, sizeof *event) : NULL;
    *event = (Event){context->device, 0, stream, stream->given, others};
  }
  return OK;
}

int cuEventQuery(Event* event) {
  IN_CONTEXT;
  char thread[16];  // Python gives the kernel a thread's name from 3.14 on
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  REQUIRE(capture_mode == RELAXED || strcmp(thread, "stagewire-gpu"),
          "another thread might be capturing a graph");
  REQUIRE(!event->destroyed && event->stream, "the event is destroyed, or was never recorded");
  while (event && event->stream->done >= event->position) event = event->others;
  return event ? NOT_READY : OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(!event->destroyed && event->stream, "the event is destroyed, or was never recorded");
  return give(stream, (Work){WAIT_STREAM, .other = event->stream, .size = event->position});
}

// Memory

static char* add(char* address, char* bytes, size_t size, enum Kind kind, int fd) {
  if (!address) address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Region region = {address, bytes, size, kind, fd, CURRENT->device, 0, regions};
  regions = memcpy(malloc(sizeof region), &region, sizeof region);
  return address;
}

static Region** find(char* address, enum Kind kind) {
  Region** link = &regions;
  while (*link && ((*link)->address != address || (*link)->kind != kind)) link = &(*link)->next;
  REQUIRE(!!*link, "the address is not the start of such an allocation");
  return link;
}

// A process that is being killed may close its sockets a moment before it drops its locks.
static int is_unshared(int fd) {
  for (int tries = 0; tries < 200; tries++, usleep(1000)) {
    if (!flock(fd, LOCK_EX | LOCK_NB)) return 1;
  }
  return 0;
}

static size_t drop(char* address, enum Kind kind) {
  Region **link = find(address, kind), region = **link;
  REQUIRE(!region.uses, "a stream still uses the memory");
  REQUIRE(capture_mode == RELAXED, "another thread might be capturing a graph");
  REQUIRE(kind != OWN || is_unshared(region.fd), "another process has it mapped");
  free(*link);
  *link = region.next;
  if (kind != REGISTERED) munmap(region.bytes, region.size);
  if (kind <= MAPPED) munmap(region.address, region.size), close(region.fd);
  return region.size;
}

static char* map(size_t size, int flags, int fd) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
}

static size_t capacity(void) {
  const char* limit = getenv("STAND_IN_MEMORY");
  return limit ? strtoull(limit, NULL, 10) : 80ull << 30;
}

int cuMemGetInfo_v2(size_t* unused, size_t* total) {
  IN_CONTEXT;
  *unused = (*total = capacity()) - device_bytes;
  return OK;
}

int cuMemAlloc_v2(char** out, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (device_bytes + size > capacity()) return OUT_OF_MEMORY;
  const int fd = memfd_create("device", MFD_CLOEXEC);
  REQUIRE(!ftruncate(fd, size), "there is no room");
  *out = add(NULL, map(size, MAP_SHARED, fd), size, OWN, fd);
  device_bytes += size;
  ++allocations;
  return OK;
}

int cuMemFree_v2(char* address) {
  IN_CONTEXT;
  device_bytes -= drop(address, OWN);
  ++frees;
  return OK;
}

int cuMemHostAlloc(char** out, size_t size, unsigned flags) {
  IN_CONTEXT;
  char* bytes = map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  *out = add(bytes, bytes, size, PINNED, -1);
  pinned_bytes += size;
  ++allocations;
  return OK;
}

int cuMemFreeHost(char* address) {
  IN_CONTEXT;
  pinned_bytes -= drop(address, PINNED);
  ++frees;
  return OK;
}

// As on some systems, the device knows registered memory by another address.
int cuMemHostRegister_v2(char* host, size_t size, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags & 2, "the memory is not mapped for the device");
  add(NULL, host, size, REGISTERED, -1);
  return OK;
}

static char* alias_of(char* host) {
  Region* region = regions;
  while (region && region->bytes != host) region = region->next;
  REQUIRE(!!region, "the memory is not registered");
  return region->address;
}

int cuMemHostGetDevicePointer_v2(char** out, char* host, unsigned flags) {
  IN_CONTEXT;
  *out = alias_of(host);
  return flags ? INVALID_VALUE : OK;
}

int cuMemHostUnregister(char* host) {
  IN_CONTEXT;
  drop(alias_of(host), REGISTERED);
  return OK;
}

int cuIpcGetMemHandle(IpcHandle* out, char* address) {
  IN_CONTEXT;
  const Region* region = *find(address, OWN);
  REQUIRE(region->size % (2 << 20) == 0, "a peer would see the allocation's neighbours");
  struct stat file;
  fstat(region->fd, &file);
  *out = (IpcHandle){getpid(), region->fd, file.st_ino, .padding[47] = 1};
  return OK;
}

int cuIpcOpenMemHandle_v2(char** out, IpcHandle handle, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(handle.padding[47] == 1 && flags == 1, "the handle or the flags are wrong");
  REQUIRE(handle.pid != getpid(), "the handle is this process's own");
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
  const int fd = open(path, O_RDWR | O_CLOEXEC);
  struct stat file;
  if (fd < 0 || fstat(fd, &file) || file.st_ino != handle.inode) return INVALID_VALUE;
  flock(fd, LOCK_SH);
  char* bytes = map(file.st_size, told_to("zeros") ? MAP_PRIVATE : MAP_SHARED, fd);
  *out = add(NULL, bytes, file.st_size, MAPPED, fd);
  ++mappings;
  ++allocations;
  return OK;
}

int cuIpcCloseMemHandle(char* address) {
  IN_CONTEXT;
  drop(address, MAPPED);
  --mappings;
  return OK;
}

// Devices and contexts

int cuInit(unsigned flags) {
  LOCKED;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  visible = !list ? CARDS : *list != 0;
  for (; list && *list; ++list) visible += *list == ',';
  initialised = visible > 0;
  return flags ? INVALID_VALUE : visible ? OK : NO_DEVICE;
}

int cuGetErrorName(int error, const char** out) {
  *out = error == NOT_SUPPORTED   ? "CUDA_ERROR_NOT_SUPPORTED"
         : error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                  : NULL;
  return *out ? OK : INVALID_VALUE;
}

int cuDeviceGetCount(int* out) {
  STARTED;
  *out = visible;
  return OK;
}

int cuDeviceGet(int* out, int ordinal) {
  STARTED;
  *out = ordinal;
  return ordinal >= 0 && ordinal < visible ? OK : INVALID_DEVICE;
}

int cuDeviceGetName(char* out, int size, int device) {
  snprintf(out, size, "Stand-in");
  return OK;
}

int cuDeviceGetPCIBusId(char* out, int size, int device) {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");  // of single digits
  snprintf(out, size, "0000:0%c:00.0", list ? list[2 * device] : '0' + device);
  return OK;
}

int cuDevicePrimaryCtxRetain(Context** out, int device) {
  STARTED;
  if (!contexts[device].legacy) contexts[device] = (Context){device, new_stream(device)};
  *out = &contexts[device];
  return OK;
}

int cuCtxGetCurrent(Context** out) {
  STARTED;
  *out = depth ? CURRENT : NULL;
  return OK;
}

int cuCtxSetCurrent(Context* context) {
  STARTED;
  depth += !depth;
  CURRENT = context;
  return OK;
}

int cuCtxPushCurrent_v2(Context* context) {
  STARTED;
  REQUIRE(context && depth < 16, "contexts are pushed and never popped");
  stack[depth++] = context;
  return OK;
}

int cuCtxPopCurrent_v2(Context** out) {
  IN_CONTEXT;
  *out = stack[--depth];
  return OK;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int wanted = *mode;
  if (wanted > RELAXED) return INVALID_VALUE;
  *mode = capture_mode;
  capture_mode = wanted;
  return OK;
}
