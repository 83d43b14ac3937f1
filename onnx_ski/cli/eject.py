import onnx_ski
from onnx_ski.cli import options, printing


def run(model: options.Model, output: options.Output = None, json: options.Json = False) -> None:
    """Take the rules out of a model."""
    result = onnx_ski.eject(model, output or options.beside(model, "ejected"))
    if json:
        return printing.print_json(result)
    exact = "the original graph and weights, exactly"
    return printing.print_facts(
        {
            "Took out": result.rules,
            "Left": exact if result.is_original else "the original graph, but with trained weights",
            "Wrote": result.output,
        }
    )
