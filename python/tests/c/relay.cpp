// Redeems the token in each request's payload, and answers with a token for the same dict and a
// report of what it saw there. A failure's text is the answer in its place.

#include <sstream>

#include <tensorlend.hpp>

namespace tl = tensorlend;

static std::string report(const tl::Message &dict) {
    std::ostringstream lines;
    size_t index = 0;
    for (const std::string &key : dict.keys()) {
        const char *name;
        tl_type type;
        tl::check(tl_dict_key_at(dict.get(), index++, &name, &type));
        lines << key << ": ";
        if (type == TL_TYPE_TENSOR) {
            const tl::Tensor tensor = dict.get_tensor(name);
            const tl_tensor_info info = tensor.describe();
            std::string bytes(info.nbytes, 0);
            tensor.read(bytes.data(), bytes.size());
            lines << bytes << " on " << info.device << (info.data ? "" : " with no address");
        }
        if (type == TL_TYPE_BOOL) lines << dict.get_bool(name);
        if (type == TL_TYPE_INT) lines << dict.get_int(name);
        if (type == TL_TYPE_FLOAT) lines << dict.get_float(name);
        if (type == TL_TYPE_STRING) lines << dict.get_string(name);
        if (type == TL_TYPE_BYTES) lines << dict.get_bytes(name);
        if (type == TL_TYPE_NONE) lines << "none";
        if (type == TL_TYPE_OTHER) lines << "other";
        lines << '\n';
    }
    return lines.str();
}

static std::string answer(std::string_view token, const tl::Pool &pool) try {
    tl::Message dict = tl::redeem(token);
    tl::Tensor own(pool, TL_UINT8, {3});
    own.write("C++", 3);
    own.freeze();
    dict.set_string("report", report(dict));
    dict.set_tensor("own", own);
    return tl::export_token(dict);
} catch (const tl::Error &error) {
    return error.what();
}

// The arguments are a socket's path and the device for the program's own tensors.
int main(int, char **argv) try {
    const tl::Pool pool(argv[2]);
    const tl::Connection python(argv[1]);
    for (tl::Message message;;) {
        python.recv(message);
        const tl_message_info info = message.describe();
        message.set_payload(answer({static_cast<const char *>(info.payload), info.payload_len}, pool));
        python.send(message);
    }
} catch (const tl::Error &error) {
    if (error.status() != TL_CLOSED) throw;
}
