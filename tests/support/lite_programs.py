"""Programs for MegEngine Lite. Each yields its observations, to compare the two implementations.

`python lite_programs.py DIRECTORY` runs them all under megenginelite, which requires Python 3.10.
"""

import ctypes
import json
import os
import sys
import threading

import numpy as np

INPUT_NAMES = [
    ["left", "right"],
    ["data", "im_info", "a_name_longer_than_two_words", "图像"],
    list("abcde"),
    [f"x{i}" for i in range(13)],
    [f"input_{i}" for i in range(14)],
    [f"x{i}" for i in range(70)],
]
KEYS = {"AES_default": 32, "RC4_default": 16, "SIMPLE_FAST_RC4_default": 16}
DATA = np.arange(-5, 7, dtype="float32").reshape(4, 3)


def describe_tensor(tensor):
    layout, array = tensor.layout, tensor.to_numpy()
    layout_fields = layout.shapes, layout.ndim, int(layout.data_type), layout.dtype.__name__
    return [*layout_fields, tensor.nbytes, tensor.is_continue, array.dtype.name, array.tolist()]


def is_rejected(action):
    try:
        action()
    except (AssertionError, RuntimeError):
        return True
    return False


def load_network(lite, path="net.mge", *arguments):
    network = lite.LiteNetwork(*arguments)
    network.load(path)
    return network


def run_network(network, data=DATA):
    if data is not None:
        network.get_io_tensor("data").set_data_by_copy(data)
    network.forward()
    network.wait()
    return [describe_tensor(network.get_io_tensor(name)) for name in network.get_all_output_name()]


def inspect_loaded_network(lite):
    network = load_network(lite)
    yield network.get_all_input_name(), network.get_all_output_name(), network.get_output_name(1)
    yield network.device_id, network.stream_id, network.threads_number
    for name in ("data", b"scores", "best"):
        yield describe_tensor(network.get_io_tensor(name))[:5]
    info = lite.get_model_io_info("net.mge")
    yield sorted((io.name, io.config_layout.shapes) for io in info.inputs)


def change_input_shapes(lite):
    network = load_network(lite)
    scores = network.get_io_tensor("scores")
    for data in (DATA[:2], DATA, DATA[:1]):
        yield run_network(network, data), describe_tensor(scores)
    network.get_io_tensor("data").layout = lite.LiteLayout([2, 3], "float32")
    yield run_network(network, [1, 2, 3, 4, 5, 6.5])


def share_buffers(lite):
    network = load_network(lite)
    data, out = DATA.copy(), np.zeros((4, 2), "float32")
    network.get_io_tensor("data").set_data_by_share(data)
    yield run_network(network, None)
    data *= 2
    scores_copy = network.get_io_tensor("scores").to_numpy()
    view = network.get_io_tensor("scores").get_data_by_share()
    yield run_network(network, None), scores_copy.tolist(), view.tolist()
    network.get_io_tensor("scores").set_data_by_share(out)
    network.get_io_tensor("data").get_data_by_share()[0] = 9
    yield run_network(network, None), out.tolist(), data.tolist()


def pass_pointers(lite):
    network, data = load_network(lite), DATA[:2].copy()
    tensor = network.get_io_tensor("data")
    tensor.set_data_by_copy(data.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), data.nbytes)
    yield run_network(network, None)
    data += 1
    tensor.set_data_by_share(data.ctypes.data_as(ctypes.c_void_p), data.nbytes)
    data += 1
    yield run_network(network, None)
    yield list(ctypes.string_at(network.get_io_tensor("scores").get_ctypes_memory(), 8))


def configure_network(lite):
    options = lite.LiteOptions()
    options.weight_preprocess, options.var_sanity_check_first_run = 1, 0
    ios = lite.LiteNetworkIO(
        [["data", True, lite.LiteIOType.LITE_IO_VALUE, lite.LiteLayout([4, 3])]]
    )
    ios.add_output("best", is_host=True)
    network = lite.LiteNetwork(lite.LiteConfig(lite.LiteDeviceType.LITE_CPU, options), ios)
    network.threads_number = 2
    with open("net.mge", "rb") as file:
        network.load(file)
    network.set_network_algo_policy(lite.LiteAlgoSelectStrategy.LITE_ALGO_HEURISTIC)
    yield network.threads_number, network.get_io_tensor("data").layout.shapes
    yield network.get_all_output_name(), network.get_output_name(0), run_network(network)
    shared_network = lite.LiteNetwork()
    shared_network.device_id = 1
    shared_network.share_weights_with(load_network(lite))
    yield shared_network.device_id, run_network(shared_network, DATA[:3])


def run_asynchronously(lite):
    network, done = load_network(lite), threading.Event()
    network.async_with_callback(lambda: done.set() or 0)
    network.get_io_tensor("data").set_data_by_copy(DATA)
    network.forward()
    yield done.wait(20), describe_tensor(network.get_io_tensor("scores"))


def run_callbacks(lite):
    for setter in ("set_start_callback", "set_finish_callback"):
        network, calls = load_network(lite), []

        def record_tensors(ios, calls=calls):
            calls.append(sorted((io.name, describe_tensor(tensor)) for io, tensor in ios.items()))
            return 0

        getattr(network, setter)(record_tensors)
        run_network(network)
        yield calls


def list_input_names(lite):
    for index in range(len(INPUT_NAMES)):
        network = load_network(lite, f"inputs{index}.mge")
        yield network.get_all_input_name(), network.get_input_name(1)


def load_packaged_and_encrypted_models(lite):
    packaged = load_network(lite, "shaped.lite")
    yield packaged.get_io_tensor("data").layout.shapes, run_network(packaged)
    for method, size in KEYS.items():
        config = lite.LiteConfig()
        config.bare_model_cryption_name = method
        yield run_network(load_network(lite, f"{method}.default", config))
        lite.LiteGlobal.update_decryption_key(method, list(range(1, size + 1)))
        yield run_network(load_network(lite, f"{method}.bare", config))
        yield run_network(load_network(lite, f"{method}.lite"))


def manipulate_tensors(lite):
    yield describe_tensor(lite.LiteTensor())
    whole = lite.LiteTensor(lite.LiteLayout([4, 3], np.int16))
    whole.set_data_by_copy(list(range(12)))
    part = whole.slice([1, 0], [4, 3], [2, 2])
    yield describe_tensor(part)
    part.fill_zero()
    whole.slice([0], [1]).set_data_by_copy([7, 8, 9])
    alias, copy = lite.LiteTensor(whole.layout), lite.LiteTensor()
    alias.share_memory_with(whole)
    copy.copy_from(whole)
    yield describe_tensor(lite.LiteTensorConcat([whole, copy], 1))
    whole.reshape([2, -1])
    yield describe_tensor(whole)
    whole.fill_zero()
    yield describe_tensor(alias), describe_tensor(copy)
    copy.layout = [2, 2]
    yield describe_tensor(copy)


def collect_batches(lite):
    cpu = lite.LiteDeviceType.LITE_CPU
    batch = lite.TensorBatchCollector([3, 3], lite.LiteDataType.LITE_FLOAT, cpu)
    batch.collect_id(DATA[3], 1)
    yield [batch.collect(row) for row in DATA[:3]], batch.to_numpy().tolist()
    batch.free([2])
    batch.collect_by_ctypes(DATA[2].ctypes.data_as(ctypes.c_void_p), 12)
    yield describe_tensor(batch.get()), batch.get_tensor_at(2).to_numpy().ravel().tolist()


def make_invalid_calls(lite):
    network = load_network(lite)
    yield is_rejected(lambda: network.get_io_tensor("missing"))
    yield is_rejected(lambda: network.get_io_tensor("data", lite.LiteTensorPhase.LITE_OUTPUT))
    yield is_rejected(lambda: network.get_input_name(1))
    yield is_rejected(lambda: setattr(network, "threads_number", 2))
    yield is_rejected(lambda: network.get_io_tensor("data").set_data_by_share(DATA.T))
    yield is_rejected(lambda: network.get_io_tensor("data").set_data_by_copy([0] * 7))
    yield is_rejected(lambda: run_network(network, DATA.reshape(3, 4)))
    yield is_rejected(lite.LiteNetwork().forward)


#: By their keys in transcripts.json.
PROGRAMS = {
    "before_the_first_run": inspect_loaded_network,
    "changing_sizes": change_input_shapes,
    "shared_buffers": share_buffers,
    "pointers": pass_pointers,
    "configured": configure_network,
    "asynchronous": run_asynchronously,
    "start_and_finish": run_callbacks,
    "input_order": list_input_names,
    "packages_and_keys": load_packaged_and_encrypted_models,
    "tensors": manipulate_tensors,
    "batches": collect_batches,
    "mistakes": make_invalid_calls,
}


def record_transcript(program, lite):
    return json.loads(json.dumps(list(program(lite))))


if __name__ == "__main__":
    import megenginelite

    os.chdir(sys.argv[1])
    with open("transcripts.json", "w") as file:
        json.dump({key: record_transcript(x, megenginelite) for key, x in PROGRAMS.items()}, file)
