"""Inference runtimes. Each `open_*` returns a function from the input array to the output array."""

import sys

import numpy as np


def open_mgekit(path, threads, **options):
    import mgekit

    session = mgekit.Session(mgekit.load(path), threads=threads, **options)

    def run_model(images):
        (output,) = session(images)
        assert not session.fallbacks, f"{path} has fallbacks: {session.fallbacks}"
        return output

    return run_model


def open_megengine(path, threads):
    from megengine.utils.comp_graph_tools import GraphInference

    assert threads == 1, f"GraphInference has 1 thread, got threads={threads}"
    graph = GraphInference(path)
    return lambda images: next(iter(graph.run(images).values()))


def open_lite(path, threads, is_profiled=False):
    import megenginelite as lite

    options = lite.LiteOptions()
    options.weight_preprocess = True
    options.var_sanity_check_first_run = False
    network = lite.LiteNetwork(lite.LiteConfig(option=options))
    if threads > 1:
        network.threads_number = threads
    else:
        network.enable_cpu_inplace_mode()
    network.load(path)
    if is_profiled:
        strategy = lite.LiteAlgoSelectStrategy
        network.set_network_algo_policy(strategy.LITE_ALGO_PROFILE | strategy.LITE_ALGO_OPTIMIZED)
    input_name, output_name = network.get_input_name(0), network.get_output_name(0)

    def run_model(images):
        network.get_io_tensor(input_name).set_data_by_copy(images)
        network.forward()
        network.wait()
        return network.get_io_tensor(output_name).to_numpy()

    return run_model


def open_ncnn(path, threads):
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = threads
    for lossy in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(network.opt, f"use_{lossy}", False)
    network.load_param(path)
    network.load_model(path.removesuffix(".param") + ".bin")

    def run_model(images):
        (image,) = images  # ncnn has no batch axis
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            return np.array(extractor.extract("out0")[1])[None]

    return run_model


def open_onnxruntime(path, threads=0, is_exact=False):
    """Without VNNI the fast int8 kernels overflow. `is_exact` selects kernels that do not."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if is_exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda images: session.run(None, {input_name: images})[0]


def open_openvino(path, threads):
    sys.modules["openvino.tools.ovc"] = None  # this module sends telemetry
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda images: request.infer([images])[0]


def open_litert(path, threads):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]

    def run_model(images):
        interpreter.set_tensor(input_index, images)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return run_model


def prepare_inference(runtime, path, sample_path, threads, batch_size=1, options=None):
    """Return a function that runs the sample, repeated `batch_size` times, in `open_RUNTIME`."""
    run_model = globals()[f"open_{runtime}"](path, threads, **options or {})
    images = np.repeat(np.load(sample_path)["in:data"], batch_size, axis=0)
    return lambda: run_model(images)


def prepare_dataset_inference(runtime, path, images_path):
    """Return a function that runs each row of an .npy file as a batch of 1."""
    run_model = globals()[f"open_{runtime}"](path, 1)
    return lambda: np.concatenate([run_model(x[None]).copy() for x in np.load(images_path)])
