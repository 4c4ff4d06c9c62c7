// Scales a client's float32 tensors in place, and lends it a running total. See client.py.
//
//     c++ -std=c++17 worker.cpp $(pkg-config --cflags --libs tensorlend) -o worker

#include <iostream>

#include <tensorlend.hpp>

namespace tl = tensorlend;

// Multiplies the request's "x" by its "factor", and returns the sum of the products.
static double scale(const tl::Message &request) {
    const auto factor = static_cast<float>(request.get_float("factor"));
    const tl::Tensor x = request.get_tensor("x");
    const tl_tensor_info info = x.describe();
    if (std::string_view(info.device) != "cpu" || info.dtype != TL_FLOAT32 || !info.is_contiguous ||
        info.is_frozen) {
        throw std::invalid_argument("x must be writable, contiguous float32 on the host");
    }
    double sum = 0;
    auto *values = static_cast<float *>(info.data);
    for (size_t i = 0; i < info.nbytes / sizeof(float); i++) sum += values[i] *= factor;
    return sum;
}

static void serve(const tl::Connection &client) {
    tl::Tensor total(tl::Pool(), TL_FLOAT64, {1});
    double &sum = *static_cast<double *>(total.describe().data) = 0;
    try {
        for (tl::Message message;;) {
            client.recv(message);
            sum += scale(message);
            // The reply is the request with one more key.
            message.set_tensor("total", total);
            client.send(message);
        }
    } catch (const tl::Error &error) {
        if (error.status() != TL_CLOSED) throw;
    }
}

int main(int argc, char **argv) try {
    if (argc != 2) throw std::invalid_argument("give the path of a socket");
    serve(tl::Listener(argv[1]).accept());
} catch (const std::exception &error) {
    std::cerr << "worker: " << error.what() << '\n';
    return 1;
}
