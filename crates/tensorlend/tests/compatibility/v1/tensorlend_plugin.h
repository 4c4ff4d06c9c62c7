/* The C ABI by which a third-party device joins tensorlend. SPDX-License-Identifier: MIT
 *
 * A plug-in is a shared library that exports one function, tensorlend_plugin. It links against
 * nothing of tensorlend's, and is never unloaded.
 *
 * Hooks are called from any thread, several at once, and never in a child forked after the first
 * call. A `device` is an index from 0 to device_count - 1. Ranges are in bounds and not empty.
 * A `stream` is the vendor's own number or pointer; 0 is the device's default stream. Pointers
 * that a hook is given are valid only until it returns.
 */
#ifndef TENSORLEND_PLUGIN_H
#define TENSORLEND_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the end of tl_plugin. A loader takes its own version and older. */
#define TL_ABI_VERSION 1

/* What a hook returns. Any other number is a failure, and is shown to the user. */
#define TL_OK 0
#define TL_FAILED 1
/* From export_memory: this allocation cannot go to this importer, and is to be copied. */
#define TL_NOT_EXPORTABLE (-1000)

/* An importer keeps the bytes after the exporter has freed them or died. */
#define TL_OUTLIVES_EXPORTER 1u
/* An export works only for the importer that it was made for. Forwarding then calls export_memory
 * on the imported allocation; without the flag it passes on what arrived. */
#define TL_BINDS_IMPORTER 2u

#define TL_MAX_BYTES 1024
#define TL_MAX_FDS 7

/* A failing hook may say why here. The plug-in's name and the hook's are added for it. */
typedef struct tl_error {
    char message[256];
} tl_error;

typedef struct tl_device_info {
    char name[128];       /* the product's name, for people */
    uint8_t uuid[16];     /* the same for this physical device in every process */
    uint64_t memory;      /* the bytes that this process may use */
    uint64_t granularity; /* allocations are multiples of this power of two; preset to 4096 */
} tl_device_info;

/* Bytes that cross between processes. One that a hook is to fill starts empty. */
typedef struct tl_bytes {
    uint32_t len;
    uint8_t data[TL_MAX_BYTES];
} tl_bytes;

/* Memory or an event as it crosses between processes: bytes, descriptors or both. */
typedef struct tl_export {
    tl_bytes bytes;
    uint32_t fd_count;
    int32_t fds[TL_MAX_FDS];
} tl_export;

/* An `allocation` and an `event` are whatever pointers the plug-in likes. An optional group is
 * either complete or all NULL, except for the hooks that say "may be NULL". */
typedef struct tl_plugin {
    uint32_t abi_version; /* TL_ABI_VERSION */
    uint32_t flags;
    const char *name; /* the npu of npu:0: a lower-case letter, then letters, digits or _ */
    uint64_t dead_holder_delay_ms; /* how long a dead process's work may still touch memory */

    /* Required. device_count is the first hook to run: start the driver there. */
    int32_t (*device_count)(uint32_t *count, tl_error *error);
    int32_t (*device_info)(uint32_t device, tl_device_info *info, tl_error *error);
    int32_t (*allocate)(uint32_t device, size_t len, void **allocation, tl_error *error);
    void (*free)(uint32_t device, void *allocation);
    /* The copies return when they are complete. They need not wait for any stream. */
    int32_t (*read)(void *allocation, size_t offset, void *into, size_t len, tl_error *error);
    int32_t (*write)(void *allocation, size_t offset, const void *from, size_t len,
                     tl_error *error);
    /* Blocks until the work now queued on the stream has finished. */
    int32_t (*synchronize)(uint32_t device, uint64_t stream, tl_error *error);

    /* Optional: where kernels find the allocation's first byte, or 0. */
    uint64_t (*device_address)(void *allocation);

    /* Optional: lending without a copy.
     * `importer` is the other process's identity, or NULL where nobody knows it yet. On success
     * the descriptors in `exported` pass to the caller. */
    int32_t (*export_memory)(void *allocation, const tl_bytes *importer, tl_export *exported,
                             tl_error *error);
    /* The arguments come from another process: check them. The descriptors stay the caller's, so
     * dup those that are needed later. */
    int32_t (*import_memory)(uint32_t device, size_t len, const tl_export *exported,
                             void **allocation, tl_error *error);
    void (*close_memory)(uint32_t device, void *allocation);
    /* What peers need to know of this process; a failure says why the device cannot share here.
     * May be NULL. */
    int32_t (*identity)(uint32_t device, tl_bytes *identity, tl_error *error);
    /* Whether the device can share with a process of that identity. May be NULL. */
    int32_t (*compatible)(uint32_t device, const tl_bytes *peer, tl_error *error);

    /* Optional: memory from the vendor's own allocator.
     * Gives the whole allocation around a range, its size, and the range's offset in it. Ranges
     * share one import if they export as the same bytes with no descriptors, so such bytes must
     * never come to stand for another allocation. */
    int32_t (*adopt)(uint32_t device, uint64_t address, size_t len, void **allocation,
                     size_t *size, size_t *offset, tl_error *error);
    /* Drops what adopt gave. The memory still belongs to its allocator. */
    void (*disown)(uint32_t device, void *allocation);

    /* Optional: events. They are pooled, and recorded again only once they are done. */
    int32_t (*create_event)(uint32_t device, void **event, tl_error *error);
    /* For events made or imported. Work that is queued on the event must still run. */
    void (*destroy_event)(uint32_t device, void *event);
    /* Neither blocks. A failed query says that the work will never finish. */
    int32_t (*record_event)(void *event, uint64_t stream, tl_error *error);
    int32_t (*query_event)(void *event, int32_t *is_done, tl_error *error);

    /* Optional, beside events and export_memory: events between processes. They are exported and
     * imported by the same rules as memory. */
    int32_t (*export_event)(void *event, const tl_bytes *importer, tl_export *exported,
                            tl_error *error);
    int32_t (*import_event)(uint32_t device, const tl_export *exported, void **event,
                            tl_error *error);
    /* Has later work on the stream wait for the event's latest record, without blocking. The wait
     * must end if the recording process dies. */
    int32_t (*wait_event)(void *event, uint64_t stream, tl_error *error);
} tl_plugin;

/* Returns a table that never changes afterwards. It must not start the driver. */
__attribute__((visibility("default"))) const tl_plugin *tensorlend_plugin(void);

#ifdef __cplusplus
}
#endif
#endif
