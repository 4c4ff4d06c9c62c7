// The example plug-in, for a device whose memory has no addresses.
#define tensorlend_plugin example_plugin
#include "../../storage-privateuse/examples/example_npu.c"
#undef tensorlend_plugin

const tl_plugin *tensorlend_plugin(void) {
    static tl_plugin table;
    table = *example_plugin();
    table.device_address = NULL;
    return &table;
}
