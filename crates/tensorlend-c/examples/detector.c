// Finds the white square in the frames of the Rust camera, crates/tensorlend/examples/camera.rs.
//
//     cc detector.c $(pkg-config --cflags --libs tensorlend) -o detector
//     ./detector /tmp/camera.sock 100

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorlend.h>

static tl_status detect(const tl_message *frame) {
    int64_t number;
    tl_tensor *image;
    tl_tensor_info info;
    tl_status status = tl_dict_get_int(frame, "number", &number);
    if (status != TL_OK || (status = tl_dict_get_tensor(frame, "image", &image)) != TL_OK) {
        return status;
    }
    status = tl_tensor_describe(image, &info);
    if (status == TL_OK && !strcmp(info.device, "cpu") && info.dtype == TL_UINT8 &&
        info.ndim == 3 && info.nbytes > 0) {
        // This reads the camera's own memory.
        const uint8_t *row = (const uint8_t *)info.data + info.shape[0] / 2 * info.strides[0];
        int64_t left = 0;
        while (left < info.shape[1] && row[left * info.strides[1]] == 0) left++;
        printf("frame %" PRId64 ": square at %" PRId64 "\n", number, left);
    }
    tl_free(image);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: detector PATH FRAMES\n");
        return 2;
    }
    tl_subscriber *camera;
    tl_message *frame = NULL;
    tl_status status = tl_subscriber_new(argv[1], NULL, &camera);
    if (status == TL_OK) status = tl_message_new(&frame);
    for (int left = atoi(argv[2]); status == TL_OK && left > 0; left--) {
        status = tl_subscriber_recv(camera, TL_FOREVER, frame);
        if (status == TL_OK) status = detect(frame);
    }
    if (status != TL_OK) fprintf(stderr, "detector: %s\n", tl_last_error());
    tl_free(frame);
    tl_free(camera);
    return status != TL_OK;
}
