/* An example plug-in with every hook. Its two devices are made of memfds, and its streams of
 * threads, so work really does run late.
 *
 *     cc -shared -fPIC -pthread -I include examples/example_npu.c -o libexample_npu.so
 *
 * EXAMPLE_NPU_VISIBLE=1,0  the physical devices that this process sees, in order
 * EXAMPLE_NPU_IPC=0        a driver that cannot share, so tensors take the staged copy
 *
 * The example_npu_ functions stand for the vendor's own runtime; tensorlend does not call them.
 * The test hooks at the end let `tensorlend conformance` reach that runtime.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tensorlend_conformance.h"
#include "tensorlend_plugin.h"

enum { PHYSICAL_DEVICES = 2 };
static const char DRIVER_VERSION[] = "example 1";

static int32_t fail(tl_error *error, const char *reason) {
    snprintf(error->message, sizeof error->message, "%s", reason);
    return TL_FAILED;
}

/* Streams */

typedef struct task {
    void (*run)(void *);
    void *argument;
    struct task *next;
} task;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    task *first, *last;
    uint64_t queued, finished;
} queue;

static queue *default_streams[PHYSICAL_DEVICES];

static queue *queue_of(uint32_t device, uint64_t stream) {
    return stream ? (queue *)(uintptr_t)stream : default_streams[device];
}

static void *serve(void *argument) {
    queue *q = argument;
    pthread_mutex_lock(&q->lock);
    for (;;) {
        while (!q->first) pthread_cond_wait(&q->changed, &q->lock);
        task *next = q->first;
        q->first = next->next;
        pthread_mutex_unlock(&q->lock);
        next->run(next->argument);
        free(next);
        pthread_mutex_lock(&q->lock);
        q->finished++;
        pthread_cond_broadcast(&q->changed);
    }
    return NULL;
}

/* A new stream, or 0. */
uint64_t example_npu_stream(void) {
    queue *q = malloc(sizeof *q);
    pthread_t thread;
    if (!q) return 0;
    *q = (queue){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&thread, NULL, serve, q)) return free(q), 0;
    pthread_detach(thread);
    return (uintptr_t)q;
}

/* Queues a "kernel", for which device addresses are plain pointers. */
int32_t example_npu_launch(uint32_t device, uint64_t stream, void (*run)(void *), void *argument) {
    queue *q = queue_of(device, stream);
    task *new = malloc(sizeof *new);
    if (!new) return TL_FAILED;
    *new = (task){run, argument, NULL};
    pthread_mutex_lock(&q->lock);
    *(q->first ? &q->last->next : &q->first) = new;
    q->last = new;
    q->queued++;
    pthread_cond_broadcast(&q->changed);
    pthread_mutex_unlock(&q->lock);
    return TL_OK;
}

static int32_t synchronize(uint32_t device, uint64_t stream, tl_error *error) {
    queue *q = queue_of(device, stream);
    pthread_mutex_lock(&q->lock);
    for (uint64_t goal = q->queued; q->finished < goal;) pthread_cond_wait(&q->changed, &q->lock);
    pthread_mutex_unlock(&q->lock);
    return TL_OK;
}

/* Devices */

static uint32_t visible[PHYSICAL_DEVICES];

static int32_t device_count(uint32_t *count, tl_error *error) {
    const char *list = getenv("EXAMPLE_NPU_VISIBLE");
    *count = 0;
    for (list = list ? list : "0,1"; *list; list++) {
        if (*list == ',') continue;
        if (*list < '0' || *list >= '0' + PHYSICAL_DEVICES || *count == PHYSICAL_DEVICES)
            return fail(error, "EXAMPLE_NPU_VISIBLE may list only 0 and 1");
        if (!default_streams[*count]) default_streams[*count] = (queue *)example_npu_stream();
        if (!default_streams[*count]) return fail(error, "cannot start a stream");
        visible[(*count)++] = (uint32_t)(*list - '0');
    }
    return TL_OK;
}

static int32_t device_info(uint32_t device, tl_device_info *info, tl_error *error) {
    snprintf(info->name, sizeof info->name, "Example NPU %u", visible[device]);
    memcpy(info->uuid, "example-npu", 11);
    info->uuid[15] = (uint8_t)visible[device];
    info->memory = 4ull << 30;
    return TL_OK;
}

/* Memory */

typedef struct buffer {
    char *start;
    size_t len;
    int fd; /* -1 if imported */
    uint32_t device;
    struct buffer *next;
} buffer;

static pthread_mutex_t buffers_lock = PTHREAD_MUTEX_INITIALIZER;
static buffer *buffers;

/* Maps a sealed memfd, which could otherwise be shrunk under us by a peer. */
static void *map(int fd, size_t len, tl_error *error) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) || (size_t)file.st_size < len)
        return fail(error, "not a sealed memfd of that size"), NULL;
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return start == MAP_FAILED ? (fail(error, strerror(errno)), NULL) : start;
}

static int new_memfd(size_t len, tl_error *error) {
    int fd = memfd_create("example-npu", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && !ftruncate(fd, (off_t)len) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)) return fd;
    fail(error, strerror(errno));
    if (fd >= 0) close(fd);
    return -1;
}

static int32_t open_buffer(buffer wanted, int from, void **allocation, tl_error *error) {
    buffer *new = malloc(sizeof *new);
    if (!new) return fail(error, "out of host memory");
    *new = wanted;
    if (!(new->start = map(from, new->len, error))) return free(new), TL_FAILED;
    pthread_mutex_lock(&buffers_lock);
    new->next = buffers;
    *allocation = buffers = new;
    pthread_mutex_unlock(&buffers_lock);
    return TL_OK;
}

static int32_t allocate(uint32_t device, size_t len, void **allocation, tl_error *error) {
    buffer wanted = {.len = len, .fd = new_memfd(len, error), .device = device};
    if (wanted.fd < 0) return TL_FAILED;
    if (open_buffer(wanted, wanted.fd, allocation, error)) return close(wanted.fd), TL_FAILED;
    return TL_OK;
}

static void release(uint32_t device, void *allocation) {
    buffer *old = allocation, **link = &buffers;
    pthread_mutex_lock(&buffers_lock);
    while (*link != old) link = &(*link)->next;
    *link = old->next;
    pthread_mutex_unlock(&buffers_lock);
    munmap(old->start, old->len);
    if (old->fd >= 0) close(old->fd);
    free(old);
}

static uint64_t device_address(void *allocation) {
    return (uintptr_t)((buffer *)allocation)->start;
}

static int32_t to_host(void *allocation, size_t offset, void *into, size_t len, tl_error *error) {
    memcpy(into, ((buffer *)allocation)->start + offset, len);
    return TL_OK;
}

static int32_t from_host(void *allocation, size_t offset, const void *from, size_t len,
                         tl_error *error) {
    memcpy(((buffer *)allocation)->start + offset, from, len);
    return TL_OK;
}

/* Sharing */

static int32_t identity(uint32_t device, tl_bytes *ours, tl_error *error) {
    memcpy(ours->data, DRIVER_VERSION, ours->len = sizeof DRIVER_VERSION);
    return TL_OK;
}

static int32_t compatible(uint32_t device, const tl_bytes *peer, tl_error *error) {
    if (peer->len == sizeof DRIVER_VERSION && !memcmp(peer->data, DRIVER_VERSION, peer->len))
        return TL_OK;
    return fail(error, "the peer has another driver version");
}

static int32_t export_fd(int fd, tl_export *exported, tl_error *error) {
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return fail(error, strerror(errno));
    exported->fds[exported->fd_count++] = copy;
    return TL_OK;
}

static int32_t export_memory(void *allocation, const tl_bytes *importer, tl_export *exported,
                             tl_error *error) {
    int fd = ((buffer *)allocation)->fd;
    if (fd < 0) return fail(error, "it was adopted from an import"), TL_NOT_EXPORTABLE;
    return export_fd(fd, exported, error);
}

static int32_t import_memory(uint32_t device, size_t len, const tl_export *exported,
                             void **allocation, tl_error *error) {
    if (exported->fd_count != 1) return fail(error, "memory takes one descriptor");
    buffer wanted = {.len = len, .fd = -1, .device = device};
    return open_buffer(wanted, exported->fds[0], allocation, error);
}

/* The vendor's own allocator, and adoption of what it gives */

static buffer *find(uint32_t device, uint64_t address) {
    pthread_mutex_lock(&buffers_lock);
    buffer *it = buffers;
    while (it && (it->device != device || address - device_address(it) >= it->len)) it = it->next;
    pthread_mutex_unlock(&buffers_lock);
    return it;
}

/* The address of new memory, or 0. */
uint64_t example_npu_malloc(uint32_t device, size_t len) {
    void *allocation;
    return allocate(device, len, &allocation, &(tl_error){0}) ? 0 : device_address(allocation);
}

void example_npu_free(uint32_t device, uint64_t address) {
    buffer *found = find(device, address);
    if (found) release(device, found);
}

static int32_t adopt(uint32_t device, uint64_t address, size_t len, void **allocation,
                     size_t *size, size_t *offset, tl_error *error) {
    buffer *found = find(device, address);
    if (!found) return fail(error, "the address is not memory of this device");
    *allocation = found;
    *size = found->len;
    *offset = address - device_address(found);
    return TL_OK;
}

static void disown(uint32_t device, void *allocation) {}

/* Events: two counters in shared memory, and a pidfd by which a waiter sees the maker die */

typedef struct {
    struct counters {
        _Atomic uint64_t recorded, reached;
    } *shared;
    int memfd, maker;
    uint32_t device;
    atomic_int users;
} event;

typedef struct {
    event *event;
    uint64_t count;
} point;

static void destroy_event(uint32_t device, void *pointer) {
    event *e = pointer;
    if (--e->users) return;
    if (e->shared) munmap(e->shared, sizeof *e->shared);
    if (e->memfd >= 0) close(e->memfd);
    if (e->maker >= 0) close(e->maker);
    free(e);
}

/* Takes over both descriptors, either of which may be -1. */
static int32_t open_event(uint32_t device, int memfd, int maker, void **out, tl_error *error) {
    event *e = malloc(sizeof *e);
    if (!e) return close(memfd), close(maker), fail(error, "out of host memory");
    *e = (event){.memfd = memfd, .maker = maker, .device = device, .users = 1};
    if (memfd < 0 || maker < 0) fail(error, "cannot open a descriptor");
    else e->shared = map(memfd, sizeof *e->shared, error);
    if (!e->shared) return destroy_event(device, e), TL_FAILED;
    *out = e;
    return TL_OK;
}

static int32_t create_event(uint32_t device, void **out, tl_error *error) {
    int self = (int)syscall(SYS_pidfd_open, getpid(), 0);
    return open_event(device, new_memfd(sizeof(struct counters), error), self, out, error);
}

static int32_t export_event(void *pointer, const tl_bytes *importer, tl_export *exported,
                            tl_error *error) {
    event *e = pointer;
    if (export_fd(e->memfd, exported, error)) return TL_FAILED;
    if (export_fd(e->maker, exported, error)) return close(exported->fds[0]), TL_FAILED;
    return TL_OK;
}

static int32_t import_event(uint32_t device, const tl_export *exported, void **out,
                            tl_error *error) {
    if (exported->fd_count != 2) return fail(error, "an event takes two descriptors");
    return open_event(device, fcntl(exported->fds[0], F_DUPFD_CLOEXEC, 0),
                      fcntl(exported->fds[1], F_DUPFD_CLOEXEC, 0), out, error);
}

static void reach(void *argument) {
    point *p = argument;
    p->event->shared->reached = p->count;
    destroy_event(p->event->device, p->event);
    free(p);
}

static void await(void *argument) {
    point *p = argument;
    struct pollfd death = {.fd = p->event->maker, .events = POLLIN};
    while (p->event->shared->reached < p->count && poll(&death, 1, 1) <= 0) {}
    destroy_event(p->event->device, p->event);
    free(p);
}

static int32_t launch_at(point at, uint64_t stream, void (*run)(void *), tl_error *error) {
    point *p = malloc(sizeof *p);
    if (!p) return fail(error, "out of host memory");
    *p = at;
    at.event->users++;
    if (!example_npu_launch(at.event->device, stream, run, p)) return TL_OK;
    at.event->users--;
    return free(p), fail(error, "out of host memory");
}

static int32_t record_event(void *pointer, uint64_t stream, tl_error *error) {
    event *e = pointer;
    return launch_at((point){e, ++e->shared->recorded}, stream, reach, error);
}

static int32_t wait_event(void *pointer, uint64_t stream, tl_error *error) {
    event *e = pointer;
    return launch_at((point){e, e->shared->recorded}, stream, await, error);
}

static int32_t query_event(void *pointer, int32_t *is_done, tl_error *error) {
    event *e = pointer;
    *is_done = e->shared->reached >= e->shared->recorded;
    return TL_OK;
}

/* The table */

#define WITHOUT_IPC                                                                             \
    .abi_version = TL_ABI_VERSION, .name = "npu", .device_count = device_count,                 \
    .device_info = device_info, .allocate = allocate, .free = release, .read = to_host,         \
    .write = from_host, .synchronize = synchronize, .device_address = device_address,           \
    .adopt = adopt, .disown = disown

const tl_plugin *tensorlend_plugin(void) {
    static const tl_plugin without_ipc = {WITHOUT_IPC};
    static const tl_plugin with_ipc = {
        WITHOUT_IPC,
        .flags = TL_OUTLIVES_EXPORTER,
        .export_memory = export_memory,
        .import_memory = import_memory,
        .close_memory = release,
        .identity = identity,
        .compatible = compatible,
        .create_event = create_event,
        .destroy_event = destroy_event,
        .record_event = record_event,
        .query_event = query_event,
        .export_event = export_event,
        .import_event = import_event,
        .wait_event = wait_event,
    };
    const char *ipc = getenv("EXAMPLE_NPU_IPC");
    return ipc && !strcmp(ipc, "0") ? &without_ipc : &with_ipc;
}

/* Test hooks, which only `tensorlend conformance` calls */

static int32_t test_stream(uint32_t device, uint64_t *stream, tl_error *error) {
    return (*stream = example_npu_stream()) ? TL_OK : fail(error, "cannot start a stream");
}

static int32_t test_launch(uint32_t device, uint64_t stream, void (*run)(void *), void *argument,
                           tl_error *error) {
    if (example_npu_launch(device, stream, run, argument)) return fail(error, "out of host memory");
    return TL_OK;
}

typedef struct {
    void *start;
    size_t len;
    uint8_t byte;
} filling;

static void fill_kernel(void *argument) {
    filling *f = argument;
    memset(f->start, f->byte, f->len);
    free(f);
}

static int32_t test_fill(uint32_t device, uint64_t stream, uint64_t address, size_t len,
                         uint8_t byte, tl_error *error) {
    filling *f = malloc(sizeof *f);
    if (!f) return fail(error, "out of host memory");
    *f = (filling){(void *)(uintptr_t)address, len, byte};
    return test_launch(device, stream, fill_kernel, f, error) ? (free(f), TL_FAILED) : TL_OK;
}

static int32_t test_malloc(uint32_t device, size_t len, uint64_t *address, tl_error *error) {
    return (*address = example_npu_malloc(device, len)) ? TL_OK : fail(error, "out of memory");
}

static int32_t test_memory_in_use(uint32_t device, uint64_t *bytes, tl_error *error) {
    *bytes = 0;
    pthread_mutex_lock(&buffers_lock);
    for (buffer *it = buffers; it; it = it->next) *bytes += it->device == device ? it->len : 0;
    pthread_mutex_unlock(&buffers_lock);
    return TL_OK;
}

const tl_conformance *tensorlend_conformance(void) {
    static const tl_conformance hooks = {
        .version = TL_CONFORMANCE_VERSION,
        .create_stream = test_stream,
        .launch = test_launch,
        .fill = test_fill,
        .device_malloc = test_malloc,
        .device_free = example_npu_free,
        .memory_in_use = test_memory_in_use,
    };
    return &hooks;
}
