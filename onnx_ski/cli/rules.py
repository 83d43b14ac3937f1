import sys

import onnx_ski
from onnx_ski.cli import options, printing


def run(model: options.Model, output: options.Printed = None, json: options.Json = False) -> None:
    """Write a model's rules, with the thresholds and scales that training gave them."""
    result = onnx_ski.rules(model, output)
    if json:
        printing.print_json(result)
    elif output:
        printing.print_facts({"Wrote": output})
    else:
        sys.stdout.write(printing.inert(result.text))
