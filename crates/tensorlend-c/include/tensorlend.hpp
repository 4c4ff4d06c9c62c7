// Ownership and exceptions over tensorlend.h, for C++17. SPDX-License-Identifier: MIT
//
// Each class owns one handle, and can be moved but not copied. Each method is one C function, which
// tensorlend.h describes. `get()` gives the handle, for the functions that have no method.
#ifndef TENSORLEND_HPP
#define TENSORLEND_HPP

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorlend.h"

namespace tensorlend {

class Error : public std::runtime_error {
public:
    explicit Error(tl_status status) : std::runtime_error(tl_last_error()), status_(status) {}
    tl_status status() const noexcept { return status_; }

private:
    tl_status status_;
};

inline void check(tl_status status) {
    if (status != TL_OK) throw Error(status);
}

namespace detail {

// Calls a C function whose last argument is the place for its result.
template <class T, class Function, class... Arguments>
T result(Function function, Arguments... arguments) {
    T out;
    check(function(arguments..., &out));
    return out;
}

}  // namespace detail

template <class T>
class Handle {
public:
    explicit Handle(T *owned) noexcept : handle_(owned) {}
    T *get() noexcept { return handle_.get(); }
    const T *get() const noexcept { return handle_.get(); }
    T *release() noexcept { return handle_.release(); }

protected:
    template <class Function, class... Arguments>
    Handle(Function make, Arguments... arguments)
        : handle_(detail::result<T *>(make, arguments...)) {}

private:
    struct Free {
        void operator()(T *handle) const noexcept { tl_free(handle); }
    };
    std::unique_ptr<T, Free> handle_;
};

class Options : public Handle<tl_options> {
public:
    Options() : Handle(tl_options_new) {}
    Options &set(tl_option option, int64_t value) & {
        check(tl_options_set(get(), option, value));
        return *this;
    }
    Options &set_string(tl_option option, const std::string &value) & {
        check(tl_options_set_string(get(), option, value.c_str()));
        return *this;
    }
    // A temporary is returned by value, since a reference to it would dangle.
    Options set(tl_option option, int64_t value) && { return std::move(set(option, value)); }
    Options set_string(tl_option option, const std::string &value) && {
        return std::move(set_string(option, value));
    }
};

class Pool : public Handle<tl_pool> {
public:
    explicit Pool(const std::string &device = "cpu", const Options &options = {})
        : Handle(tl_pool_new, device.c_str(), options.get()) {}
};

class Tensor : public Handle<tl_tensor> {
public:
    explicit Tensor(tl_tensor *owned) noexcept : Handle(owned) {}
    Tensor(const Pool &pool, tl_dtype dtype, const std::vector<int64_t> &shape)
        : Handle(tl_tensor_new, pool.get(), dtype, shape.data(), shape.size()) {}
    explicit Tensor(DLManagedTensorVersioned *owned) : Handle(tl_tensor_from_dlpack, owned) {}
    explicit Tensor(DLManagedTensor *owned) : Handle(tl_tensor_from_legacy_dlpack, owned) {}

    tl_tensor_info describe() const {
        return detail::result<tl_tensor_info>(tl_tensor_describe, get());
    }
    void freeze() { check(tl_tensor_freeze(get())); }
    void read(void *buffer, size_t len) const { check(tl_tensor_read(get(), buffer, len)); }
    void write(const void *buffer, size_t len) { check(tl_tensor_write(get(), buffer, len)); }
    void record_stream(void *stream) const { check(tl_tensor_record_stream(get(), stream)); }
    DLManagedTensorVersioned *to_dlpack() {
        return detail::result<DLManagedTensorVersioned *>(tl_tensor_to_dlpack, get());
    }
    DLManagedTensor *to_legacy_dlpack() {
        return detail::result<DLManagedTensor *>(tl_tensor_to_legacy_dlpack, get());
    }
};

class Message : public Handle<tl_message> {
public:
    Message() : Handle(tl_message_new) {}

    void clear() { check(tl_message_clear(get())); }
    tl_message_info describe() const {
        return detail::result<tl_message_info>(tl_message_describe, get());
    }
    void set_payload(std::string_view bytes, uint32_t kind = TL_KIND_RAW) {
        check(tl_message_set_payload(get(), kind, bytes.data(), bytes.size()));
    }
    void add_tensor(Tensor &tensor) { check(tl_message_add_tensor(get(), tensor.get())); }
    Tensor tensor_at(size_t index) const {
        return Tensor(detail::result<tl_tensor *>(tl_message_tensor_at, get(), index));
    }

    void set_bool(const char *key, bool value) { check(tl_dict_set_bool(get(), key, value)); }
    void set_int(const char *key, int64_t value) { check(tl_dict_set_int(get(), key, value)); }
    void set_float(const char *key, double value) { check(tl_dict_set_float(get(), key, value)); }
    void set_string(const char *key, std::string_view text) {
        check(tl_dict_set_string(get(), key, text.data(), text.size()));
    }
    void set_bytes(const char *key, std::string_view bytes) {
        check(tl_dict_set_bytes(get(), key, bytes.data(), bytes.size()));
    }
    void set_tensor(const char *key, Tensor &tensor) {
        check(tl_dict_set_tensor(get(), key, tensor.get()));
    }

    bool get_bool(const char *key) const { return at<bool>(tl_dict_get_bool, key); }
    int64_t get_int(const char *key) const { return at<int64_t>(tl_dict_get_int, key); }
    double get_float(const char *key) const { return at<double>(tl_dict_get_float, key); }
    std::string get_string(const char *key) const { return copy<char>(tl_dict_get_string, key); }
    std::string get_bytes(const char *key) const { return copy<void>(tl_dict_get_bytes, key); }
    Tensor get_tensor(const char *key) const {
        return Tensor(at<tl_tensor *>(tl_dict_get_tensor, key));
    }
    std::vector<std::string> keys() const {
        std::vector<std::string> keys(detail::result<size_t>(tl_dict_len, get()));
        for (size_t index = 0; index < keys.size(); index++) {
            const char *key;
            check(tl_dict_key_at(get(), index, &key, nullptr));
            keys[index] = key;
        }
        return keys;
    }

private:
    template <class T, class Function>
    T at(Function getter, const char *key) const {
        return detail::result<T>(getter, get(), key);
    }
    template <class T, class Function>
    std::string copy(Function getter, const char *key) const {
        const T *start;
        size_t len = detail::result<size_t>(getter, get(), key, &start);
        return std::string(static_cast<const char *>(start), len);
    }
};

// `send` and `publish` return the number of tensors that had to be copied.
class Connection : public Handle<tl_connection> {
public:
    explicit Connection(tl_connection *owned) noexcept : Handle(owned) {}
    explicit Connection(const std::string &path, const Options &options = {},
                        int64_t timeout_ms = TL_FOREVER)
        : Handle(tl_connect, path.c_str(), options.get(), timeout_ms) {}

    size_t send(const Message &message, int64_t timeout_ms = TL_FOREVER) const {
        return detail::result<size_t>(tl_send, get(), message.get(), timeout_ms);
    }
    void recv(Message &into, int64_t timeout_ms = TL_FOREVER) const {
        check(tl_recv(get(), timeout_ms, into.get()));
    }
    int poll_fd() const { return detail::result<int>(tl_poll_fd, get()); }
    void close() const { check(tl_close(get())); }
};

inline std::pair<Connection, Connection> pair(const Options &options = {}) {
    tl_connection *one, *other;
    check(tl_pair(options.get(), &one, &other));
    return {Connection(one), Connection(other)};
}

class Listener : public Handle<tl_listener> {
public:
    explicit Listener(const std::string &path, const Options &options = {})
        : Handle(tl_listen, path.c_str(), options.get()) {}

    Connection accept(int64_t timeout_ms = TL_FOREVER) const {
        return Connection(detail::result<tl_connection *>(tl_accept, get(), timeout_ms));
    }
    int poll_fd() const { return detail::result<int>(tl_poll_fd, get()); }
    void close() const { check(tl_close(get())); }
};

class Publisher : public Handle<tl_publisher> {
public:
    explicit Publisher(const std::string &path, size_t keep = 1, const Options &options = {})
        : Handle(tl_publisher_new, path.c_str(), keep, options.get()) {}

    size_t publish(const Message &message) const {
        return detail::result<size_t>(tl_publish, get(), message.get());
    }
    void close() const { check(tl_close(get())); }
};

class Subscriber : public Handle<tl_subscriber> {
public:
    explicit Subscriber(const std::string &path, const Options &options = {})
        : Handle(tl_subscriber_new, path.c_str(), options.get()) {}

    void recv(Message &into, int64_t timeout_ms = TL_FOREVER) const {
        check(tl_subscriber_recv(get(), timeout_ms, into.get()));
    }
    uint64_t missed() const { return detail::result<uint64_t>(tl_subscriber_missed, get()); }
    int poll_fd() const { return detail::result<int>(tl_poll_fd, get()); }
    void close() const { check(tl_close(get())); }
};

// A token is bytes, not text.
inline std::string export_token(const Message &message, uint64_t uses = 1, int64_t ttl_ms = 60000,
                                const Options &options = {}, size_t *copies = nullptr) {
    tl_token token;
    check(tl_token_export(message.get(), uses, ttl_ms, options.get(), &token, copies));
    return std::string(token.bytes, token.bytes + token.len);
}

inline Message redeem(std::string_view token, const Options &options = {},
                      int64_t timeout_ms = TL_FOREVER) {
    Message message;
    check(tl_token_redeem(token.data(), token.size(), options.get(), timeout_ms, message.get()));
    return message;
}

inline bool revoke(std::string_view token, const Options &options = {},
                   int64_t timeout_ms = TL_FOREVER) {
    return detail::result<bool>(tl_token_revoke, token.data(), token.size(), options.get(),
                                timeout_ms);
}

inline Message attach(const std::string &path, const Options &options = {},
                      int64_t timeout_ms = TL_FOREVER, size_t *copies = nullptr) {
    Message weights;
    check(tl_attach(path.c_str(), options.get(), timeout_ms, weights.get(), copies));
    return weights;
}

}  // namespace tensorlend

#endif
