/* A plug-in as a vendor built it for version 1: one device made of memfds. Each hook writes its
 * name to hooks.log. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <tensorlend_plugin.h>

#define AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field " has moved")
#define IS(value, stored) _Static_assert((value) == (stored), #value " has changed")

IS(TL_OK, 0);
IS(TL_FAILED, 1);
IS(TL_NOT_EXPORTABLE, -1000);
IS(TL_OUTLIVES_EXPORTER, 1);
IS(TL_BINDS_IMPORTER, 2);
IS(sizeof(tl_error), 256);
IS(sizeof(tl_device_info), 160);
AT(tl_device_info, uuid, 128);
AT(tl_device_info, memory, 144);
AT(tl_device_info, granularity, 152);
IS(sizeof(tl_bytes), 1028);
AT(tl_bytes, data, 4);
IS(sizeof(tl_export), 1060);
AT(tl_export, fd_count, 1028);
AT(tl_export, fds, 1032);
AT(tl_plugin, abi_version, 0);
AT(tl_plugin, flags, 4);
AT(tl_plugin, name, 8);
AT(tl_plugin, dead_holder_delay_ms, 16);
AT(tl_plugin, device_count, 24);
AT(tl_plugin, device_info, 32);
AT(tl_plugin, allocate, 40);
AT(tl_plugin, free, 48);
AT(tl_plugin, read, 56);
AT(tl_plugin, write, 64);
AT(tl_plugin, synchronize, 72);
AT(tl_plugin, device_address, 80);
AT(tl_plugin, export_memory, 88);
AT(tl_plugin, import_memory, 96);
AT(tl_plugin, close_memory, 104);
AT(tl_plugin, identity, 112);
AT(tl_plugin, compatible, 120);
AT(tl_plugin, adopt, 128);
AT(tl_plugin, disown, 136);
AT(tl_plugin, create_event, 144);
AT(tl_plugin, destroy_event, 152);
AT(tl_plugin, record_event, 160);
AT(tl_plugin, query_event, 168);
AT(tl_plugin, export_event, 176);
AT(tl_plugin, import_event, 184);
AT(tl_plugin, wait_event, 192);
enum { TABLE_SIZE = 200 };

typedef struct {
    int fd;
    size_t len;
    char *start;
} memory;

static int32_t note(const char *hook) {
    FILE *log = fopen("hooks.log", "a");
    fprintf(log, "%s\n", hook + strlen("old_"));
    return fclose(log);
}
#define DONE note(__func__)

static int32_t fail(tl_error *error, int32_t status, const char *reason) {
    strcpy(error->message, reason);
    return status;
}

static void put(tl_bytes *bytes, const char *text) {
    bytes->len = strlen(text);
    memcpy(bytes->data, text, bytes->len);
}

static int says(const tl_bytes *bytes, const char *text) {
    return bytes->len == strlen(text) && !memcmp(bytes->data, text, bytes->len);
}

static memory *map(int fd, size_t len) {
    memory *new = malloc(sizeof *new);
    *new = (memory){fd, len, mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)};
    return new;
}

static void unmap(memory *old) {
    munmap(old->start, old->len);
    close(old->fd);
    free(old);
}

static int32_t old_device_count(uint32_t *count, tl_error *error) {
    *count = 1;
    return DONE;
}

static int32_t old_device_info(uint32_t device, tl_device_info *info, tl_error *error) {
    strcpy(info->name, "An old NPU");
    memcpy(info->uuid, "version 1 device", 16);
    info->memory = 1 << 30;
    info->granularity *= 2;
    return DONE;
}

static int32_t old_allocate(uint32_t device, size_t len, void **allocation, tl_error *error) {
    int fd = memfd_create("old", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (ftruncate(fd, len) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK))
        return fail(error, TL_FAILED, "no memory");
    *allocation = map(fd, len);
    return DONE;
}

static void old_free(uint32_t device, void *allocation) {
    unmap(allocation);
    DONE;
}

static int32_t old_read(void *from, size_t offset, void *into, size_t len, tl_error *error) {
    memcpy(into, ((memory *)from)->start + offset, len);
    return DONE;
}

static int32_t old_write(void *into, size_t offset, const void *from, size_t len, tl_error *error) {
    memcpy(((memory *)into)->start + offset, from, len);
    return DONE;
}

static int32_t old_synchronize(uint32_t device, uint64_t stream, tl_error *error) { return DONE; }

static uint64_t old_device_address(void *allocation) {
    DONE;
    return (uintptr_t)((memory *)allocation)->start;
}

static int32_t old_export_memory(void *allocation, const tl_bytes *importer, tl_export *exported,
                                 tl_error *error) {
    if (importer && !says(importer, "driver 1")) return fail(error, TL_NOT_EXPORTABLE, "a stranger");
    put(&exported->bytes, "memory");
    exported->fds[exported->fd_count++] = dup(((memory *)allocation)->fd);
    return DONE;
}

static int32_t old_import_memory(uint32_t device, size_t len, const tl_export *exported,
                                 void **allocation, tl_error *error) {
    if (!says(&exported->bytes, "memory") || exported->fd_count != 1)
        return fail(error, TL_FAILED, "not memory");
    *allocation = map(dup(exported->fds[0]), len);
    return DONE;
}

static void old_close_memory(uint32_t device, void *allocation) {
    unmap(allocation);
    DONE;
}

static int32_t old_identity(uint32_t device, tl_bytes *identity, tl_error *error) {
    put(identity, "driver 1");
    return DONE;
}

static int32_t old_compatible(uint32_t device, const tl_bytes *peer, tl_error *error) {
    return says(peer, "driver 1") ? DONE : fail(error, 42, "another driver");
}

/* Any host address will do, as the second byte of an allocation. */
static int32_t old_adopt(uint32_t device, uint64_t address, size_t len, void **allocation,
                         size_t *size, size_t *offset, tl_error *error) {
    memory *whole = *allocation = malloc(sizeof *whole);
    *whole = (memory){-1, *size = len + 1, (char *)(uintptr_t)address - (*offset = 1)};
    return DONE;
}

static void old_disown(uint32_t device, void *allocation) {
    free(allocation);
    DONE;
}

/* No work is ever queued, so an event has no state. */
static int32_t old_create_event(uint32_t device, void **event, tl_error *error) { return DONE; }
static void old_destroy_event(uint32_t device, void *event) { DONE; }
static int32_t old_record_event(void *event, uint64_t stream, tl_error *error) { return DONE; }
static int32_t old_wait_event(void *event, uint64_t stream, tl_error *error) { return DONE; }

static int32_t old_query_event(void *event, int32_t *is_done, tl_error *error) {
    *is_done = 1;
    return DONE;
}

static int32_t old_export_event(void *event, const tl_bytes *importer, tl_export *exported,
                                tl_error *error) {
    put(&exported->bytes, "event");
    return DONE;
}

static int32_t old_import_event(uint32_t device, const tl_export *exported, void **event,
                                tl_error *error) {
    return says(&exported->bytes, "event") ? DONE : fail(error, TL_FAILED, "not an event");
}

static const tl_plugin TABLE = {
    .abi_version = 1,
    .flags = TL_OUTLIVES_EXPORTER,
    .name = "old",
    .dead_holder_delay_ms = 3,
    .device_count = old_device_count,
    .device_info = old_device_info,
    .allocate = old_allocate,
    .free = old_free,
    .read = old_read,
    .write = old_write,
    .synchronize = old_synchronize,
    .device_address = old_device_address,
    .export_memory = old_export_memory,
    .import_memory = old_import_memory,
    .close_memory = old_close_memory,
    .identity = old_identity,
    .compatible = old_compatible,
    .adopt = old_adopt,
    .disown = old_disown,
    .create_event = old_create_event,
    .destroy_event = old_destroy_event,
    .record_event = old_record_event,
    .query_event = old_query_event,
    .export_event = old_export_event,
    .import_event = old_import_event,
    .wait_event = old_wait_event,
};

/* The table ends where its memory does, so a loader that reads a later version's fields faults. */
const tl_plugin *tensorlend_plugin(void) {
    static char *end;
    if (!end) {
        size_t page = sysconf(_SC_PAGESIZE);
        end = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        end += page;
        mprotect(end, page, PROT_NONE);
        memcpy(end - TABLE_SIZE, &TABLE, TABLE_SIZE);
    }
    return (const tl_plugin *)(end - TABLE_SIZE);
}
