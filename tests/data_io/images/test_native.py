"""The native kernel gives the graph's bytes, the graph's errors and the graph's records."""

import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from data_io import pipeline
from data_io.images import graph_masks, graph_rendering, rendering
from data_io.images.graph_rendering import Look
from data_io.images.native import build, loading
from data_io.images.native.availability import KernelOptions, use_native_kernel
from data_io.order import Order
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks import transforms
from tasks.detection import augment
from tests import pictures, samples

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and os.path.exists("/usr/include/jpeglib.h")),
    reason="needs a C compiler and libjpeg-turbo's headers",
)
TEXT, UNIFORMS = tf.TensorSpec([], tf.string), tf.TensorSpec([transforms.CROP_DRAWS + 7])


@pytest.fixture(scope="module")
def kernel():
    loaded = loading.load()
    assert not isinstance(loaded, str), loaded
    return loaded


def cropped(side, lighting):
    def look(uniforms):
        def window(size):
            return transforms.random_window(size, uniforms[7:], 0.02, 3, False)

        return Look(side, window, None, lighting, uniforms[:2], not lighting, uniforms[2:4] < 0.5)

    return look


def letterboxed(uniforms):
    def frame(size):
        return augment.frame_of(size, 37, 0.3 + 1.5 * uniforms[4], uniforms[5:7])

    return Look(37, transforms.whole, frame, 0.5, uniforms[:2], True, uniforms[2:4] < 0.5)


def zoomed(uniforms):
    look = cropped(tf.cast(1 + 60 * uniforms[4:6], tf.int32), 0.3)(uniforms)
    return dataclasses.replace(look, accurate=True)


def traced_renderer(render, look, spec=TEXT):
    traced = tf.function(lambda image, uniforms: render(image, look(uniforms)), [spec, UNIFORMS])
    return lambda image, uniforms: [part.numpy().tobytes() for part in traced(image, uniforms)]


def outcome(render, *arguments):
    try:
        return render(*arguments)
    except tf.errors.InvalidArgumentError as error:
        return error.message


@pytest.mark.parametrize(
    "look",
    [cropped(9, 0), cropped((20, 33), 0.4), cropped(150, 0), letterboxed, zoomed],
    ids=range(5),
)
def test_any_file_gives_the_graphs_bytes_whether_or_not_it_is_kept_decoded(kernel, look):
    rng, keeping = (
        np.random.default_rng(0),
        dataclasses.replace(kernel, decoded_cache_bytes=4 << 20),
    )
    in_graph, *native = (
        traced_renderer(renderer.render, look) for renderer in (graph_rendering, kernel, keeping)
    )
    for nth in range(120):
        content = pictures.random_file(rng)
        for uniforms in rng.random((3, UNIFORMS.shape[0]), np.float32):
            assert [render(content, uniforms) for render in native] == [
                in_graph(content, uniforms)
            ] * 2, nth


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_arrays_give_the_graphs_bytes(kernel, channels):
    rng, spec = np.random.default_rng(1), tf.TensorSpec([None, None, *channels], tf.uint8)
    in_graph, native = (
        traced_renderer(renderer.render, cropped(12, 0.2), spec)
        for renderer in (graph_rendering, kernel)
    )
    for _ in range(30):
        pixels = rng.integers(0, 256, (*rng.integers(1, 140, 2), *channels), np.uint8)
        uniforms = rng.random(UNIFORMS.shape[0], np.float32)
        assert native(pixels, uniforms) == in_graph(pixels, uniforms)


def test_masks_give_the_graphs_bytes_and_the_graphs_pixel(kernel):
    def traced(renderer):
        def crop(mask, uniforms):
            pixel = renderer.pick_marked_pixel(mask, uniforms[5:7])
            return renderer.render_mask(mask, zoomed(uniforms)), pixel

        return tf.function(crop, [tf.TensorSpec([None, None, 1], tf.uint8), UNIFORMS])

    rng, in_graph, native = np.random.default_rng(4), traced(graph_masks), traced(kernel)
    for density in [0, 0.001, 0.05, 1] * 40:
        shape = (*rng.integers(1, 90, 2), 1)
        mask = rng.choice(np.uint8([1, 2, 7, 255]), shape) * (rng.random(shape) < density)
        uniforms = rng.random(UNIFORMS.shape[0], np.float32)
        for got, wanted in zip(native(mask, uniforms), in_graph(mask, uniforms), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_a_random_window_is_the_same_for_an_image_and_its_mask():
    def window(size):
        return tf.concat([tf.random.uniform([2], 0, 8, tf.int32), [8, 8]], 0)

    mask = tf.reshape(tf.cast(tf.range(256), tf.uint8), [16, 16, 1])
    for _ in range(5):
        pixels, cut_mask = rendering.render_with_mask(mask, mask, Look(8, window))
        np.testing.assert_array_equal(pixels[..., :1], cut_mask)


def test_damaged_files_give_the_graphs_bytes_or_fail_as_it_does(kernel):
    rng, failures = np.random.default_rng(2), 0
    in_graph, native = (
        traced_renderer(renderer.render, cropped(20, 0)) for renderer in (graph_rendering, kernel)
    )
    for nth in range(400):
        content = bytearray(pictures.random_file(rng, 90))
        for place in rng.integers(0, len(content), rng.integers(1, 4)):
            content[place] = rng.integers(256)
        if content[:2] != b"\xff\xd8":  # A wrong size in other headers can ask for gigabytes.
            content = content[:2] + content[:20]
        content = bytes(content[: rng.integers(len(content))] if nth % 4 == 0 else content)
        uniforms = rng.random(UNIFORMS.shape[0], np.float32)
        wanted, got = (outcome(render, content, uniforms) for render in (in_graph, native))
        assert isinstance(got, str) if isinstance(wanted, str) else got == wanted, nth
        failures += isinstance(wanted, str)
    assert 50 < failures < 350


def renders_alone(kernel, content):
    box, nothing = [0, 0, 8, 8], tf.zeros([0], tf.uint8)
    return bool(kernel.ops.lockstep_render(content, nothing, box, box, [8, 8], [False] * 2)[1])


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"image_format": "BMP"}],
    ids=str,
)
def test_the_kernel_itself_decodes_ordinary_files(kernel, options):
    assert renders_alone(kernel, samples.encode(samples.picture(), **options))


def test_an_image_is_kept_only_within_the_budget(kernel):
    def known(cache_bytes):
        """Whether each of two visits loaded a PNG already decoded."""
        keeping = dataclasses.replace(kernel, decoded_cache_bytes=cache_bytes)

        def visit(content):
            is_known = kernel.ops.lockstep_measure(content, cache_bytes=cache_bytes)[1]
            return is_known, keeping.render(content, Look(8, transforms.whole))

        contents = [samples.encode(samples.picture(7, (1500, 1000)), "PNG", compress_level=0)] * 2
        visits = tf.data.Dataset.from_tensor_slices(contents).map(visit, synchronous=True)
        return [bool(is_known) for is_known, _ in visits]

    assert known(5_000_000) == [False, False]
    assert known(50_000_000) == [False, True]


def test_a_kernel_that_gives_other_bytes_is_not_used(kernel, monkeypatch):
    assert loading.first_difference(kernel) is None
    monkeypatch.setattr(graph_rendering, "PADDING_GREY", 115)
    assert loading.first_difference(kernel) == "raw pixels"


@pytest.mark.long
def test_the_portable_code_gives_the_same_bytes(tmp_path):
    build.build(library := tmp_path / "portable.so", ["-DLOCKSTEP_PORTABLE"])
    program = (
        "import tensorflow as tf; from data_io.images.native import loading, ops;"
        f"print(loading.first_difference(ops.Kernel(tf.load_op_library('{library}'))))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=samples.ROOT)
    assert done.stdout == b"None\n", done.stderr


def test_with_no_compiler_the_graph_serves_and_says_why(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr(build, "library_name", lambda: "never-built.so")
    monkeypatch.setattr(loading, "_load_once", loading._load_once.__wrapped__)
    assert "there is no C compiler, no-such-cc" in rendering.describe_renderer(KernelOptions())
    with use_native_kernel(KernelOptions()):
        pixels, _ = rendering.render(np.full((3, 3), 7, np.uint8), Look(2, transforms.whole))
    assert pixels.numpy().tolist() == [[[7] * 3] * 2] * 2


def numbered(folder):
    sizes = np.random.default_rng(3).integers(0, 9000, 300)
    for shard in range(3):
        rows = [{"n": [n], "filler": [os.urandom(sizes[n])]} for n in range(shard, 300, 3)]
        samples.write_records(folder / f"part-{shard}", rows)
    return samples.opened(folder, fields=RecordFields(images=False))["train"]


def read_natively(source, order, count, **options):
    plan = pipeline.Plan(source, 1, True, 0, 0, order, InputOptions(**options))
    dataset = pipeline.read(pipeline.ONLY_HOST, plan)
    assert b"LockstepFetch" in dataset._as_serialized_graph().numpy()
    return dataset.rebatch(count).take(1).get_single_element()[1]


def drop_from_the_systems_cache(folder):
    for path in folder.iterdir():
        with open(path) as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("kept_by", ["Lockstep", "the system", "no one"])
@pytest.mark.parametrize("order", [Order(300, 1), Order(300, 1, 8, 5)], ids=["full", "strips"])
def test_records_are_those_that_tensorflow_reads(kernel, tmp_path, order, kept_by):
    source = numbered(tmp_path)
    stored = [x.numpy() for x in tf.data.TFRecordDataset(sorted(map(str, tmp_path.iterdir())))]
    fillers = [tf.train.Example.FromString(x).features.feature["filler"] for x in stored]
    if kept_by == "no one":
        drop_from_the_systems_cache(tmp_path)
    got = read_natively(source, order, 700, cache_bytes=(kept_by == "Lockstep") << 30)
    due = order.indexes(tf.range(700, dtype=tf.int64)).numpy()
    assert got["filler"].numpy().tolist() == [fillers[n].bytes_list.value[0] for n in due]


@pytest.mark.parametrize("place", [0, 9, 20, 5000, -1, None])
def test_a_changed_or_cut_record_is_an_error_that_names_its_file(kernel, tmp_path, place):
    source, content = numbered(tmp_path), bytearray((tmp_path / "part-1").read_bytes())
    if place is None:
        del content[-1]
    else:
        content[place] ^= 1
    (tmp_path / "part-1").write_bytes(content)
    with pytest.raises(tf.errors.DataLossError, match="part-1; a damaged record"):
        read_natively(source, Order(300, 1), 300, cache_bytes=0)


def test_a_small_uncached_set_is_asked_for_an_epoch_at_a_time(tmp_path, monkeypatch):
    source = numbered(tmp_path)
    monkeypatch.setattr(type(source), "examples_a_request", lambda *_: 10)
    plan = pipeline.Plan(source, 1, True, 0, 0, Order(300, 1), InputOptions(cache_bytes=0))
    assert (plan.examples_per_request(), plan.examples_per_request(hosts=2)) == (300, 150)
    assert dataclasses.replace(plan, options=InputOptions()).examples_per_request() == 10
