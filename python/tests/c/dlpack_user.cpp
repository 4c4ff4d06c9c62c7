// Stands in for a library that speaks DLPack. DLPACK_H is a real dlpack.h, from torch.

#include <cassert>
#include <cstring>

#ifdef DLPACK_FIRST
#include DLPACK_H
#endif
#include <tensorlend.hpp>
#include <tensorlend_plugin.h>
#include DLPACK_H

namespace tl = tensorlend;

#ifdef DLPACK_MAJOR_VERSION
using Managed = DLManagedTensorVersioned;
static Managed *exported(tl::Tensor &tensor) { return tensor.to_dlpack(); }
#else
using Managed = DLManagedTensor;
static Managed *exported(tl::Tensor &tensor) { return tensor.to_legacy_dlpack(); }
#endif

static int deleted;
static int64_t two = 2, three = 3, minus_one = -1;

// Two float32 elements, `stride` apart.
static Managed *view(void *data, int64_t *stride) {
    auto *managed = new Managed{};
#ifdef DLPACK_MAJOR_VERSION
    managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
#endif
    managed->dl_tensor = {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &two, stride, sizeof(float)};
    managed->deleter = [](Managed *self) { deleted++, delete self; };
    return managed;
}

template <class Work>
static bool fails(tl_status status, const char *words, Work work) try {
    work();
    return false;
} catch (const tl::Error &error) {
    return error.status() == status && std::strstr(error.what(), words);
}

// These are freed after `main`, when the thread's own variables are gone.
static auto ends = tl::pair();
static tl::Message sent, got;

static void a_view_of_our_memory_is_lent() {
    tl::Tensor matrix(tl::Pool(), TL_FLOAT32, {2, 3});
    Managed *whole = exported(matrix);
    const DLTensor &seen = whole->dl_tensor;
    assert(seen.data == matrix.describe().data && seen.device.device_type == kDLCPU);
    assert(seen.ndim == 2 && seen.shape[1] == 3 && seen.strides[0] == 3);
    assert(seen.dtype.code == kDLFloat && seen.dtype.bits == 32);

    tl::Tensor column(view(seen.data, &three));
    whole->deleter(whole);
    sent.set_tensor("x", column);
    assert(deleted == 1 && ends.first.send(sent) == 0);
    ends.second.recv(got);
    tl::Tensor received = got.get_tensor("x");
    const tl_tensor_info info = received.describe();
    static_cast<float *>(matrix.describe().data)[4] = 7;
    assert(!info.is_contiguous && static_cast<float *>(info.data)[info.strides[0]] == 7);
    assert(fails(TL_INVALID, "not contiguous", [&] { received.write(&two, 8); }));
}

static void private_memory_is_copied_and_reported() {
    float values[5] = {0, 1, 2, 3, 4}, copy[2];
    {
        tl::Tensor foreign(view(values, &three));
        sent.set_tensor("x", foreign);
    }
    assert(deleted == 1 && ends.first.send(sent) == 1 && std::strstr(tl_last_error(), "private"));
    const auto &options = tl::Options().set(TL_OPTION_CAPACITY, 4).set(TL_OPTION_STRICT, 1);
    auto strict = tl::pair(options);
    assert(fails(TL_COPY_REFUSED, "private", [&] { strict.first.send(sent); }));
    sent.clear();
    ends.second.recv(got);
    got.get_tensor("x").read(copy, sizeof copy);
    assert(deleted == 2 && got.describe().copied_count == 1 && copy[0] == 1 && copy[1] == 4);
}

template <class Damage>
static void is_refused_and_deleted(tl_status status, const char *words, Damage damage) {
    float values[5] = {};
    Managed *managed = view(values, &three);
    const int before = deleted;
    damage(*managed);
    assert(fails(status, words, [&] { tl::Tensor{managed}; }) && deleted == before + 1);
}

int main() {
    a_view_of_our_memory_is_lent();
    private_memory_is_copied_and_reported();
    is_refused_and_deleted(TL_INVALID, "negative", [](auto &it) { it.dl_tensor.strides = &minus_one; });
    is_refused_and_deleted(TL_INVALID, "not supported", [](auto &it) { it.dl_tensor.dtype.lanes = 4; });
    is_refused_and_deleted(TL_INVALID, "no memory", [](auto &it) { it.dl_tensor.data = nullptr; });
    is_refused_and_deleted(TL_DEVICE, "device type 8", [](auto &it) {
        it.dl_tensor.device.device_type = kDLMetal;
    });
#ifdef DLPACK_MAJOR_VERSION
    is_refused_and_deleted(TL_INVALID, "version", [](auto &it) { it.version.major = 99; });
#endif
}
