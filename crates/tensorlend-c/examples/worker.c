// Scales a client's float32 tensors in place, and lends it a running total. See client.py.
//
//     cc worker.c $(pkg-config --cflags --libs tensorlend) -o worker && ./worker /tmp/worker.sock

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorlend.h>

static void check(tl_status status) {
    if (status != TL_OK) {
        fprintf(stderr, "worker: %s\n", tl_last_error());
        exit(1);
    }
}

// Multiplies the request's "x" by its "factor", and adds the products to `total`.
static void scale(const tl_message *request, double *total) {
    double factor;
    tl_tensor *x;
    tl_tensor_info info;
    check(tl_dict_get_float(request, "factor", &factor));
    check(tl_dict_get_tensor(request, "x", &x));
    check(tl_tensor_describe(x, &info));
    if (strcmp(info.device, "cpu") || info.dtype != TL_FLOAT32 || !info.is_contiguous ||
        info.is_frozen) {
        fprintf(stderr, "worker: x must be writable, contiguous float32 on the host\n");
        exit(1);
    }
    float *values = info.data;
    for (size_t i = 0; i < info.nbytes / sizeof(float); i++) {
        values[i] *= (float)factor;
        *total += values[i];
    }
    tl_free(x);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: worker PATH\n");
        return 2;
    }
    tl_pool *pool;
    tl_tensor *total;
    tl_tensor_info info;
    check(tl_pool_new("cpu", NULL, &pool));
    check(tl_tensor_new(pool, TL_FLOAT64, (int64_t[]){1}, 1, &total));
    check(tl_tensor_describe(total, &info));
    *(double *)info.data = 0;

    tl_listener *listener;
    tl_connection *client;
    tl_message *message;
    check(tl_listen(argv[1], NULL, &listener));
    check(tl_accept(listener, TL_FOREVER, &client));
    check(tl_message_new(&message));

    tl_status status;
    while ((status = tl_recv(client, TL_FOREVER, message)) == TL_OK) {
        scale(message, info.data);
        // The reply is the request with one more key.
        check(tl_dict_set_tensor(message, "total", total));
        if ((status = tl_send(client, message, TL_FOREVER, NULL)) != TL_OK) break;
    }
    if (status != TL_CLOSED) check(status);

    tl_free(message);
    tl_free(client);
    tl_free(listener);
    tl_free(total);
    tl_free(pool);
    return 0;
}
