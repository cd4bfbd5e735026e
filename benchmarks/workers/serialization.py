"""Loading from a path, and saving to memory with every name kept."""

import io


def prepare_mgekit(operation, path):
    import mgekit

    if operation == "load":
        return lambda: mgekit.load(path)
    model = mgekit.load(path)
    return lambda: mgekit.save(model, io.BytesIO())


def prepare_megengine(operation, path):
    import megengine.traced_module
    from megengine.core.tensor.megbrain_graph import dump_graph, load_graph

    if operation == "load":
        return lambda: (megengine.load if path.endswith(".tm") else load_graph)(path)
    graph = load_graph(path)
    keep = {"keep_opr_name": True, "keep_param_name": True, "keep_opr_priority": True}
    return lambda: dump_graph(graph.output_vars_list, keep_var_name=2, no_change_graph=True, **keep)
