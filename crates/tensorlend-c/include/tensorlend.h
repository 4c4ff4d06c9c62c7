// The C API of tensorlend. SPDX-License-Identifier: MIT
// This file is generated from crates/tensorlend-c/src. Do not edit it.
//
// Status   A call returns TL_OK, or the status of a failure that tl_last_error describes.
// Handles  A handle that a call gives is the caller's, to pass to tl_free once, in any order. A
//          call that fails sets it to NULL. A null handle, or one of another type, is TL_INVALID.
// Threads  Any number of calls may use a const handle at once. A call that takes a handle that is
//          not const must be the only one that uses it.
// Waiting  A timeout is in milliseconds. Zero does not wait, and a negative one waits for ever.
// Text     Strings end in NUL. All but paths are UTF-8.

#ifndef TENSORLEND_H
#define TENSORLEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Include dlpack.h, before or after this file, to look inside these.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

// The version of this header. Later versions only add functions and constants, and give a meaning
// to reserved fields.
#define TL_API_VERSION 1

// A timeout that never passes.
#define TL_FOREVER -1

// A payload with no meaning to the library. Kinds from 256 up are free for applications.
#define TL_KIND_RAW 0

// A payload in the object encoding, which is what Python sends and what a dict becomes.
#define TL_KIND_OBJECT 1

// The most bytes in a token.
#define TL_TOKEN_MAX_LEN 256

// One end of a two-way connection.
typedef struct tl_connection tl_connection;

// Accepts connections at a path.
typedef struct tl_listener tl_listener;

// A dict, or else a payload and a list of tensors. It holds its tensors until it is cleared,
// received into or freed, and can be sent any number of times.
typedef struct tl_message tl_message;

// Settings that a call copies. Wherever a call takes them, NULL means the defaults. A call ignores
// those that do not concern it, so one handle can serve every call.
typedef struct tl_options tl_options;

// Allocates tensors that can be lent, and reuses the memory of those that nobody holds.
typedef struct tl_pool tl_pool;

// Gives its newest messages to every subscriber at a path, and never waits for one.
typedef struct tl_publisher tl_publisher;

// Receives a publisher's newest messages, and follows it through restarts.
typedef struct tl_subscriber tl_subscriber;

// One hold on a tensor. Its memory stays valid while any process has a hold.
typedef struct tl_tensor tl_tensor;

// TL_OK or a failure. A later version may add failures.
typedef int32_t tl_status;

// The type of a tensor's elements. A later version may add types.
typedef int32_t tl_dtype;

// What tl_tensor_describe gives. The pointers are valid until the tensor's handle is freed.
typedef struct {
    // The first element, as an address on `device`. It is NULL where there is no such address, as
    // on Vulkan. Never write through it once the tensor is frozen.
    void *data;
    // A name such as "cpu" or "cuda:0".
    const char *device;
    const int64_t *shape;
    // Strides count elements, and are never negative.
    const int64_t *strides;
    size_t ndim;
    // The size that the elements have when they are contiguous.
    size_t nbytes;
    tl_dtype dtype;
    bool is_frozen;
    // Whether the elements lie in row-major order with no gaps.
    bool is_contiguous;
    // These are zero. A later version may give them a meaning.
    uint64_t reserved[4];
} tl_tensor_info;

// What tl_message_describe gives. `payload` is valid until the message changes.
typedef struct {
    const void *payload;
    size_t payload_len;
    size_t tensor_count;
    // In a received message, how many of the tensors the sender had to copy.
    size_t copied_count;
    uint32_t kind;
    // These are zero. A later version may give them a meaning.
    uint64_t reserved[4];
} tl_message_info;

// The type of a dict's value.
typedef int32_t tl_type;

// What tl_options_set or tl_options_set_string sets.
typedef int32_t tl_option;

// Plain bytes that stand for a message. Any carrier may take the first `len` to another process.
typedef struct {
    size_t len;
    uint8_t bytes[TL_TOKEN_MAX_LEN];
} tl_token;

// The call succeeded.
#define TL_OK 0

// A failure with no status of its own, such as that of a system call.
#define TL_FAILED 1

// An argument cannot work, or a dict's value is of another type.
#define TL_INVALID 2

// The timeout passed, and nothing was sent or received.
#define TL_TIMEOUT 3

// This end or the peer's is closed, or the peer has exited. A receive first gives all that the
// peer had sent.
#define TL_CLOSED 4

// Nothing listens at the path, or the dict lacks the key.
#define TL_NOT_FOUND 5

// A pool's budget, the descriptor limit or a message's largest size would be passed.
#define TL_LIMIT 6

// A device, its driver or its plug-in is missing or has failed.
#define TL_DEVICE 7

// The peer was refused, or sent something that cannot be used.
#define TL_PEER 8

// The token gives nothing: it is spent, expired, revoked or damaged, or its exporter has ended.
#define TL_BAD_TOKEN 9

// A tensor would have to be copied, and TL_OPTION_STRICT is set.
#define TL_COPY_REFUSED 10

// A signal's handler ran, and TL_OPTION_INTERRUPTIBLE is set.
#define TL_INTERRUPTED 11

#define TL_BOOL 0

#define TL_UINT8 1

#define TL_INT8 2

#define TL_UINT16 3

#define TL_INT16 4

#define TL_UINT32 5

#define TL_INT32 6

#define TL_UINT64 7

#define TL_INT64 8

#define TL_FLOAT16 9

#define TL_BFLOAT16 10

#define TL_FLOAT32 11

#define TL_FLOAT64 12

#define TL_COMPLEX64 13

#define TL_COMPLEX128 14

#define TL_FLOAT8_E4M3FN 15

#define TL_FLOAT8_E5M2 16

#define TL_FLOAT8_E4M3FNUZ 17

#define TL_FLOAT8_E5M2FNUZ 18

#define TL_FLOAT8_E8M0FNU 19

#define TL_FLOAT6_E2M3FN 20

#define TL_FLOAT6_E3M2FN 21

#define TL_FLOAT4_E2M1FN 22

// A value that C cannot read, such as a list. It is kept when the message is sent on.
#define TL_TYPE_OTHER 0

#define TL_TYPE_NONE 1

#define TL_TYPE_BOOL 2

#define TL_TYPE_INT 3

#define TL_TYPE_FLOAT 4

#define TL_TYPE_STRING 5

#define TL_TYPE_BYTES 6

#define TL_TYPE_TENSOR 7

// How many messages may be unread before a send waits. The default is 1024.
#define TL_OPTION_CAPACITY 1

// How many bytes of tensors the peer may hold before a send waits. The default is no limit.
#define TL_OPTION_BYTE_CAPACITY 2

// The longest that a call spins before it sleeps, in microseconds. With 0 it never spins.
#define TL_OPTION_SPIN_US 3

// With 1, a call fails where it would copy a tensor.
#define TL_OPTION_STRICT 4

// With 1, a signal whose handler lacks SA_RESTART ends a wait on its thread.
#define TL_OPTION_INTERRUPTIBLE 5

// A user id to admit beside this process's own. Set it once for each user.
#define TL_OPTION_ALLOW_USER 6

// With 1, every user that can reach the socket is admitted.
#define TL_OPTION_ALLOW_ANY_USER 7

// A string: the folder for an exporter's socket, so that its tokens work in every container that
// shares the folder. The default is the environment's TENSORLEND_TOKEN_DIR, or else no folder.
#define TL_OPTION_TOKEN_FOLDER 8

// The most bytes that a pool may take. The default is three quarters of the device's memory.
#define TL_OPTION_BUDGET 9

// A string: a pool's name in `tensorlend ps`, of 1 to 64 bytes.
#define TL_OPTION_POOL_NAME 10

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The TL_API_VERSION that the library was built with.
uint32_t tl_api_version(void);

// Why this thread's latest failure happened, or why its latest copy was made if that came later.
// The text is never NULL, and belongs to the thread.
const char *tl_last_error(void);

// Frees a handle of any type, and closes it if it is an end. NULL is allowed.
tl_status tl_free(void *handle);

// Loads a device's plug-in, a library written against tensorlend_plugin.h, and runs its code.
tl_status tl_load_plugin(const char *path);

// Makes a pool on a device such as "cpu" or "cuda:0". Its options are TL_OPTION_BUDGET and
// TL_OPTION_POOL_NAME. Tensors outlive their pool.
tl_status tl_pool_new(const char *device, const tl_options *options, tl_pool **out);

// Allocates a contiguous tensor, whose bytes are whatever the pool's memory last held.
//
// Fill it and then call tl_tensor_freeze, or leave it writable. It is writable for good, in every
// process, once it has been put in a message or exported to DLPack.
tl_status tl_tensor_new(const tl_pool *pool,
                        tl_dtype dtype,
                        const int64_t *shape,
                        size_t ndim,
                        tl_tensor **out);

// Gives a tensor's address, device, shape and dtype.
tl_status tl_tensor_describe(const tl_tensor *tensor, tl_tensor_info *out);

// Makes a new tensor read-only for good. Nothing may write it afterwards, in any process.
tl_status tl_tensor_freeze(tl_tensor *tensor);

// Copies the elements to host memory in row-major order, from any device. `len` must be the
// tensor's `nbytes`.
tl_status tl_tensor_read(const tl_tensor *tensor, void *buffer, size_t len);

// Copies host memory into a contiguous tensor that is not frozen, on any device. `len` must be the
// tensor's `nbytes`.
tl_status tl_tensor_write(tl_tensor *tensor, const void *buffer, size_t len);

// Notes that a stream, such as a `cudaStream_t`, has work on the tensor, now or later. Sends,
// copies and reuse of the memory then come after that work. The default stream needs no note.
// The stream must outlive every hold on the tensor in this process.
tl_status tl_tensor_record_stream(const tl_tensor *tensor, void *stream);

// Describes a tensor for another library, with no copy. The descriptor is a hold of its own, until
// its deleter is called. A frozen tensor is marked read-only.
tl_status tl_tensor_to_dlpack(tl_tensor *tensor, struct DLManagedTensorVersioned **out);

// Takes over another library's tensor. Its deleter is called once, on any thread, even if this call
// fails. A view of memory that tl_tensor_to_dlpack gave out is lent again. Other host memory is
// private, so a send copies it, and other device memory is adopted. Nothing may write a tensor that
// is marked read-only.
tl_status tl_tensor_from_dlpack(struct DLManagedTensorVersioned *managed, tl_tensor **out);

// tl_tensor_to_dlpack for DLPack before 1.0, which has no read-only mark. A frozen tensor is
// TL_INVALID.
tl_status tl_tensor_to_legacy_dlpack(tl_tensor *tensor, struct DLManagedTensor **out);

// tl_tensor_from_dlpack for DLPack before 1.0.
tl_status tl_tensor_from_legacy_dlpack(struct DLManagedTensor *managed, tl_tensor **out);

// Makes an empty message, to fill or to receive into.
tl_status tl_message_new(tl_message **out);

// Empties a message, which ends its holds on its tensors.
tl_status tl_message_clear(tl_message *message);

// Gives a message's kind, its payload and the number of its tensors.
tl_status tl_message_describe(const tl_message *message, tl_message_info *out);

// Sets the kind and copies the payload of a message that does not hold an object.
tl_status tl_message_set_payload(tl_message *message, uint32_t kind, const void *data, size_t len);

// Appends a tensor to a message that does not hold an object. The caller keeps its own handle.
tl_status tl_message_add_tensor(tl_message *message, tl_tensor *tensor);

// Gives a new hold on the tensor at `index`. This reaches the tensors of any object too, such as a
// bare tensor or a list from Python, in which a repeated tensor counts once.
tl_status tl_message_tensor_at(const tl_message *message, size_t index, tl_tensor **out);

// The setters add or replace a key, in a message that is empty or holds a dict with string keys.
tl_status tl_dict_set_bool(tl_message *message, const char *key, bool value);

tl_status tl_dict_set_int(tl_message *message, const char *key, int64_t value);

tl_status tl_dict_set_float(tl_message *message, const char *key, double value);

// Copies `len` bytes of UTF-8, which need not end in NUL.
tl_status tl_dict_set_string(tl_message *message, const char *key, const char *text, size_t len);

tl_status tl_dict_set_bytes(tl_message *message, const char *key, const void *data, size_t len);

// The caller keeps its own handle. Python receives a tensorlend.Tensor.
tl_status tl_dict_set_tensor(tl_message *message, const char *key, tl_tensor *tensor);

// The getters give TL_NOT_FOUND for a missing key, and TL_INVALID for a value of another type.
tl_status tl_dict_get_bool(const tl_message *message, const char *key, bool *out);

tl_status tl_dict_get_int(const tl_message *message, const char *key, int64_t *out);

// Takes an int too, as Python's functions do.
tl_status tl_dict_get_float(const tl_message *message, const char *key, double *out);

// The text ends in NUL, and is valid until the message changes. `len` may be NULL.
tl_status tl_dict_get_string(const tl_message *message,
                             const char *key,
                             const char **out,
                             size_t *len);

// The bytes are valid until the message changes.
tl_status tl_dict_get_bytes(const tl_message *message,
                            const char *key,
                            const void **out,
                            size_t *len);

// Gives a new hold on the tensor, which outlives the message.
tl_status tl_dict_get_tensor(const tl_message *message, const char *key, tl_tensor **out);

// Gives the number of keys.
tl_status tl_dict_len(const tl_message *message, size_t *out);

// Gives the key at `index`, which is valid until the message changes, and the type of its value.
// `value_type` may be NULL.
tl_status tl_dict_key_at(const tl_message *message,
                         size_t index,
                         const char **out,
                         tl_type *value_type);

// Makes the default options.
tl_status tl_options_new(tl_options **out);

// Sets an option whose value is a number.
tl_status tl_options_set(tl_options *options, tl_option option, int64_t value);

// Sets an option whose value is a string, and copies the string.
tl_status tl_options_set_string(tl_options *options, tl_option option, const char *value);

// Listens at a socket's path, and takes it over from a listener that has died.
tl_status tl_listen(const char *path, const tl_options *options, tl_listener **out);

// Waits for the next client. The connection has the listener's options.
tl_status tl_accept(const tl_listener *listener, int64_t timeout_ms, tl_connection **out);

// Connects to the listener at a path, and waits for one to appear. If none does, it gives
// TL_NOT_FOUND.
tl_status tl_connect(const char *path,
                     const tl_options *options,
                     int64_t timeout_ms,
                     tl_connection **out);

// Makes two connected ends. Each belongs to the first process that uses it, so one can go to a
// forked child. Free the end that a process does not use.
tl_status tl_pair(const tl_options *options, tl_connection **one, tl_connection **other);

// Sends a message, and lends the tensors that came from a pool. It waits if the peer is at a
// capacity, and for the work on a device tensor's streams. `copies` may be NULL. It gets the number
// of tensors that had to be copied, and tl_last_error then says why.
tl_status tl_send(const tl_connection *connection,
                  const tl_message *message,
                  int64_t timeout_ms,
                  size_t *copies);

// Empties `message`, and waits for the next one to put in it.
tl_status tl_recv(const tl_connection *connection, int64_t timeout_ms, tl_message *message);

// Closes a listener, a connection, a publisher or a subscriber, and wakes the threads that wait on
// it. What was sent still arrives, and what was received stays valid. The handle must still be freed.
tl_status tl_close(const void *end);

// Gives an event loop the descriptor of a listener, a connection or a subscriber. When it is
// readable, accept or receive with a timeout of 0, which rarely gives TL_TIMEOUT. Never read or
// close it.
tl_status tl_poll_fd(const void *end, int *out);

// Makes a publisher, which keeps its last `keep` messages for each subscriber that has not read
// them.
tl_status tl_publisher_new(const char *path,
                           size_t keep,
                           const tl_options *options,
                           tl_publisher **out);

// Offers a message to every subscriber. `copies` is as for tl_send.
tl_status tl_publish(const tl_publisher *publisher, const tl_message *message, size_t *copies);

// Makes a subscriber. The publisher need not exist yet.
tl_status tl_subscriber_new(const char *path, const tl_options *options, tl_subscriber **out);

// Empties `message`, and waits for the oldest unread one to put in it. It gives TL_CLOSED only after
// tl_close, and the subscriber goes on after any other failure.
tl_status tl_subscriber_recv(const tl_subscriber *subscriber,
                             int64_t timeout_ms,
                             tl_message *message);

// Gives the number of messages that were superseded before this subscriber received them.
tl_status tl_subscriber_missed(const tl_subscriber *subscriber, uint64_t *out);

// Makes a token for a message. This process holds the tensors until the token has been redeemed
// `uses` times, or for `ttl_ms`. A `uses` of 0 and a `ttl_ms` of TL_FOREVER lift those limits.
// `copies` is as for tl_send.
//
// Calls with equal options share one socket and its threads, which last as long as the process.
tl_status tl_token_export(const tl_message *message,
                          uint64_t uses,
                          int64_t ttl_ms,
                          const tl_options *options,
                          tl_token *out,
                          size_t *copies);

// Empties `message`, and takes one use of a token to fill it. The timeout bounds the wait for the
// exporter's answer.
tl_status tl_token_redeem(const void *token,
                          size_t len,
                          const tl_options *options,
                          int64_t timeout_ms,
                          tl_message *message);

// Ends a token, in whichever process it was exported. `had_use_left` may be NULL.
tl_status tl_token_revoke(const void *token,
                          size_t len,
                          const tl_options *options,
                          int64_t timeout_ms,
                          bool *had_use_left);

// Empties `weights`, and fills it with a dict of the frozen tensors of the `tensorlend serve` at a
// path. The timeout bounds the wait for the server to appear and to answer. `copies` is as for
// tl_send.
tl_status tl_attach(const char *path,
                    const tl_options *options,
                    int64_t timeout_ms,
                    tl_message *weights,
                    size_t *copies);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORLEND_H */
