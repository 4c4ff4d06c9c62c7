/* The example plug-in, with one fault on npu:0 that FAULTY_NPU names. npu:1 stays sound. */
#define tensorlend_plugin example_plugin
#define tensorlend_conformance example_conformance
#include "example_npu.c"
#undef tensorlend_plugin
#undef tensorlend_conformance

/* Version 1 of the test hooks is fixed, since plug-ins that were built with it must keep working. */
#define AT(hook, index) _Static_assert(offsetof(tl_conformance, hook) == 8 * (index), #hook)
AT(version, 0);
AT(create_stream, 1);
AT(launch, 2);
AT(fill, 3);
AT(device_malloc, 4);
AT(device_free, 5);
AT(memory_in_use, 6);

static int has_fault(uint32_t device, const char *name) {
    return device == 0 && !strcmp(getenv("FAULTY_NPU"), name);
}

/* The test reads the file "hung" to learn which process must not be left behind. */
static void hang(void) {
    FILE *file = fopen("hung", "w");
    fprintf(file, "%d\n", (int)getpid());
    fclose(file);
    for (;;) pause();
}

static int32_t faulty_import(uint32_t device, size_t len, const tl_export *exported,
                             void **allocation, tl_error *error) {
    if (has_fault(device, "import-fails")) return fail(error, "the firmware forbids imports");
    if (has_fault(device, "import-gives-zeros")) return allocate(device, len, allocation, error);
    if (has_fault(device, "import-crashes")) abort();
    if (has_fault(device, "import-hangs")) hang();
    return import_memory(device, len, exported, allocation, error);
}

static int32_t faulty_export(void *allocation, const tl_bytes *importer, tl_export *exported,
                             tl_error *error) {
    if (has_fault(((buffer *)allocation)->device, "export-crashes")) abort();
    if (has_fault(0, "allow-list") && !importer) return fail(error, "who is the importer?");
    return export_memory(allocation, importer, exported, error);
}

/* A connection's own probe is too short to meet this fault. */
static int32_t faulty_read(void *allocation, size_t offset, void *into, size_t len,
                           tl_error *error) {
    buffer *from = allocation;
    int32_t status = to_host(allocation, offset, into, len, error);
    if (has_fault(from->device, "import-ends-early") && from->fd < 0 && len > 4096)
        memset((char *)into + 4096, 0, len - 4096);
    return status;
}

static int32_t faulty_count(uint32_t *count, tl_error *error) {
    if (has_fault(0, "start-hangs")) hang();
    return device_count(count, error);
}

static int32_t faulty_synchronize(uint32_t device, uint64_t stream, tl_error *error) {
    return has_fault(device, "no-ordering") ? TL_OK : synchronize(device, stream, error);
}

static int32_t faulty_identity(uint32_t device, tl_bytes *ours, tl_error *error) {
    if (has_fault(device, "no-identity")) return fail(error, "the driver is too old");
    return identity(device, ours, error);
}

const tl_conformance *tensorlend_conformance(void) {
    static tl_conformance table;
    table = *example_conformance();
    if (has_fault(0, "no-test-hooks")) table = (tl_conformance){.version = TL_CONFORMANCE_VERSION};
    if (has_fault(0, "half-the-test-hooks")) table.fill = NULL;
    if (has_fault(0, "newer-test-hooks")) table.version++;
    return &table;
}

const tl_plugin *tensorlend_plugin(void) {
    static tl_plugin table;
    table = *example_plugin();
    table.import_memory = faulty_import;
    table.export_memory = faulty_export;
    table.device_count = faulty_count;
    table.read = faulty_read;
    table.synchronize = faulty_synchronize;
    table.identity = faulty_identity;
    if (has_fault(0, "allow-list")) table.flags |= TL_BINDS_IMPORTER;
    return &table;
}
