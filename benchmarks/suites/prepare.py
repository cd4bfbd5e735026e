"""Generate the cached models and inputs of every suite. It takes a few minutes."""

from benchmarks import models
from benchmarks.suites import growth, int8, training, workflows


def run_suite(options):
    for network in models.NETWORKS:
        models.get_dump(options, network)
        models.get_ncnn_model(options, network)
    models.get_chain(options)
    models.get_traced_module(options, "resnet50")
    for network in int8.QUANTIZABLE_NETWORKS:
        models.get_quantized_dump(options, network, ".npz")
    for network in training.NETWORKS:
        models.get_project(options, network)
    for projects in (workflows.PROJECTS.values(), *growth.AXES.values()):
        for project in projects:
            models.get_project(options, *project)
