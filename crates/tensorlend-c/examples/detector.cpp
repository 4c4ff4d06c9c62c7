// Finds the white square in the frames of the Rust camera, crates/tensorlend/examples/camera.rs.
//
//     c++ -std=c++17 detector.cpp $(pkg-config --cflags --libs tensorlend) -o detector
//     ./detector /tmp/camera.sock 100

#include <iostream>

#include <tensorlend.hpp>

static int64_t left_edge(const tensorlend::Tensor &image) {
    const tl_tensor_info info = image.describe();
    if (std::string_view(info.device) != "cpu" || info.dtype != TL_UINT8 || info.ndim != 3 ||
        info.nbytes == 0) {
        throw std::invalid_argument("the image must be rows of uint8 pixels on the host");
    }
    // This reads the camera's own memory.
    auto *row = static_cast<const uint8_t *>(info.data) + info.shape[0] / 2 * info.strides[0];
    int64_t left = 0;
    while (left < info.shape[1] && row[left * info.strides[1]] == 0) left++;
    return left;
}

int main(int argc, char **argv) try {
    if (argc != 3) throw std::invalid_argument("give the camera's path and a number of frames");
    const tensorlend::Subscriber camera(argv[1]);
    tensorlend::Message frame;
    for (int left = std::stoi(argv[2]); left > 0; left--) {
        camera.recv(frame);
        std::cout << "frame " << frame.get_int("number") << ": square at "
                  << left_edge(frame.get_tensor("image")) << ", " << camera.missed() << " missed\n";
    }
} catch (const std::exception &error) {
    std::cerr << "detector: " << error.what() << '\n';
    return 1;
}
