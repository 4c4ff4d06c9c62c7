// Cases that the stored client of version 1 lacks. It runs beside npu.so, from addressless_npu.c.

#include <assert.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../include/tensorlend.h"

#define OK(call) assert((call) == TL_OK)

enum { LONG = 120000 };

static void *accept_until_closed(void *listener) {
    tl_connection *connection;
    assert(tl_accept(listener, LONG, &connection) == TL_CLOSED);
    return NULL;
}

static void closing_a_listener_ends_every_accept(void) {
    tl_listener *listener;
    pthread_t threads[2];
    OK(tl_listen("end.sock", NULL, &listener));
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, accept_until_closed, listener);
    usleep(50000);  // The threads are then likely to be asleep. Either order must work.
    OK(tl_close(listener));
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    accept_until_closed(listener);
    OK(tl_free(listener));
}

static void a_closed_listener_gives_up_its_path_and_its_waiting_clients(void) {
    tl_listener *first, *second;
    tl_connection *here, *there, *waiting;
    tl_message *message;
    OK(tl_message_new(&message));
    OK(tl_listen("end.sock", NULL, &first));
    OK(tl_connect("end.sock", NULL, LONG, &here));
    OK(tl_accept(first, LONG, &there));
    OK(tl_connect("end.sock", NULL, LONG, &waiting));
    OK(tl_close(first));
    assert(tl_recv(waiting, LONG, message) == TL_CLOSED);
    OK(tl_send(here, message, LONG, NULL));
    OK(tl_recv(there, LONG, message));

    OK(tl_listen("end.sock", NULL, &second));
    OK(tl_close(first));
    OK(tl_free(first));
    assert(access("end.sock", F_OK) == 0);
    void *handles[] = {second, here, there, waiting, message};
    for (int i = 0; i < 5; i++) OK(tl_free(handles[i]));
}

static void an_empty_shape_is_refused_at_once_or_never(void) {
    tl_pool *pool;
    tl_tensor *tensor;
    int refused = 0;
    OK(tl_pool_new("cpu", NULL, &pool));
    for (int shift = 0; shift < 16; shift++) {
        for (tl_dtype dtype = 0; dtype <= TL_FLOAT4_E2M1FN; dtype++) {
            int64_t shape[] = {0, INT64_MAX >> shift};
            if (tl_tensor_new(pool, dtype, shape, 2, &tensor) == TL_OK) {
                OK(tl_tensor_freeze(tensor));
                OK(tl_free(tensor));
            } else {
                assert(strstr(tl_last_error(), "too large"));
                refused++;
            }
        }
    }
    assert(refused > 0 && refused < 8 * 23);
    OK(tl_free(pool));
}

static void a_refused_export_leaves_a_tensor_new(void) {
    tl_pool *pool;
    tl_tensor *tensor;
    struct DLManagedTensorVersioned *managed;
    OK(tl_load_plugin("./npu.so"));
    OK(tl_pool_new("npu:0", NULL, &pool));
    OK(tl_tensor_new(pool, TL_UINT8, (int64_t[]){4}, 1, &tensor));
    assert(tl_tensor_to_dlpack(tensor, &managed) == TL_DEVICE);
    assert(strstr(tl_last_error(), "npu:0 has no addresses"));
    OK(tl_tensor_freeze(tensor));
    OK(tl_free(tensor));
    OK(tl_free(pool));
}

static void a_key_with_a_nul_is_not_given_as_a_shorter_key(void) {
    tl_message *message;
    tl_message_info info;
    const char *key;
    char payload[256];
    OK(tl_message_new(&message));
    OK(tl_dict_set_int(message, "a?b", 1));
    OK(tl_message_describe(message, &info));
    memcpy(payload, info.payload, info.payload_len);
    *(char *)memchr(payload, '?', info.payload_len) = 0;
    OK(tl_message_clear(message));
    OK(tl_message_set_payload(message, TL_KIND_OBJECT, payload, info.payload_len));
    assert(tl_dict_key_at(message, 0, &key, NULL) == TL_INVALID);
    assert(strstr(tl_last_error(), "has a NUL"));
    OK(tl_free(message));
}

// The child exports, and the parent redeems.
static void equal_options_share_an_exporter_that_outlives_them(void) {
    tl_connection *here, *there;
    tl_message *message;
    tl_message_info info;
    tl_token token;
    OK(tl_message_new(&message));
    OK(tl_pair(NULL, &here, &there));
    assert(mkdir("tokens", 0700) == 0);
    pid_t child = fork();
    if (child == 0) {
        OK(tl_free(here));
        for (int turn = 0; turn < 2; turn++) {
            tl_options *options;
            OK(tl_options_new(&options));
            OK(tl_options_set_string(options, TL_OPTION_TOKEN_FOLDER, "tokens"));
            OK(tl_options_set(options, TL_OPTION_ALLOW_ANY_USER, 1));
            OK(tl_options_set(options, TL_OPTION_BUDGET, 1 << (20 + turn)));
            OK(tl_message_set_payload(message, 300, "", 0));
            OK(tl_token_export(message, 1, TL_FOREVER, options, &token, NULL));
            OK(tl_free(options));
        }
        OK(tl_message_set_payload(message, TL_KIND_RAW, token.bytes, token.len));
        OK(tl_send(there, message, LONG, NULL));
        _exit(tl_recv(there, LONG, message) != TL_CLOSED);
    }
    OK(tl_free(there));
    OK(tl_recv(here, LONG, message));
    OK(tl_message_describe(message, &info));
    OK(tl_token_redeem(info.payload, info.payload_len, NULL, LONG, message));
    OK(tl_message_describe(message, &info));
    assert(info.kind == 300);

    glob_t sockets;
    struct stat file;
    assert(glob("tokens/*", 0, NULL, &sockets) == 0 && sockets.gl_pathc == 1);
    assert(stat(sockets.gl_pathv[0], &file) == 0 && (file.st_mode & S_IWOTH));
    globfree(&sockets);
    int status;
    OK(tl_free(here));
    assert(waitpid(child, &status, 0) == child && status == 0);
    OK(tl_free(message));
}

int main(void) {
    // AddressSanitizer's allocator may be locked in a child, so this forks before any thread exists.
    equal_options_share_an_exporter_that_outlives_them();
    a_key_with_a_nul_is_not_given_as_a_shorter_key();
    closing_a_listener_ends_every_accept();
    a_closed_listener_gives_up_its_path_and_its_waiting_clients();
    an_empty_shape_is_refused_at_once_or_never();
    a_refused_export_leaves_a_tensor_new();
    puts("all passed");
    return 0;
}
