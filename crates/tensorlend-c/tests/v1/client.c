// A program of version 1 of the C API, which calls every function. This folder never changes.
// It runs beside npu.so, the example plug-in, and model.sock, a server with one tensor, "bias".

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tensorlend.h"

#define EXPECT(truth) ((truth) ? (void)0 : fail(__LINE__, #truth))
#define OK(call) EXPECT((call) == TL_OK)
#define FAILS(call, status) EXPECT((call) == (status) && *tl_last_error())
#define INVALID(call) FAILS(call, TL_INVALID)

enum { LONG = 120000 };
static const float VALUES[6] = {1, 2, 3, 4, 5, 6};
static tl_pool *host;
static tl_message *sent, *got;

static void fail(int line, const char *text) {
    fprintf(stderr, "line %d: %s; the last error is: %s\n", line, text, tl_last_error());
    _exit(1);
}

static tl_tensor_info describe(const tl_tensor *tensor) {
    tl_tensor_info info;
    OK(tl_tensor_describe(tensor, &info));
    return info;
}

static tl_tensor *matrix(const tl_pool *pool) {
    tl_tensor *tensor;
    OK(tl_tensor_new(pool, TL_FLOAT32, (int64_t[]){2, 3}, 2, &tensor));
    OK(tl_tensor_write(tensor, VALUES, sizeof VALUES));
    return tensor;
}

// Makes `sent` a dict with a new matrix under "x".
static void fill_sent(const tl_pool *pool) {
    tl_tensor *tensor = matrix(pool);
    OK(tl_message_clear(sent));
    OK(tl_dict_set_tensor(sent, "x", tensor));
    OK(tl_free(tensor));
}

static void expect_matrix_in_got(const char *device) {
    tl_tensor *tensor;
    float values[6];
    OK(tl_dict_get_tensor(got, "x", &tensor));
    OK(tl_message_clear(got));
    OK(tl_tensor_read(tensor, values, sizeof values));
    EXPECT(!memcmp(values, VALUES, sizeof values) && !strcmp(describe(tensor).device, device));
    OK(tl_free(tensor));
}

static bool is_readable(const void *end, int timeout_ms) {
    struct pollfd watched = {.events = POLLIN};
    OK(tl_poll_fd(end, &watched.fd));
    return poll(&watched, 1, timeout_ms) == 1;
}

static void tensors(void) {
    tl_tensor *tensor = matrix(host), *other = tensor;
    tl_tensor_info info = describe(tensor);
    EXPECT(!info.is_frozen);
    OK(tl_tensor_freeze(tensor));
    EXPECT(info.ndim == 2 && info.shape[1] == 3 && info.strides[0] == 3 && info.nbytes == 24);
    EXPECT(info.dtype == TL_FLOAT32 && info.is_contiguous && ((float *)info.data)[5] == 6);
    EXPECT(describe(tensor).is_frozen && describe(tensor).data == info.data);
    INVALID(tl_tensor_write(tensor, VALUES, sizeof VALUES));
    INVALID(tl_tensor_read(tensor, (char[8]){0}, 8));
    INVALID(tl_tensor_read(tensor, NULL, 24));
    OK(tl_free(tensor));

    INVALID(tl_tensor_new(host, 200, NULL, 0, &other));
    EXPECT(other == NULL);
    INVALID(tl_tensor_new(host, TL_INT8, NULL, 1, &other));
    INVALID(tl_tensor_new(host, TL_INT8, (int64_t[]){-1}, 1, &other));
    INVALID(tl_tensor_new(host, TL_INT8, (int64_t[]){INT64_MAX, 4}, 2, &other));
    INVALID(tl_tensor_new(host, TL_INT8, (int64_t[]){1}, SIZE_MAX, &other));
    for (size_t ndim = 0; ndim < 2; ndim++) {
        OK(tl_tensor_new(host, TL_INT16, (int64_t[]){0}, ndim, &tensor));
        EXPECT(describe(tensor).nbytes == (ndim ? 0 : 2));
        OK(tl_tensor_freeze(tensor));
        OK(tl_free(tensor));
    }

    tl_pool *small;
    tl_options *options;
    FAILS(tl_pool_new("abacus:0", NULL, &small), TL_DEVICE);
    OK(tl_options_new(&options));
    OK(tl_options_set(options, TL_OPTION_BUDGET, 4 << 20));
    OK(tl_options_set_string(options, TL_OPTION_POOL_NAME, "two\nlines"));
    INVALID(tl_pool_new("cpu", options, &small));
    OK(tl_options_set_string(options, TL_OPTION_POOL_NAME, "small"));
    OK(tl_pool_new("cpu", options, &small));
    OK(tl_free(options));
    for (int turn = 0; turn < 3; turn++) {
        OK(tl_tensor_new(small, TL_UINT8, (int64_t[]){3 << 20}, 1, &tensor));
        OK(tl_message_add_tensor(sent, tensor));
        INVALID(tl_tensor_freeze(tensor));
        OK(tl_free(tensor));
        FAILS(tl_tensor_new(small, TL_UINT8, (int64_t[]){3 << 20}, 1, &other), TL_LIMIT);
        OK(tl_message_clear(sent));
    }
    OK(tl_free(small));
}

static void dlpack(void) {
    struct DLManagedTensorVersioned *managed;
    struct DLManagedTensor *legacy;
    tl_tensor *tensor = matrix(host), *again;
    OK(tl_tensor_to_legacy_dlpack(tensor, &legacy));
    OK(tl_tensor_from_legacy_dlpack(legacy, &again));
    EXPECT(describe(again).data == describe(tensor).data && !describe(again).is_frozen);
    OK(tl_free(tensor));
    OK(tl_free(again));

    OK(tl_tensor_freeze(tensor = matrix(host)));
    INVALID(tl_tensor_to_legacy_dlpack(tensor, &legacy));
    OK(tl_tensor_to_dlpack(tensor, &managed));
    INVALID(tl_tensor_from_dlpack(managed, NULL));
    OK(tl_tensor_to_dlpack(tensor, &managed));
    OK(tl_free(tensor));
    OK(tl_tensor_from_dlpack(managed, &again));
    EXPECT(describe(again).is_frozen && ((float *)describe(again).data)[5] == 6);
    OK(tl_free(again));
    INVALID(tl_tensor_from_dlpack(NULL, &again));
}

static void dicts(const tl_connection *here, const tl_connection *there) {
    fill_sent(host);
    OK(tl_dict_set_int(sent, "int", 1));
    OK(tl_send(here, sent, 0, NULL));
    OK(tl_dict_set_int(sent, "int", INT64_MIN));
    OK(tl_dict_set_bool(sent, "bool", true));
    OK(tl_dict_set_float(sent, "float", 0.5));
    OK(tl_dict_set_string(sent, "string", "a\0bc", 3));
    OK(tl_dict_set_bytes(sent, "bytes", "\xff", 1));
    INVALID(tl_dict_set_string(sent, "string", "\xff", 1));
    INVALID(tl_dict_set_int(sent, "\xff", 1));
    INVALID(tl_dict_set_bytes(sent, "bytes", "", SIZE_MAX));
    INVALID(tl_message_set_payload(sent, TL_KIND_RAW, "", 0));
    OK(tl_send(here, sent, 0, NULL));

    bool truth;
    int64_t whole;
    double real;
    const char *text;
    const void *data;
    size_t len;
    tl_type type;
    OK(tl_recv(there, LONG, got));
    EXPECT(tl_dict_get_float(got, "int", &real) == TL_OK && real == 1);
    OK(tl_recv(there, LONG, got));
    EXPECT(tl_dict_get_int(got, "int", &whole) == TL_OK && whole == INT64_MIN);
    EXPECT(tl_dict_get_bool(got, "bool", &truth) == TL_OK && truth);
    EXPECT(tl_dict_get_float(got, "float", &real) == TL_OK && real == 0.5);
    OK(tl_dict_get_string(got, "string", &text, &len));
    EXPECT(len == 3 && !memcmp(text, "a\0b", 4));
    OK(tl_dict_get_bytes(got, "bytes", &data, &len));
    EXPECT(len == 1 && *(const uint8_t *)data == 255);
    EXPECT(tl_dict_len(got, &len) == TL_OK && len == 6);
    OK(tl_dict_key_at(got, 2, &text, &type));
    EXPECT(!strcmp(text, "bool") && type == TL_TYPE_BOOL);
    INVALID(tl_dict_key_at(got, 6, &text, NULL));
    INVALID(tl_dict_get_int(got, "float", &whole));
    FAILS(tl_dict_get_int(got, "absent", &whole), TL_NOT_FOUND);
    expect_matrix_in_got("cpu");
}

static void payloads(const tl_connection *here, const tl_connection *there) {
    tl_tensor *tensor = matrix(host), *received;
    tl_message_info info;
    size_t copies = 1;
    OK(tl_message_clear(sent));
    OK(tl_message_set_payload(sent, 300, "a header", 8));
    OK(tl_message_describe(sent, &info));
    OK(tl_message_set_payload(sent, 300, (const char *)info.payload + 2, 6));
    OK(tl_message_add_tensor(sent, tensor));
    INVALID(tl_dict_set_int(sent, "n", 1));
    FAILS(tl_recv(there, 0, got), TL_TIMEOUT);
    OK(tl_send(here, sent, TL_FOREVER, &copies));
    EXPECT(is_readable(there, LONG));
    OK(tl_recv(there, 0, got));
    OK(tl_message_describe(got, &info));
    EXPECT(info.kind == 300 && info.payload_len == 6 && !memcmp(info.payload, "header", 6));
    EXPECT(info.tensor_count == 1 && info.copied_count == 0 && copies == 0);
    INVALID(tl_message_tensor_at(got, 1, &received));
    OK(tl_message_tensor_at(got, 0, &received));
    *(float *)describe(received).data = 9;
    EXPECT(*(float *)describe(tensor).data == 9);
    OK(tl_free(tensor));
    OK(tl_free(received));
}

static tl_status waited;

static void *wait_for_a_message(void *connection) {
    __atomic_store_n(&waited, tl_recv(connection, TL_FOREVER, got), __ATOMIC_RELEASE);
    return NULL;
}

static void on_signal(int number) { (void)number; }

static void connections(void) {
    tl_options *options;
    tl_listener *listener;
    tl_connection *here, *there;
    OK(tl_options_new(&options));
    INVALID(tl_options_set(options, 1000, 1));
    INVALID(tl_options_set(options, TL_OPTION_CAPACITY, 0));
    INVALID(tl_options_set(options, TL_OPTION_POOL_NAME, 1));
    INVALID(tl_options_set_string(options, TL_OPTION_CAPACITY, "2"));
    INVALID(tl_options_set_string(options, TL_OPTION_TOKEN_FOLDER, NULL));
    OK(tl_options_set(options, TL_OPTION_CAPACITY, 2));
    OK(tl_options_set(options, TL_OPTION_STRICT, 1));
    OK(tl_options_set(options, TL_OPTION_INTERRUPTIBLE, 1));
    FAILS(tl_connect("end.sock", NULL, 0, &here), TL_NOT_FOUND);
    OK(tl_listen("end.sock", options, &listener));
    FAILS(tl_accept(listener, 0, &there), TL_TIMEOUT);
    OK(tl_connect("end.sock", options, LONG, &here));
    EXPECT(is_readable(listener, LONG));
    OK(tl_accept(listener, LONG, &there));
    OK(tl_free(options));
    OK(tl_free(listener));
    dicts(here, there);
    payloads(here, there);
    OK(tl_send(there, sent, 0, NULL));
    OK(tl_send(there, sent, 0, NULL));
    FAILS(tl_send(there, sent, 1, NULL), TL_TIMEOUT);

    pthread_t thread;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    pthread_create(&thread, NULL, wait_for_a_message, there);
    while (!__atomic_load_n(&waited, __ATOMIC_ACQUIRE)) pthread_kill(thread, SIGUSR1), usleep(1000);
    EXPECT(pthread_join(thread, NULL) == 0 && waited == TL_INTERRUPTED);
    pthread_create(&thread, NULL, wait_for_a_message, there);
    OK(tl_close(there));
    EXPECT(pthread_join(thread, NULL) == 0 && waited == TL_CLOSED);
    OK(tl_free(here));
    OK(tl_free(there));
}

// Unlike Rust and Python, C leaves SIGPIPE fatal, so a send to a dead peer must not raise it.
static void a_killed_peer(void) {
    tl_connection *here, *there;
    OK(tl_pair(NULL, &here, &there));
    pid_t child = fork();
    if (child == 0) {
        fill_sent(host);
        OK(tl_send(there, sent, LONG, NULL));
        raise(SIGKILL);
    }
    OK(tl_free(there));
    EXPECT(waitpid(child, NULL, 0) == child);
    fill_sent(host);
    tl_status status = tl_send(here, sent, LONG, NULL);
    EXPECT(status == TL_OK || status == TL_CLOSED);
    OK(tl_recv(here, LONG, got));
    expect_matrix_in_got("cpu");
    FAILS(tl_recv(here, LONG, got), TL_CLOSED);
    OK(tl_free(here));
}

static void topics(void) {
    tl_publisher *publisher;
    tl_subscriber *subscriber;
    uint64_t missed;
    INVALID(tl_publisher_new("topic.sock", 0, NULL, &publisher));
    OK(tl_publisher_new("topic.sock", 1, NULL, &publisher));
    OK(tl_subscriber_new("topic.sock", NULL, &subscriber));
    fill_sent(host);
    OK(tl_publish(publisher, sent, NULL));
    OK(tl_subscriber_recv(subscriber, LONG, got));
    for (int turn = 0; turn < 3; turn++) OK(tl_publish(publisher, sent, NULL));
    OK(tl_close(publisher));
    EXPECT(is_readable(subscriber, LONG));
    OK(tl_subscriber_recv(subscriber, LONG, got));
    expect_matrix_in_got("cpu");
    EXPECT(tl_subscriber_missed(subscriber, &missed) == TL_OK && missed == 2);
    FAILS(tl_subscriber_recv(subscriber, 0, got), TL_TIMEOUT);
    OK(tl_close(subscriber));
    FAILS(tl_subscriber_recv(subscriber, LONG, got), TL_CLOSED);
    OK(tl_free(publisher));
    OK(tl_free(subscriber));
}

static void tokens(void) {
    tl_token token;
    bool had_use_left;
    fill_sent(host);
    OK(tl_token_export(sent, 1, LONG, NULL, &token, NULL));
    FAILS(tl_token_redeem(token.bytes, token.len - 1, NULL, LONG, got), TL_BAD_TOKEN);
    OK(tl_token_redeem(token.bytes, token.len, NULL, LONG, got));
    expect_matrix_in_got("cpu");
    FAILS(tl_token_redeem(token.bytes, token.len, NULL, LONG, got), TL_BAD_TOKEN);
    OK(tl_token_export(sent, 0, TL_FOREVER, NULL, &token, NULL));
    for (int turn = 0; turn < 3; turn++) {
        OK(tl_token_redeem(token.bytes, token.len, NULL, LONG, got));
    }
    OK(tl_token_revoke(token.bytes, token.len, NULL, LONG, &had_use_left));
    EXPECT(had_use_left);
    FAILS(tl_token_redeem(token.bytes, token.len, NULL, LONG, got), TL_BAD_TOKEN);
}

static void attaching(void) {
    tl_tensor *bias;
    size_t copies = 1;
    FAILS(tl_attach("absent.sock", NULL, 0, got, NULL), TL_NOT_FOUND);
    OK(tl_attach("model.sock", NULL, LONG, got, &copies));
    OK(tl_dict_get_tensor(got, "bias", &bias));
    EXPECT(copies == 0 && describe(bias).is_frozen && ((float *)describe(bias).data)[1] == 2);
    OK(tl_free(bias));
}

static void a_device(void) {
    tl_pool *pool;
    tl_connection *here, *there;
    size_t copies = 1;
    FAILS(tl_load_plugin("./absent.so"), TL_DEVICE);
    OK(tl_load_plugin("./npu.so"));
    OK(tl_pool_new("npu:0", NULL, &pool));
    tl_tensor *tensor = matrix(pool);
    OK(tl_tensor_record_stream(tensor, NULL));
    OK(tl_free(tensor));
    fill_sent(pool);
    OK(tl_pair(NULL, &here, &there));
    EXPECT(tl_send(here, sent, LONG, &copies) == TL_OK && copies == 0);
    OK(tl_recv(there, LONG, got));
    expect_matrix_in_got("npu:0");
    OK(tl_free(here));
    OK(tl_free(there));
    OK(tl_free(pool));
}

// Passes `bad` as the first handle of each function that takes one.
static void bad_handles(void *bad) {
    union { tl_token token; tl_tensor_info info; } space;
    void *out = &space;
    INVALID(tl_tensor_describe(bad, out));
    INVALID(tl_tensor_freeze(bad));
    INVALID(tl_tensor_read(bad, out, 1));
    INVALID(tl_tensor_write(bad, out, 1));
    INVALID(tl_tensor_record_stream(bad, NULL));
    INVALID(tl_tensor_to_dlpack(bad, out));
    INVALID(tl_message_clear(bad));
    INVALID(tl_message_describe(bad, out));
    INVALID(tl_message_set_payload(bad, 0, "", 0));
    INVALID(tl_message_add_tensor(got, bad));
    INVALID(tl_message_tensor_at(bad, 0, out));
    INVALID(tl_dict_set_int(bad, "n", 1));
    INVALID(tl_dict_set_tensor(sent, "x", bad));
    INVALID(tl_dict_get_int(bad, "n", out));
    INVALID(tl_dict_len(bad, out));
    INVALID(tl_options_set(bad, TL_OPTION_STRICT, 1));
    INVALID(tl_options_set_string(bad, TL_OPTION_POOL_NAME, "name"));
    INVALID(tl_accept(bad, 0, out));
    INVALID(tl_send(bad, sent, 0, NULL));
    INVALID(tl_recv(bad, 0, got));
    INVALID(tl_close(bad));
    INVALID(tl_poll_fd(bad, out));
    INVALID(tl_publish(bad, sent, NULL));
    INVALID(tl_subscriber_recv(bad, 0, got));
    INVALID(tl_subscriber_missed(bad, out));
    INVALID(tl_token_export(bad, 1, 1, NULL, out, NULL));
    INVALID(tl_token_redeem("", 0, NULL, 0, bad));
    INVALID(tl_attach("model.sock", NULL, 0, bad, NULL));
}

static void bad_arguments(void) {
    uint64_t no_handle = 0;
    void *place, *out = &place;
    bad_handles(NULL);
    bad_handles(host);
    bad_handles(&no_handle);
    INVALID(tl_free(&no_handle));
    OK(tl_free(NULL));
    INVALID(tl_pool_new(NULL, NULL, out));
    INVALID(tl_pool_new("cpu", NULL, NULL));
    INVALID(tl_listen(NULL, NULL, out));
    INVALID(tl_listen("end.sock", (void *)host, out));
    INVALID(tl_token_export(sent, 1, 1, (void *)host, &(tl_token){0}, NULL));
    INVALID(tl_pair(NULL, NULL, out));
    INVALID(tl_dict_get_int(sent, NULL, out));
    INVALID(tl_dict_len(sent, NULL));
    INVALID(tl_token_redeem(NULL, 1, NULL, 0, got));
}

int main(void) {
    signal(SIGPIPE, SIG_DFL);
    EXPECT(tl_api_version() >= TL_API_VERSION && !*tl_last_error());
    OK(tl_pool_new("cpu", NULL, &host));
    OK(tl_message_new(&sent));
    OK(tl_message_new(&got));
    // AddressSanitizer's allocator may be locked in a child, so this forks before any thread exists.
    a_killed_peer();
    OK(tl_message_clear(sent));
    tensors();
    dlpack();
    connections();
    topics();
    tokens();
    attaching();
    a_device();
    bad_arguments();
    OK(tl_free(sent));
    OK(tl_free(got));
    OK(tl_free(host));
    host = NULL, sent = got = NULL;
    puts("all passed");
    return 0;
}
