/* Test hooks that let `tensorlend conformance` check more of a plug-in. SPDX-License-Identifier: MIT
 *
 * They are optional, and nothing else calls them, so a plug-in may have them in test builds only.
 * The rules of tensorlend_plugin.h hold here too. A group is either complete or all NULL.
 */
#ifndef TENSORLEND_CONFORMANCE_H
#define TENSORLEND_CONFORMANCE_H

#include "tensorlend_plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the end of tl_conformance. */
#define TL_CONFORMANCE_VERSION 1

typedef struct tl_conformance {
    uint32_t version; /* TL_CONFORMANCE_VERSION */

    /* Adds the cases on stream order and events. The plug-in must have device_address.
     * A stream lasts as long as the process, and if possible is not the default one. */
    int32_t (*create_stream)(uint32_t device, uint64_t *stream, tl_error *error);
    /* Queues one call of `run` on another thread, and does not wait for it. Later work on the
     * stream starts only when `run` has returned, which may take long. */
    int32_t (*launch)(uint32_t device, uint64_t stream, void (*run)(void *), void *argument,
                      tl_error *error);
    /* Queues work that sets `len` bytes, a multiple of 4, to `byte`, and does not wait for it. */
    int32_t (*fill)(uint32_t device, uint64_t stream, uint64_t address, size_t len, uint8_t byte,
                    tl_error *error);

    /* Adds the case on adoption: the vendor's own allocator, whose memory `adopt` takes. */
    int32_t (*device_malloc)(uint32_t device, size_t len, uint64_t *address, tl_error *error);
    void (*device_free)(uint32_t device, uint64_t address);

    /* Shows the leak checks the bytes that this process has allocated or imported on the device.
     * Without it they see only descriptors and the host's memory. */
    int32_t (*memory_in_use)(uint32_t device, uint64_t *bytes, tl_error *error);
} tl_conformance;

/* The library that exports tensorlend_plugin exports this too. */
__attribute__((visibility("default"))) const tl_conformance *tensorlend_conformance(void);

#ifdef __cplusplus
}
#endif
#endif
