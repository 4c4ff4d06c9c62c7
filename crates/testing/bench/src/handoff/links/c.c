// The benchmark's link in C, as a user of the SDK would write it. c.rs compiles and calls it.

#include <string.h>

#include <tensorlend.h>

static tl_pool *pool;
static tl_connection *connection;
static tl_message *message, *empty;

#define TRY(call) \
    if ((call) != TL_OK) return tl_last_error()

// Each function returns NULL, or why it failed.
const char *link_open(const char *path, bool listens, int64_t spin_us, int64_t timeout_ms) {
    tl_options *options;
    TRY(tl_options_new(&options));
    TRY(tl_options_set(options, TL_OPTION_STRICT, 1));
    if (spin_us >= 0) TRY(tl_options_set(options, TL_OPTION_SPIN_US, spin_us));
    if (listens) {
        tl_listener *listener;
        TRY(tl_listen(path, options, &listener));
        TRY(tl_accept(listener, timeout_ms, &connection));
        tl_free(listener);
    } else {
        TRY(tl_connect(path, options, timeout_ms, &connection));
    }
    tl_free(options);
    TRY(tl_pool_new("cpu", NULL, &pool));
    TRY(tl_message_new(&message));
    TRY(tl_message_new(&empty));
    return NULL;
}

const char *link_send(int64_t len, int fill) {
    tl_tensor *tensor;
    TRY(tl_tensor_new(pool, TL_UINT8, &len, 1, &tensor));
    if (fill >= 0) {
        tl_tensor_info info;
        TRY(tl_tensor_describe(tensor, &info));
        memset(info.data, fill, info.nbytes);
    }
    TRY(tl_tensor_freeze(tensor));
    TRY(tl_message_add_tensor(message, tensor));
    TRY(tl_send(connection, message, TL_FOREVER, NULL));
    TRY(tl_free(tensor));
    TRY(tl_message_clear(message));
    return NULL;
}

const char *link_receive(void (*look)(void *context, const uint8_t *bytes, size_t len),
                         void *context) {
    tl_tensor *tensor;
    tl_tensor_info info;
    TRY(tl_recv(connection, TL_FOREVER, message));
    TRY(tl_message_tensor_at(message, 0, &tensor));
    TRY(tl_tensor_describe(tensor, &info));
    look(context, info.data, info.nbytes);
    TRY(tl_free(tensor));
    TRY(tl_message_clear(message));
    return NULL;
}

const char *link_ack(void) {
    TRY(tl_send(connection, empty, TL_FOREVER, NULL));
    return NULL;
}

const char *link_await_ack(void) {
    TRY(tl_recv(connection, TL_FOREVER, message));
    return NULL;
}
