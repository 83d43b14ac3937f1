import onnx_ski
from onnx_ski.cli import options, outputs, printing


def run(model: options.Model, output: options.Output = None, json: options.Json = False) -> None:
    """Take the rules out of a model."""
    result = outputs.made(
        lambda path: onnx_ski.eject(model, path), output, outputs.beside(model, "ejected"), model
    )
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
